"""Measures and prints the sizes of checkpoints."""

from __future__ import annotations

from pathlib import Path

from asp.checkpoint.files import find_shards
from asp.folders.components import components_of


def format_size(byte_count: int) -> str:
    """Format a size in decimal units, as in "1.5 MB"."""
    for unit, power in (("GB", 9), ("MB", 6), ("kB", 3)):
        if byte_count >= 10**power:
            return f"{byte_count / 10**power:.1f} {unit}"
    return f"{byte_count} B"


def size_on_disk(model: Path) -> int:
    """Return the bytes in the model's weight files, including those of a pipeline's subfolders."""
    shards = (shard for component in components_of(model) for shard in find_shards(component))
    return sum(shard.stat().st_size for shard in shards)


def print_saved(folder: Path, new_bytes: int, original_bytes: int) -> None:
    share = f"{new_bytes / max(original_bytes, 1):.1%} of {format_size(original_bytes)}"
    print(f"Wrote {format_size(new_bytes)} to {folder}: {share}.")
