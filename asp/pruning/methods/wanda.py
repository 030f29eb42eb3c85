"""Wanda (Sun et al., 2023): rank by |weight| × the norm of its input, and change no weight."""

from __future__ import annotations

import torch
from torch import Tensor

from asp.masks.create import choose_mask
from asp.masks.pattern import NM, Pattern
from asp.masks.ranking import highest
from asp.pruning.method import Solver, register

_DEAD = 1e-6  # of the largest norm, so that the weights of dead inputs still rank by magnitude


def scores_of(weight: Tensor, squares: Tensor) -> Tensor:
    norms = squares.sqrt()
    return weight.abs() * norms.clamp(min=_DEAD * norms.max())


@register(Solver, changes_weights=False)
def wanda(
    weight: Tensor, squares: Tensor, pattern: Pattern, damping: float
) -> tuple[Tensor, Tensor]:
    scores = scores_of(weight, squares)
    if isinstance(pattern, NM):
        return weight, choose_mask(scores, pattern, input_dim=1)
    # Each output keeps an equal share, and those with the best next entry keep the remainder.
    share, remainder = divmod(pattern.kept_of(weight.numel()), len(weight))
    ranked, order = scores.sort(dim=1, descending=True, stable=True)
    by_rank = torch.zeros_like(weight, dtype=torch.bool)
    by_rank[:, :share] = True
    if remainder:
        by_rank[:, share] = highest(ranked[:, share], remainder)
    return weight, torch.empty_like(by_rank).scatter_(1, order, by_rank)
