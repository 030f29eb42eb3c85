"""The base class of the sparse formats that keep the weight's floating-point values.

To *pack* a weight is to convert it to the few compact tensors of a format (a `PackedWeight`). That
is done in C++ for speed, because training under `asp.compile` repacks each weight after every
optimizer step.

A *panel* is PANEL (16) consecutive rows of a weight. A *line* holds one stored value of each row of
a panel. `matrix_of` flattens a convolution's weight to a matrix, and `weight_of` undoes that.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence

import torch
from torch import Tensor

from asp import _native
from asp.formats.format import PackedWeight
from asp.formats.panels import PANEL, PanelFormat, matrix_of, matrix_shape, weight_of


class FloatFormat(PanelFormat):
    """A sparse float format. `overload` is the overload name of its ops in `torch.ops.asp`."""

    def __init__(self, overload: str) -> None:
        super().__init__(overload)
        self._pack_into, self._unpacked, self._check = (
            _native.op(name, overload) for name in ("pack_into", "unpacked", "check_packed")
        )

    @abc.abstractmethod
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> PackedWeight:
        """Allocate room for any weight of this shape, so that repacking never changes a size."""

    def suits(self, dense: Tensor) -> bool:
        """Return False to leave this weight to a faster format that comes later in table.py."""
        return True

    def trimmed(self, weight: PackedWeight) -> PackedWeight:
        """Drop the spare room that `empty` allocated."""
        return weight

    def stored_values(self, weight: PackedWeight) -> int:
        """The number of values that the kernels multiply by, padding included."""
        return weight.tensors[0].numel()

    def pack(self, dense: Tensor) -> PackedWeight | None:
        # The op `pack_into` fills these tensors. It returns False if the format cannot hold the
        # weight's non-zeros, as when a weight for the 2:4 format is not 2:4.
        weight = self.empty(dense.shape, dense.dtype)
        return weight if self._pack_into(matrix_of(dense.detach()), *weight.tensors) else None

    def unpack(self, weight: PackedWeight) -> Tensor:
        return weight_of(self._unpacked(*weight.tensors, *matrix_shape(weight.shape)), weight.shape)

    def check(self, weight: PackedWeight) -> None:
        self._check(*weight.tensors, *matrix_shape(weight.shape))


def empty_lines(count: int, dtype: torch.dtype) -> Tensor:
    """Allocate `count` lines, each with one value for every row of a panel."""
    return torch.empty(count, PANEL, dtype=dtype, device="cpu")
