"""The sums over a layer's inputs that a solver needs."""

from __future__ import annotations

import torch
from torch import Tensor

from asp.calibration.algebra import exact, times_transposed

_ROWS_AT_ONCE, _ENTRIES_AT_ONCE, _STRIPE = 4096, 1 << 22, 512


class Hessian:
    """Of rows x, and of how far the dense model's rows and residual stream lie from them."""

    def __init__(self, dtype: torch.dtype, is_full: bool) -> None:
        self._dtype, self._is_full = dtype, is_full
        self._held: list[list[Tensor]] = []
        self._sums: list[Tensor] = []  # xᵀx, then gapᵀx for each gap
        self._gap_squares, self.count = 0.0, 0
        self.is_paired = True  # until the dense model's rows turn out to be other tokens

    def add(self, rows: Tensor, *gaps: Tensor) -> None:
        """`gaps` are the dense model's inputs less these, and then the same of the residual."""
        most = max(_STRIPE, min(_ROWS_AT_ONCE, _ENTRIES_AT_ONCE // rows.shape[1]))
        for parts in zip(*(each.split(most) for each in (rows, *gaps)), strict=True):
            if len(parts[0]):
                self._held.append([each.to(self._dtype) for each in parts])
                self.count += len(parts[0])
            if sum(len(each[0]) for each in self._held) >= most:
                self._flush()

    def squares(self) -> Tensor | None:
        """xᵀx, or only its diagonal. None without rows."""
        self._flush()
        if not self._sums or not self._is_full:
            return self._sums[0] if self._sums else None
        total = self._sums[0]
        for start in range(_STRIPE, len(total), _STRIPE):  # only the upper stripes were summed
            total[start:, start - _STRIPE : start] = total[start - _STRIPE : start, start:].T
        return total

    def are_finite(self) -> bool:
        self._flush()
        return all(
            each.abs().amax().isfinite() for whole in self._sums for each in whole.split(_STRIPE)
        )

    def drift(self, matrix: Tensor) -> Tensor | None:
        """(The dense model's outputs less this matrix's)ᵀ x."""
        self._flush()
        # Rows that differ by more than their own size belong to other tokens.
        if not self.is_paired or len(self._sums) < 2 or self._gap_squares > self._sums[0].trace():
            return None
        drift = matrix @ self._sums[1]
        return drift + self._sums[2] if len(self._sums) > 2 else drift

    def forget_gaps(self) -> None:
        del self._sums[1:]

    def _flush(self) -> None:
        if held := self._held:
            self._held = []
            with exact(held[0][0].device):
                self._sum_up(held)

    def _sum_up(self, held: list[list[Tensor]]) -> None:
        columns, *gaps = (torch.cat(each).T.contiguous() for each in zip(*held, strict=False))
        size = len(columns)
        if not self._sums:
            shapes = [(size, size) if self._is_full else (size,), *((len(g), size) for g in gaps)]
            self._sums = list(map(columns.new_zeros, shapes))
        if not self._is_full:
            self._sums[0] += columns.square().sum(dim=1)
            return
        for start in range(0, size, _STRIPE):
            stripe = slice(start, start + _STRIPE)
            self._sums[0][stripe, start:] += times_transposed(columns[stripe], columns[start:])
        self._gap_squares += float(gaps[0].square().sum()) if gaps else 0
        for total, gap in zip(self._sums[1:], gaps, strict=False):
            for own, part in zip(total.split(4 * _STRIPE), gap.split(4 * _STRIPE), strict=True):
                own += times_transposed(part, columns) if part.any() else 0
