"""One tensor of a checkpoint, in any layout."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from asp.checkpoint.files import Part
from asp.formats import bitmask, table
from asp.formats.format import PackedWeight

_MOST_DIMENSIONS = 64


@dataclass(frozen=True)
class Stored:
    name: str
    shape: tuple[int, ...]
    values: Part
    bits: Part | None = None
    has_padded_rows: bool = False  # other writers start each row of the bitmask on a new byte
    bytes: int = 0  # of all its parts

    @classmethod
    def dense(cls, part: Part) -> Stored:
        return cls(part.key, part.shape, part, bytes=part.bytes)

    @classmethod
    def compressed(
        cls, name: str, values: Part, bits: Part, shape: Part, *others: Part, has_padded_rows: bool
    ) -> Stored:
        """Raises unless the parts agree, so that reading cannot fail halfway through a model."""
        size = sum(part.bytes for part in (values, bits, shape, *others))
        try:
            if shape.dtype != torch.int64 or math.prod(shape.shape) > _MOST_DIMENSIONS:
                raise ValueError(f"its shape is stored as {shape.dtype} {list(shape.shape)}")
            sizes = tuple(shape.read().flatten().tolist())
            if has_padded_rows and sizes:
                expected = (*sizes[:-1], bitmask.bytes_for(sizes[-1]))
            else:
                expected = (bitmask.bytes_for(math.prod(sizes)),)
            if min(sizes, default=1) < 1 or (bits.dtype, bits.shape) != (torch.uint8, expected):
                raise ValueError(
                    f"it declares the shape {list(sizes)}, which does not fit its bitmask of "
                    f"{bits.bytes} bytes"
                )
            stored = cls(name, sizes, values, bits, has_padded_rows, size)
            table.check(stored._with_values(torch.empty(values.shape, device="meta")))
        except ValueError as error:
            raise ValueError(f"{values.file}: {name!r} is damaged: {error}.") from error
        return stored

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def is_compressed(self) -> bool:
        return self.bits is not None

    @property
    def number_format(self) -> str | None:
        return None

    def read(self) -> Tensor:
        if self.bits is None:
            return self.values.read()
        return table.unpack(self._with_values(self.values.read()))

    def bitmask(self) -> Tensor:
        if self.bits is None:
            return bitmask.of_nonzeros(self.read())
        if self.has_padded_rows and self.shape:
            return bitmask.without_row_padding(self.bits.read(), self.shape[-1])
        return self.bits.read()

    def kept(self) -> Tensor:
        """True for the stored entries, which may include zeros."""
        return bitmask.to_mask(self.bitmask(), self.shape)

    def _with_values(self, values: Tensor) -> PackedWeight:
        return PackedWeight(table.BITMASK.name, (values, self.bitmask()), self.shape)
