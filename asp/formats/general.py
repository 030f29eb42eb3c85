"""The "general" format, which holds float weights with any sparsity pattern.

The weight is cut into *slabs* of PANEL (16) rows by 64 inputs. Each row of a slab stores only its
non-zeros. A *line* holds one value of each of the 16 rows, so a slab takes as many lines as its
fullest row has non-zeros. The tensors are:

    values   [lines, 16]   the non-zeros, padded with zeros
    indices  [lines, 16]   each value's input position within its slab, in one byte
    counts   [slabs, 16]   the number of non-zeros in each row of each slab
    starts   [slabs + 1]   each slab's first line, and then the total number of lines
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from asp.formats.floats import FloatFormat, empty_lines
from asp.formats.format import PackedWeight
from asp.formats.panels import PANEL, count_tiles

_SLAB_WIDTH = 64


class General(FloatFormat):
    name = "general"
    tensor_names = ("values", "indices", "counts", "starts")

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> PackedWeight:
        # Allocate room for a fully dense weight, so that the tensors can be refilled with any
        # values. The lines that are never written take address space but no physical memory.
        slabs = count_tiles(shape, _SLAB_WIDTH)
        values, indices = (empty_lines(slabs * _SLAB_WIDTH, kind) for kind in (dtype, torch.uint8))
        starts = torch.empty(slabs + 1, dtype=torch.int64, device="cpu")
        tensors = values, indices, empty_lines(slabs, torch.uint8), starts
        return PackedWeight(self.name, tensors, tuple(shape))

    def trimmed(self, weight: PackedWeight) -> PackedWeight:
        """Drop the lines that `empty` allocated and that packing did not use."""
        values, indices, counts, starts = weight.tensors
        used = (lines[: int(starts[-1])].clone() for lines in (values, indices))
        return weight._replace(tensors=(*used, counts, starts))

    def expert(
        self, tensors: Sequence[Tensor], index: int, experts: int, outputs: int
    ) -> Sequence[Tensor]:
        """Slice out the tensors of expert `index` of a mixture-of-experts weight.

        The weight concatenates the rows of `experts` matrices, each padded to a multiple of PANEL.
        """
        values, indices, counts, starts = tensors
        slabs = len(counts) // experts
        counts, starts = counts[index * slabs :][:slabs], starts[index * slabs :][: slabs + 1]
        lines = slice(int(starts[0]), int(starts[-1]))
        return [values[lines], indices[lines], counts, starts - starts[0]]

    def stored_values(self, weight: PackedWeight) -> int:
        """Count the values in the used lines, padding included. `starts[-1]` counts those lines."""
        return int(weight.tensors[-1][-1]) * PANEL
