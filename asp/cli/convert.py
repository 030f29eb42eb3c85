"""`asp compress` and `asp decompress`."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

from asp.checkpoint.files import find_shards
from asp.checkpoint.reader import Checkpoint
from asp.checkpoint.side_files import ADAPTER_CONFIG, weight_files
from asp.cli.sources import locate, shard_bytes
from asp.cli.text import size
from asp.folders import convert
from asp.folders.components import components_of, rewrite
from asp.folders.destination import Destination, require_writable


def run(options: argparse.Namespace) -> None:
    require_writable(options.target)
    limit, source = shard_bytes(options), locate(options.source)
    components, compresses = components_of(source), options.command == "compress"
    for folder in {source, *components}:
        if folder.resolve() != options.target.resolve() or not weight_files(folder):
            _refuse_unmerged_adapter(folder)  # In place, an adapter stays beside its weights.
    # Opening a checkpoint verifies it, so damage is found before anything is written.
    has_int8 = any([Checkpoint(component).notes.int8 for component in components])  # noqa: C419
    destination = Destination(
        options.target,
        source,
        [source],
        is_lossless=compresses or not has_int8,
        overwrite=options.overwrite,
    )
    before, action = size_on_disk(source), convert.compress if compresses else convert.decompress
    with destination.writing():
        rewrite(source, options.target, components, functools.partial(action, shard_bytes=limit))
    report_saved(options.target, size_on_disk(options.target), before)


def _refuse_unmerged_adapter(folder: Path) -> None:
    if (folder / ADAPTER_CONFIG).is_file():
        from asp.hf.adapters import has_unmerged_adapter

        if has_unmerged_adapter(folder):
            raise ValueError(
                f"{folder} holds an adapter that is not merged into its base model, and this "
                "command would drop it. Use asp prune or asp quantize, which merge it."
            )


def size_on_disk(checkpoint: Path) -> int:
    return sum(
        shard.stat().st_size for each in components_of(checkpoint) for shard in find_shards(each)
    )


def report_saved(folder: Path, after: int, before: int) -> None:
    print(f"Wrote {size(after)} to {folder}: {after / max(before, 1):.1%} of {size(before)}.")
