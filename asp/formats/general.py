"""Any pattern: each row's non-zeros in each slab of 64 inputs, and a byte for the place of each."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from asp.formats.floats import FloatFormat, empty_lines
from asp.formats.format import PackedWeight
from asp.formats.panels import PANEL, count_pieces

_SLAB = 64


class General(FloatFormat):
    name = overload = "general"
    tensor_names = ("values", "indices", "counts", "starts")

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> PackedWeight:
        # Lines that are never written take address space, and no memory.
        slabs = count_pieces(shape, _SLAB)
        values, indices = (empty_lines(slabs * _SLAB, each) for each in (dtype, torch.uint8))
        starts = torch.empty(slabs + 1, dtype=torch.int64, device="cpu")
        tensors = values, indices, empty_lines(slabs, torch.uint8), starts
        return PackedWeight(self.name, tensors, tuple(shape))

    def trimmed(self, weight: PackedWeight) -> PackedWeight:
        values, indices, counts, starts = weight.tensors
        used = (each[: int(starts[-1])].clone() for each in (values, indices))
        return weight._replace(tensors=(*used, counts, starts))

    def part(self, tensors: Sequence[Tensor], at: int, count: int, rows: int) -> Sequence[Tensor]:
        values, indices, counts, starts = tensors
        slabs = len(counts) // count
        starts = starts[at * slabs :][: slabs + 1]
        lines = slice(int(starts[0]), int(starts[-1]))
        return [values[lines], indices[lines], counts[at * slabs :][:slabs], starts - starts[0]]

    def stored_values(self, weight: PackedWeight) -> int:
        return int(weight.tensors[-1][-1]) * PANEL
