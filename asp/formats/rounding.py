"""Rounds a weight up or down so that the errors cancel for the layer's mean input.

Many layers get inputs whose mean is far from zero, such as those after a ReLU, or a language
model's output head. Rounding each weight to the nearest integer then shifts an output by the same
amount for every input. That bias does more harm than noise, because no average removes it.

The method is GPTQ's error feedback, for inputs that are independent apart from their means. The
columns are rounded in a few batches, and each batch leans against the bias that the earlier ones
left.
"""

from __future__ import annotations

import torch
from torch import Tensor

_MAX_LEAN = 0.49  # This keeps every value from moving past the integers next to it.
_MIN_VARIANCE = 1e-3  # As a fraction of the inputs' mean square.


class UnbiasedRounding:
    """Rounds matrices whose columns are multiplied by inputs with these means and variances."""

    def __init__(self, means: Tensor, variances: Tensor) -> None:
        mean_square = (means.square() + variances).mean()
        means, variances = (means / mean_square.sqrt()).float(), (variances / mean_square).float()
        # The floor keeps a column that was constant in a small sample from absorbing everything.
        variances = variances.clamp(min=variances.median().clamp(min=_MIN_VARIANCE))
        # A column's *capacity* for absorbing bias grows with its mean, and falls with the noise
        # that changing the column adds. The columns with the most capacity are rounded last.
        self._capacities, self._order = (means.square() / variances).sort(stable=True)
        self._means, self._gains = means[self._order], (means / variances)[self._order]

    def __call__(self, matrix: Tensor) -> Tensor:
        """Return the float32 matrix with each value rounded up or down. Zeros stay zero."""
        order = self._order.expand_as(matrix)
        values = matrix.gather(1, order)
        is_kept, bias = values.bool().float(), values.new_zeros(len(values))
        capacity_left, start = is_kept @ self._capacities, 0
        while start < len(self._order):  # Each batch takes half of the remaining columns.
            batch = slice(start, start + max((len(self._order) - start) // 2, 1))
            lean = torch.outer(bias / (1 + capacity_left.clamp(min=0)), self._gains[batch])
            lean = lean.nan_to_num_(0).clamp_(-_MAX_LEAN, _MAX_LEAN)
            rounded = (values[:, batch] - lean).round_()
            bias += (rounded - values[:, batch]) @ self._means[batch]
            capacity_left -= is_kept[:, batch] @ self._capacities[batch]
            values[:, batch], start = rounded, batch.stop
        return torch.empty_like(values).scatter_(1, order, values)
