"""What the formats with CPU kernels share: panels of 16 rows, as csrc/core/asp.h draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from asp import _native
from asp.formats.format import Format
from asp.masks.matrix import to_matrix, write_matrix

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PANEL, BLOCK = 16, 32
_GROUP = 4


class PanelFormat(Format):
    overload: ClassVar[str]  # of its ops

    def __init__(self) -> None:
        self.linear, self.convolution = (
            _native.op(name, self.overload) for name in ("packed_linear", "packed_convolution")
        )

    def part(self, tensors: Sequence[Tensor], at: int, count: int, rows: int) -> Sequence[Tensor]:
        """The tensors of one of `count` equal runs of panels, whose first `rows` are in use."""
        return [each.unflatten(0, (count, -1))[at] for each in tensors]


def matrix_of(weight: Tensor) -> Tensor:
    """A convolution's inputs are the channels of each tap in turn, padded to whole groups."""
    return weight if weight.dim() == 2 else to_matrix(weight.movedim(1, -1), _GROUP)


def weight_of(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    if len(shape) == 2:
        return matrix
    weight = matrix.new_empty(shape)
    write_matrix(weight.movedim(1, -1), matrix)
    return weight


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    if len(shape) == 2:
        return shape[0], shape[1]
    return shape[0], ceil_div(shape[1], _GROUP) * _GROUP * math.prod(shape[2:])


def count_pieces(shape: Sequence[int], width: int) -> int:
    """How many pieces of one panel by `width` inputs cover the weight."""
    outputs, inputs = matrix_shape(shape)
    return ceil_div(outputs, PANEL) * ceil_div(inputs, width)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
