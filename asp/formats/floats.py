"""The formats that keep their values' dtype. C++ packs them, as training does that every step."""

from __future__ import annotations

import abc
from collections.abc import Sequence

import torch
from torch import Tensor

from asp import _native
from asp.formats.format import PackedWeight
from asp.formats.panels import PANEL, PanelFormat, matrix_of, matrix_shape, weight_of


class FloatFormat(PanelFormat):
    def __init__(self) -> None:
        super().__init__()
        self._pack_into, self._unpacked, self._check = (
            _native.op(name, self.overload) for name in ("pack_into", "unpacked", "check_packed")
        )

    @abc.abstractmethod
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> PackedWeight:
        """With room for any weight of this shape, so that a compiled graph's inputs keep theirs."""

    def suits(self, dense: Tensor) -> bool:
        """False if a later format in the table runs it faster."""
        return True

    def trimmed(self, weight: PackedWeight) -> PackedWeight:
        """Without the room that it does not use."""
        return weight

    def stored_values(self, weight: PackedWeight) -> int:
        """How many the kernels multiply by, padding included."""
        return weight.tensors[0].numel()

    def pack(self, dense: Tensor) -> PackedWeight | None:
        weight = self.empty(dense.shape, dense.dtype)
        return weight if self._pack_into(matrix_of(dense.detach()), *weight.tensors) else None

    def unpack(self, weight: PackedWeight) -> Tensor:
        return weight_of(self._unpacked(*weight.tensors, *matrix_shape(weight.shape)), weight.shape)

    def check(self, weight: PackedWeight) -> None:
        self._check(*weight.tensors, *matrix_shape(weight.shape))


def empty_lines(count: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(count, PANEL, dtype=dtype, device="cpu")
