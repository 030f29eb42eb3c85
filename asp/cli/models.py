"""Opens and saves a model as the command's options ask."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

import asp
from asp._text import first_line
from asp.checkpoint.writer import parse_size
from asp.cli.calibration import Data
from asp.cli.checkpoints import locate, print_saved, size_on_disk
from asp.folders.destination import Destination, require_writable
from asp.hf.loaded_model import LoadedModel, open_export_file, open_folder
from asp.inference.quantize import refuse_rounding_twice
from asp.runtime.archive import names_export


def open_model(source: str, options: argparse.Namespace) -> LoadedModel:
    """Load the model that a folder or a hub name stands for, in `--dtype` and on the CPU."""
    if names_export(source):
        if options.command not in ("compare", "bench"):
            raise ValueError(
                f"{source} is an export, which is compiled and cannot be changed. Give "
                f"asp {options.command} the folder that was exported."
            )
        return open_export_file(Path(source))
    # A PEFT adapter such as LoRA is merged into its base model while loading. If the base model is
    # pruned, a dense adapter fills in its zeros. That is harmless for `prune`, which prunes them
    # again, and for `compare`, which saves nothing. So only these two allow it.
    may_densify = options.command in ("prune", "compare")
    dtype = options.dtype and getattr(torch, options.dtype)
    # `with_pickles` downloads PyTorch .bin files if the hub model has no safetensors.
    return open_folder(locate(source, with_pickles=True), dtype=dtype, may_densify=may_densify)


class ModelToRewrite:
    """The model that `asp prune` or `asp quantize` changes, with its data and its destination.

    The constructor checks the output folder and the data files before it loads the model, so that a
    mistake in them is reported before a long download.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self._shard_bytes = parse_size(options.max_shard_size)
        require_writable(out := options.out)
        self.data = Data(options)  # The --calibration and --eval files.
        self.loaded = loaded = open_model(options.source, options)
        # This raises if saving would destroy the user's files, and --overwrite is not given.
        # `is_lossless` says whether the source model could be recovered from the result.
        # `loaded.sources` are the user's folders: the model's, or an adapter's and its base's.
        self.destination = Destination(
            out, loaded.folder, loaded.sources, is_lossless=False, overwrite=options.overwrite
        )
        if options.quantize:
            refuse_rounding_twice(loaded.model.modules(), options.quantize)
        asp.unpack(loaded.model)  # Turn any compact or quantized weights into dense float ones.
        if options.exclude:
            asp.set_excluded_layers(loaded.model, options.exclude)
        self._original_bytes = sum(parameter.nbytes for parameter in loaded.model.parameters())

    def save(self) -> None:
        """Save the model in `--out`, and print its size beside the original's."""
        written = self.loaded.save(self.destination, self._shard_bytes)
        print_saved(self.destination.folder, size_on_disk(written), self._original_bytes)


def parse_device(name: str) -> torch.device:
    """Return the device of `--device`, after checking that a tensor can be copied back from it."""
    try:
        # The last step fills in the device's index, so that "cuda" becomes "cuda:0".
        return torch.ones(1, device=name).cpu().new_empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = first_line(error).partition(". ")[0]
        raise ValueError(f"--device {name} cannot be used ({cause}). Try --device cpu.") from error
