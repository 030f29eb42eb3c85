"""The 2:4 float format: two values of every four, and a 2-bit index for each value."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from asp.formats.floats import FloatFormat, empty_lines
from asp.formats.format import PackedWeight
from asp.formats.panels import BLOCK, ceil_div, count_tiles
from asp.masks.checks import calculate_density

_LINES_PER_BLOCK = 16
# The kernel multiplies two entries of each group even if one is zero, so a 1:4 weight runs faster
# in the general format.
_MIN_DENSITY = 0.3
_SAMPLED_ROWS = 8


class TwoFour(FloatFormat):
    name = "2:4"
    tensor_names = ("values", "indices")

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> PackedWeight:
        blocks = count_tiles(shape, BLOCK)
        tensors = empty_lines(blocks * _LINES_PER_BLOCK, dtype), empty_lines(blocks, torch.int32)
        return PackedWeight(self.name, tensors, tuple(shape))

    def suits(self, dense: Tensor) -> bool:
        return calculate_density(dense[:: ceil_div(len(dense), _SAMPLED_ROWS)]) >= _MIN_DENSITY
