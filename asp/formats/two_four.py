"""The 2:4 float format: two values of every four, and a 2-bit index for each value.

The weight is cut into *blocks* of 16 rows by BLOCK (32) inputs. A *line* holds one item for each of
the 16 rows. A block takes 16 lines of values, and one line of int32 words, each of which holds the
16 indices of one row.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from asp.formats.floats import FloatFormat, empty_lines
from asp.formats.format import PackedWeight
from asp.formats.panels import BLOCK, ceil_div, count_tiles
from asp.masks.checks import calculate_density

_LINES_PER_BLOCK = 16
# This format's kernel multiplies two entries of every four even if one is zero. A sparser weight,
# such as 1:4, runs faster in the "general" format, which stores only the non-zeros.
_MIN_DENSITY = 0.3
_SAMPLED_ROWS = 8


class TwoFour(FloatFormat):
    name = "2:4"
    tensor_names = ("values", "indices")

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> PackedWeight:
        """Allocate the uninitialised tensors for a weight of this shape."""
        blocks = count_tiles(shape, BLOCK)
        tensors = empty_lines(blocks * _LINES_PER_BLOCK, dtype), empty_lines(blocks, torch.int32)
        return PackedWeight(self.name, tensors, tuple(shape))

    def suits(self, dense: Tensor) -> bool:
        """Return whether the weight is dense enough for this format, judging by a few rows."""
        return calculate_density(dense[:: ceil_div(len(dense), _SAMPLED_ROWS)]) >= _MIN_DENSITY
