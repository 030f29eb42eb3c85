"""What the formats with CPU kernels share: panels of 16 rows, as csrc/core/asp.h draws."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from asp import _native
from asp.formats.weight import Format, SparseWeight
from asp.masks.matrix import to_matrix, write_matrix

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PANEL = 16
_GROUP = 4


class PanelFormat(Format):
    overload: ClassVar[str]  # of its ops

    def __init__(self) -> None:
        self.linear, self.convolution, self._pack_into, self._unpacked, self._check = (
            _native.op(name, self.overload)
            for name in (
                "packed_linear",
                "packed_convolution",
                "pack_into",
                "unpacked",
                "check_packed",
            )
        )

    @abc.abstractmethod
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> SparseWeight:
        """With room for any weight of this shape, so that a compiled graph's inputs keep theirs."""

    def suits(self, dense: Tensor) -> bool:
        """False if a later format in the table runs it faster."""
        return True

    def trimmed(self, weight: SparseWeight) -> SparseWeight:
        """Without the room that it does not use."""
        return weight

    def stored_values(self, weight: SparseWeight) -> int:
        """How many the kernels multiply by, padding included."""
        return weight.tensors[0].numel()

    def pack(self, dense: Tensor) -> SparseWeight | None:
        weight = self.empty(dense.shape, dense.dtype)
        return weight if self._pack_into(matrix_of(dense.detach()), *weight.tensors) else None

    def unpack(self, weight: SparseWeight) -> Tensor:
        return weight_of(self._unpacked(*weight.tensors, *matrix_shape(weight.shape)), weight.shape)

    def check(self, weight: SparseWeight) -> None:
        self._check(*weight.tensors, *matrix_shape(weight.shape))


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


def empty_lines(count: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(count, PANEL, dtype=dtype, device="cpu")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
