"""Finds the checkpoint that a command-line argument names, and reports the sizes of checkpoints.

This module must be importable without transformers. Only downloading a model from the Hugging Face
hub needs that library.
"""

from __future__ import annotations

import re
from pathlib import Path

from asp.checkpoint.files import find_shards
from asp.folders.components import components_of

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(source: str, *, with_pickles: bool = False) -> Path:
    """Return the local file or folder that `source` names, or download the hub model of that name.

    With `with_pickles`, a hub model that has no safetensors is downloaded as PyTorch .bin files.
    """
    path = Path(source)
    if source and path.exists():
        return path
    if not _HUB_NAME.fullmatch(source) or path.suffix in (".safetensors", ".json"):
        raise FileNotFoundError(f"{source!r}: no such file or folder.")
    from asp.hf.loaded_model import download_model

    return download_model(source, with_pickles=with_pickles)


def format_size(byte_count: int) -> str:
    """Format a size in decimal units, as in "1.5 MB"."""
    for unit, power in (("GB", 9), ("MB", 6), ("kB", 3)):
        if byte_count >= 10**power:
            return f"{byte_count / 10**power:.1f} {unit}"
    return f"{byte_count} B"


def size_on_disk(model: Path) -> int:
    """Return the size in bytes of a checkpoint's safetensors files (shards).

    Its components are the subfolders that hold weights, as in a diffusers pipeline, or else itself.
    """
    shards = (shard for component in components_of(model) for shard in find_shards(component))
    return sum(shard.stat().st_size for shard in shards)


def print_saved(folder: Path, new_bytes: int, original_bytes: int) -> None:
    share = f"{new_bytes / max(original_bytes, 1):.1%} of {format_size(original_bytes)}"
    print(f"Wrote {format_size(new_bytes)} to {folder}: {share}.")
