"""Recognise compressed tensors among a checkpoint's keys. Each function takes their parts out.

The keys alone decide, because a config.json can be missing, or belong to the next save.
"""

from __future__ import annotations

from collections.abc import Iterator

from asp.checkpoint.files import Part
from asp.checkpoint.metadata import BITMASK, SHAPE
from asp.checkpoint.stored import Stored

_FOREIGN_PARTS = (".compressed", ".bitmask", ".shape")


def take_own(parts: dict[str, Part]) -> Iterator[Stored]:
    for name in _stems(parts, (BITMASK, SHAPE)):
        yield Stored.compressed(
            name, *_take(parts, name, ("", BITMASK, SHAPE)), has_padded_rows=False
        )


def take_foreign(parts: dict[str, Part]) -> Iterator[Stored]:
    """SparseML's and compressed-tensors' bitmasks, 2:4 or not."""
    stems = [
        stem
        for stem in _stems(parts, _FOREIGN_PARTS)
        if sum(stem + suffix in parts for suffix in _FOREIGN_PARTS) > 1
    ]
    # From compressed-tensors 0.9 on, a stem names the module and no longer the tensor.
    suffix = "" if any(stem.rpartition(".")[2] == "weight" for stem in stems) else ".weight"
    for stem in stems:
        taken = _take(parts, stem, _FOREIGN_PARTS)
        if f"{stem}.row_offsets" in parts:
            taken.append(parts.pop(f"{stem}.row_offsets"))  # the bitmask implies them
        yield Stored.compressed(stem + suffix, *taken, has_padded_rows=True)


def _stems(parts: dict[str, Part], suffixes: tuple[str, ...]) -> list[str]:
    stems = (key.removesuffix(end) for key in parts for end in suffixes if key.endswith(end))
    return list(dict.fromkeys(stems))


def _take(parts: dict[str, Part], stem: str, suffixes: tuple[str, ...]) -> list[Part]:
    found = [parts.pop(stem + suffix) for suffix in suffixes if stem + suffix in parts]
    if missing := {stem + suffix for suffix in suffixes} - {part.key for part in found}:
        raise ValueError(f"{found[0].file}: {stem!r} is damaged: {min(missing)!r} is missing.")
    return found
