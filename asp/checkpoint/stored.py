"""The tensors of a checkpoint, whether they are stored dense, with a bitmask, or quantized.

A compressed tensor is stored as several safetensors entries, its *parts*. Each `take_` function
removes the parts that it recognizes from a dict, checks that they agree with each other, and groups
them into a `Stored`. Checking this early means that a damaged tensor is found before any weight of
a model is overwritten. These functions never consult config.json, which may be missing, or may
belong to a save that is still in progress.

A bitmask has one bit for each element, which says whether its value is stored. A *format* is a way
to store a weight as a few tensors, such as values and a bitmask, and a `PackedWeight` holds those
tensors. The *notes* are the JSON in the files' headers, which gives each weight's pruning pattern
(such as 2:4) and quantized format. *Foreign* tensors are those that the SparseML or
compressed-tensors library wrote. A *stem* is a part's key without the suffix that says which part
it is.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from asp.checkpoint.files import Part
from asp.checkpoint.metadata import KEPT_ZEROS, SHAPE, SUFFIXES, MaskNote, Notes, key_suffixes
from asp.formats import bitmask, table
from asp.formats.format import PackedWeight
from asp.inference.packing import Packing, kernel_view

_FOREIGN_SUFFIXES = (".compressed", ".bitmask", ".shape")
_MAX_DIMENSIONS = 64
_MAX_ENTRIES = 1 << 48  # Far beyond any real tensor, but too few to overflow torch's sizes.


@dataclass(eq=False)
class Stored:
    """A tensor that has been checked, and that is read from its file on demand."""

    name: str
    shape: tuple[int, ...]  # The shape of the dense tensor.
    # The safetensors entries that hold it: its format's tensors in order, then any others.
    parts: Sequence[Part]
    format: str | None = None  # A name in asp/formats/table.py; None if it is stored dense.
    # A quantized weight is stored in the layout that asp's kernels read. This converts it back to a
    # dense tensor of `shape`, and rebuilds its mask. It is None for other tensors.
    packing: Packing | None = None
    # The pattern and input dimension of the pruning mask; None if it was saved without a mask.
    # `kept` returns the boolean mask itself.
    mask: MaskNote | None = None

    @property
    def values(self) -> Part:
        """The first part, which has the dtype of the dense tensor."""
        return self.parts[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def bytes(self) -> int:
        """The size of all parts on disk."""
        return sum(part.bytes for part in self.parts)

    @property
    def is_compressed(self) -> bool:
        return self.format is not None

    @property
    def number_format(self) -> str | None:
        """The name of the numeric type that the values were quantized to; None if they were not."""
        return self.format and table.format_named(self.format).number_format

    def read(self) -> Tensor:
        """Return the dense tensor. A quantized weight is dequantized."""
        if self.packing is not None:
            return self.packing.dense(self.read_packed())
        return table.unpack(self.read_packed()) if self.is_compressed else self.values.read()

    def read_packed(self) -> PackedWeight:
        """Return a compressed tensor as it is stored."""
        format = table.format_named(str(self.format))
        tensors = [part.read() for part in self.parts[: len(format.tensor_names)]]
        # `packing.shape` is a quantized weight's shape in the kernels' layout.
        return PackedWeight(format.name, tensors, (self.packing or self).shape)

    def kept(self) -> Tensor:
        """Return a boolean tensor that is True for unpruned elements, even those that are zero."""
        if self.packing is not None:
            return self.packing.kept(self.read_packed())
        bits = self.parts[1].read() if self.is_compressed else bitmask.of_nonzeros(self.read())
        return bitmask.to_mask(bits, self.shape)


def take_asp_tensors(parts: dict[str, Part], notes: Notes, path: Path) -> Iterator[Stored]:
    """Yield the tensors that asp compressed. `path` is the checkpoint, for error messages."""
    for name in dict.fromkeys([*notes.quantized, *_stems(parts, SUFFIXES)]):
        format = notes.quantized[name].format if name in notes.quantized else table.BITMASK.name
        with _reporting_damage(parts[name].file if name in parts else path, name):
            taken = _take(parts, name, [*key_suffixes(format), SHAPE])
            stored = Stored(name, _read_shape(taken[-1]), taken, format)
            if name in notes.quantized:
                # This optional part lists the elements that are unpruned, yet stored as zero.
                kept_zeros = parts.pop(name + KEPT_ZEROS, None)
                stored.packing = _checked_packing(stored, notes, kept_zeros and kept_zeros.read())
                stored.parts = [*taken, kept_zeros] if kept_zeros else taken
            else:
                _check_bitmask(stored, (bitmask.bytes_for(math.prod(stored.shape)),))
        yield stored


def take_foreign_tensors(parts: dict[str, Part], path: Path) -> Iterator[Stored]:
    """Yield the tensors that SparseML or compressed-tensors stored with a bitmask."""
    # One matching key is not enough, as an ordinary tensor could be called "shape".
    stems = [
        stem
        for stem in _stems(parts, _FOREIGN_SUFFIXES)
        if sum(stem + suffix in parts for suffix in _FOREIGN_SUFFIXES) > 1
    ]
    # From compressed-tensors 0.9 on, a stem is the name of the module instead of its weight.
    ending = "" if any(stem.rpartition(".")[2] == "weight" for stem in stems) else ".weight"
    for stem in stems:
        values = parts.get(stem + _FOREIGN_SUFFIXES[0])
        with _reporting_damage(values.file if values else path, stem + ending):
            taken = _take(parts, stem, _FOREIGN_SUFFIXES)
            if row_offsets := parts.pop(f"{stem}.row_offsets", None):
                taken.append(row_offsets)  # The offsets count toward the size, but are never read.
            shape = _read_shape(taken[2])
            *rows, columns = shape or (1,)
            taken[1] = _without_row_padding(taken[1], columns)
            stored = Stored(stem + ending, shape, taken, table.BITMASK.name)
            _check_bitmask(stored, (*rows, bitmask.bytes_for(columns)))
        yield stored


@contextlib.contextmanager
def _reporting_damage(file: Path, name: str) -> Iterator[None]:
    """Add the file and the tensor's name to a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{file}: {name!r} is damaged: {error}.") from error


def _stems(parts: dict[str, Part], suffixes: Sequence[str]) -> list[str]:
    """Find the keys that end in one of the suffixes, and return them without it, once each."""
    stems = (key.removesuffix(end) for key in parts for end in suffixes if key.endswith(end))
    return list(dict.fromkeys(stems))


def _take(parts: dict[str, Part], stem: str, suffixes: Sequence[str]) -> list[Part]:
    """Remove and return the part for each suffix, and raise if one is missing."""
    if missing := [stem + suffix for suffix in suffixes if stem + suffix not in parts]:
        raise ValueError(f"{missing[0]!r} is missing")
    return [parts.pop(stem + suffix) for suffix in suffixes]


def _read_shape(part: Part) -> tuple[int, ...]:
    if part.dtype is not torch.int64 or math.prod(part.shape) > _MAX_DIMENSIONS:
        raise ValueError(f"its shape is stored as {part.dtype} {list(part.shape)}")
    shape = tuple(part.read().flatten().tolist())
    if min(shape, default=1) < 1 or math.prod(shape) > _MAX_ENTRIES:
        raise ValueError(f"it declares the shape {list(shape)}, which is impossible")
    return shape


def _without_row_padding(bits: Part, columns: int) -> Part:
    """Return a part that reads a foreign bitmask in asp's layout.

    A foreign bitmask pads each row to a whole number of bytes, and asp's has no such padding.
    """
    return bits._replace(read=lambda: bitmask.without_row_padding(bits.read(), columns))


def _check_bitmask(stored: Stored, expected_shape: tuple[int, ...]) -> None:
    """Check the size of the bitmask, and that it marks as many entries as there are values."""
    values, bits = stored.parts[:2]
    if (bits.dtype, bits.shape) != (torch.uint8, expected_shape):
        raise ValueError(
            f"it declares the shape {list(stored.shape)}, which does not fit its bitmask of "
            f"{bits.bytes} bytes"
        )
    table.check(PackedWeight(table.BITMASK.name, (_placeholder(values), bits.read()), stored.shape))


def _checked_packing(stored: Stored, notes: Notes, kept_zeros: Tensor | None) -> Packing:
    """Check a quantized weight against its note, and return how to restore its dense form.

    `kept_zeros` are the flat indices of entries that the mask keeps but the format stores as zero.
    """
    shape, note = stored.shape, notes.quantized[stored.name]
    rank, experts, input_dim = len(shape), note.experts, note.input_dim
    if note.format not in table.QUANTIZED or rank not in (2, 3, 4):
        raise ValueError(
            f"no quantized weight has the format {note.format} and shape {list(shape)}"
        )
    if experts and (experts < 0 or rank > 3 or shape[0] % experts):
        raise ValueError(f"its shape {list(shape)} cannot be split into {experts} experts")
    # In a matrix or a stack of MoE experts, either of the last two dimensions may be the input. The
    # input channels of a convolution are always dimension 1.
    if input_dim not in ((rank - 2, rank - 1) if experts or rank == 2 else (1,)):
        raise ValueError(f"its inputs cannot run along dimension {input_dim}")
    if kept_zeros is not None and (
        kept_zeros.dtype is not torch.int64
        or ((kept_zeros < 0) | (kept_zeros >= math.prod(shape))).any()
    ):
        raise ValueError("its mask keeps an entry that lies outside the weight")
    # The kernels see the weight as [outputs, inputs, ...], with any experts joined into one matrix.
    kernel_shape = tuple(kernel_view(torch.empty(shape, device="meta"), input_dim, experts).shape)
    # The last part is the shape, which is not among the format's tensors.
    table.check(PackedWeight(note.format, [*map(_placeholder, stored.parts[:-1])], kernel_shape))
    pattern = notes.masks[stored.name].pattern if stored.name in notes.masks else None
    return Packing(kernel_shape, shape, input_dim, pattern, kept_zeros, experts)


def _placeholder(part: Part) -> Tensor:
    """Return a meta tensor with the part's shape and dtype, for checks that need no values."""
    return torch.empty(part.shape, dtype=part.dtype, device="meta")
