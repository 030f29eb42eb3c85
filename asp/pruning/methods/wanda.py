"""Wanda (Sun et al., 2023): ranks by |weight| × the norm of its input, and updates no weight."""

from __future__ import annotations

import torch
from torch import Tensor

from asp.masks.create import choose_mask
from asp.masks.pattern import NM, Pattern
from asp.masks.ranking import top_k_mask
from asp.pruning.method import Solver, register

# Norms are at least this fraction of the largest, so an always-zero input still ranks by magnitude.
_MIN_NORM = 1e-6


def scores_of(weight: Tensor, squares: Tensor) -> Tensor:
    """Return each weight's magnitude times the norm of each column's input.

    `squares` holds each input feature's sum of squares over the calibration tokens.
    """
    norms = squares.sqrt()
    return weight.abs() * norms.clamp(min=_MIN_NORM * norms.max())


# A `Solver` is a pruning method that works on one matrix, from the statistics of its inputs.
# With `changes_weights=False`, the method gets `squares` in place of the Hessian XᵀX of the
# inputs X, whose diagonal it is.
@register(Solver, changes_weights=False)
def wanda(
    weight: Tensor, squares: Tensor, pattern: Pattern, damping: float
) -> tuple[Tensor, Tensor]:
    """Return the unchanged weight and its boolean mask. `damping` is unused."""
    scores = scores_of(weight, squares)
    if isinstance(pattern, NM):
        return weight, choose_mask(scores, pattern, input_dim=1)
    # The pattern is unstructured, so it fixes only how many entries the whole weight keeps. Every
    # row keeps equally many, and the remainder goes to the rows with the best next score.
    per_row, remainder = divmod(pattern.count_kept(weight.numel()), len(weight))
    ranked, order = scores.sort(dim=1, descending=True, stable=True)
    by_rank = torch.zeros_like(weight, dtype=torch.bool)
    by_rank[:, :per_row] = True
    if remainder:
        by_rank[:, per_row] = top_k_mask(ranked[:, per_row], remainder)
    return weight, torch.empty_like(by_rank).scatter_(1, order, by_rank)
