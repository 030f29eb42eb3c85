"""Two values of every four, and two bits for the place of each."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from asp.formats.floats import FloatFormat, empty_lines
from asp.formats.format import PackedWeight
from asp.formats.panels import BLOCK, ceil_div, count_pieces
from asp.masks.checks import calculate_density

_BLOCK_LINES = 16
_SPARSEST = 0.3  # it multiplies two entries a group, zero or not, so 1:4 runs faster as general
_SAMPLED_ROWS = 8


class TwoFour(FloatFormat):
    name, overload = "2:4", "two_four"
    tensor_names = ("values", "indices")

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> PackedWeight:
        blocks = count_pieces(shape, BLOCK)
        tensors = empty_lines(blocks * _BLOCK_LINES, dtype), empty_lines(blocks, torch.int32)
        return PackedWeight(self.name, tensors, tuple(shape))

    def suits(self, dense: Tensor) -> bool:
        return calculate_density(dense[:: ceil_div(len(dense), _SAMPLED_ROWS)]) >= _SPARSEST
