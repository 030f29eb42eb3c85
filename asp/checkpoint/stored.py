"""One tensor of a checkpoint, whether it is stored dense, with a bitmask, or quantized."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from asp.checkpoint.files import Part
from asp.checkpoint.metadata import MaskNote
from asp.formats import bitmask, table
from asp.formats.format import PackedWeight
from asp.inference.packing import Packing


@dataclass(eq=False)
class Stored:
    """A tensor that has been checked, and that is read from its file on demand."""

    name: str
    shape: tuple[int, ...]  # The shape of the dense tensor.
    # The safetensors entries that hold it: its format's tensors in order, then any others.
    parts: Sequence[Part]
    format: str | None = None  # A name in asp/formats/table.py; None if it is stored dense.
    # Maps a quantized weight from the kernels' layout back to `shape`; None for other tensors.
    packing: Packing | None = None
    mask: MaskNote | None = None  # None if the tensor was saved without a mask.

    @property
    def values(self) -> Part:
        """The first part, which has the dtype of the dense tensor."""
        return self.parts[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def bytes(self) -> int:
        return sum(part.bytes for part in self.parts)

    @property
    def is_compressed(self) -> bool:
        return self.format is not None

    @property
    def number_format(self) -> str | None:
        """The number format that the values were quantized to; None if they were not."""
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
        return PackedWeight(format.name, tensors, (self.packing or self).shape)

    def kept(self) -> Tensor:
        """Return a boolean tensor that is True for the unpruned entries, even where one is zero."""
        if self.packing is not None:
            return self.packing.kept(self.read_packed())
        bits = self.parts[1].read() if self.is_compressed else bitmask.of_nonzeros(self.read())
        return bitmask.to_mask(bits, self.shape)
