"""SparseGPT (Frantar and Alistarh, 2023).

It prunes a column at a time, and moves each column's error into those that follow, along the rows
of U, where U.T @ U is the inverse Hessian. Unlike the paper it starts with the groups of the
strongest inputs, whose errors then have the most columns left to absorb them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from asp.calibration.algebra import cholesky, shifted, times_transposed
from asp.masks.create import choose_mask
from asp.masks.pattern import NM, Pattern
from asp.masks.ranking import highest
from asp.pruning.method import Solver, entries_in_use, register

_BLOCK = 128


@register(Solver)
def sparsegpt(
    weight: Tensor, hessian: Tensor, pattern: Pattern, damping: float
) -> tuple[Tensor, Tensor]:
    group = pattern.m if isinstance(pattern, NM) else 1
    strongest = hessian.diagonal().view(-1, group).sum(dim=1).argsort(descending=True, stable=True)
    order = (strongest[:, None] * group + torch.arange(group, device=weight.device)).flatten()
    values, kept = in_order(weight[:, order], hessian[order][:, order], pattern, damping)
    return values[:, order.argsort()], kept[:, order.argsort()]


def in_order(
    weight: Tensor, hessian: Tensor, pattern: Pattern, damping: float
) -> tuple[Tensor, Tensor]:
    # Factored in reverse order, H = R @ R.T with R upper, so U is R's inverse.
    reverse = cholesky(shifted(hessian, damping * hessian.diagonal().mean()).flip(0, 1)).flip(0, 1)
    identity = torch.eye(len(hessian), dtype=hessian.dtype, device=hessian.device)
    upper = torch.linalg.solve_triangular(reverse, identity, upper=True).contiguous()
    scales = upper.diagonal().clone()
    upper /= scales[:, None]

    columns = weight.T.clone(memory_format=torch.contiguous_format)
    kept = torch.empty_like(columns, dtype=torch.bool)
    unpruned = entries_in_use(columns)
    group = pattern.m if isinstance(pattern, NM) else _BLOCK
    block = max(1, _BLOCK // group) * group
    for start in range(0, len(columns), block):
        end = min(start + block, len(columns))
        errors = torch.empty_like(columns[start:end])
        for at in range(start, end):
            if at % group == 0:
                ahead = slice(at, min(at + group, end))
                scores = columns[ahead].abs() / scales[ahead, None]
                scores = scores if unpruned is None else scores * unpruned[ahead]
                kept[ahead] = _choose(scores, pattern, at * len(weight))
            stays = kept[at] if unpruned is None else kept[at] & unpruned[at]
            error = errors[at - start].copy_(columns[at]).masked_fill_(stays, 0)
            columns[at + 1 : end].addr_(upper[at, at + 1 : end], error, alpha=-1)
        if end < len(columns):
            columns[end:] -= times_transposed(
                upper[start:end, end:].T.contiguous(), errors.T.contiguous()
            )
    return (columns if unpruned is None else columns * unpruned).T, kept.T


def _choose(scores: Tensor, pattern: Pattern, entries_before: int) -> Tensor:
    if isinstance(pattern, NM):
        return choose_mask(scores, pattern, input_dim=0)
    count = pattern.kept_of(entries_before + scores.numel()) - pattern.kept_of(entries_before)
    return highest(scores, count)
