"""The float format for any sparsity pattern.

It stores the non-zeros of each row within each *slab* of 64 inputs, with a one-byte index for each.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from asp.formats.floats import FloatFormat, empty_lines
from asp.formats.format import PackedWeight
from asp.formats.panels import PANEL, count_tiles

_SLAB = 64


class General(FloatFormat):
    name = "general"
    tensor_names = ("values", "indices", "counts", "starts")

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> PackedWeight:
        # Lines that are never written take address space but no physical memory.
        slabs = count_tiles(shape, _SLAB)
        values, indices = (empty_lines(slabs * _SLAB, kind) for kind in (dtype, torch.uint8))
        starts = torch.empty(slabs + 1, dtype=torch.int64, device="cpu")
        tensors = values, indices, empty_lines(slabs, torch.uint8), starts
        return PackedWeight(self.name, tensors, tuple(shape))

    def trimmed(self, weight: PackedWeight) -> PackedWeight:
        values, indices, counts, starts = weight.tensors
        used = (lines[: int(starts[-1])].clone() for lines in (values, indices))
        return weight._replace(tensors=(*used, counts, starts))

    def expert(
        self, tensors: Sequence[Tensor], index: int, experts: int, outputs: int
    ) -> Sequence[Tensor]:
        values, indices, counts, starts = tensors
        slabs = len(counts) // experts
        counts, starts = counts[index * slabs :][:slabs], starts[index * slabs :][: slabs + 1]
        lines = slice(int(starts[0]), int(starts[-1]))
        return [values[lines], indices[lines], counts, starts - starts[0]]

    def stored_values(self, weight: PackedWeight) -> int:
        return int(weight.tensors[-1][-1]) * PANEL
