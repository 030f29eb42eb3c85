"""`asp compress` and `asp decompress`: rewrite a checkpoint's files without building its model.

A compressed checkpoint stores each sparse weight as a bitmask and its non-zero values.
"""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

from asp.checkpoint.reader import Checkpoint
from asp.checkpoint.writer import parse_size
from asp.cli.checkpoints import locate, print_saved, size_on_disk
from asp.folders import convert
from asp.folders.components import components_of, rewrite_folder
from asp.folders.destination import Destination, require_writable
from asp.folders.side_files import ADAPTER_CONFIG, weight_files


def run(options: argparse.Namespace) -> None:
    target, compresses = options.target, options.command == "compress"
    require_writable(target)
    action = convert.compress if compresses else convert.decompress
    write = functools.partial(action, shard_bytes=parse_size(options.max_shard_size))
    # `locate` returns a local path, and first downloads the model if the name is a hub model's.
    source = locate(options.source)
    components = components_of(source)  # A diffusers pipeline has a checkpoint per subfolder.
    for folder in {source, *components}:
        # This command does not copy a PEFT adapter's files. The check is skipped only when weights
        # are converted in place, because the adapter's files then stay beside them.
        if folder.resolve() != target.resolve() or not weight_files(folder):
            _refuse_unmerged_adapter(folder)
    # Opening a checkpoint raises if it is damaged, so open all before anything is written.
    quantized = [component for component in components if Checkpoint(component).is_quantized]
    is_lossless = compresses or not quantized  # Decompressing turns quantized weights into floats.
    # This raises if writing would destroy the user's files, and --overwrite is not given.
    destination = Destination(
        target, source, [source], is_lossless=is_lossless, overwrite=options.overwrite
    )
    original_bytes = size_on_disk(source)
    with destination.writing():  # Afterwards, this deletes what remains of an older model there.
        rewrite_folder(source, target, components, write)
    print_saved(target, size_on_disk(target), original_bytes)


def _refuse_unmerged_adapter(folder: Path) -> None:
    """Raise if the folder has a PEFT adapter, such as LoRA, that its weights do not include."""
    if (folder / ADAPTER_CONFIG).is_file():
        from asp.hf.adapters import has_unmerged_adapter  # Only adapters need transformers.

        if has_unmerged_adapter(folder):
            raise ValueError(
                f"{folder} holds an adapter that is not merged into its base model, and this "
                "command would drop it. Use asp prune or asp quantize, which merge it."
            )
