"""SparseGPT (Frantar and Alistarh, 2023).

It prunes one column of the weight at a time, and updates the later columns to compensate for the
error. The updates follow the rows of the upper triangular U, where U.T @ U is the inverse Hessian.
The Hessian is XᵀX for the layer's inputs X. A *group* is a run of columns whose mask is chosen
together: the m of N:M, or `_BLOCK` columns in unstructured pruning. Unlike the paper, this version
first sorts the columns, in whole groups of m for N:M. Those with the largest Hessian diagonal go
first, so that their errors have the most columns left to absorb them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from asp.calibration.algebra import add_to_diagonal, times_transposed
from asp.masks.create import choose_mask
from asp.masks.pattern import NM, Pattern
from asp.masks.ranking import top_k_mask
from asp.pruning.method import Solver, nonzeros_if_pruned, register

# Columns are pruned in blocks of this many. After each block, all later columns are updated in one
# matmul.
_BLOCK = 128


# A `Solver` is a pruning method that uses calibration data. This one is `method="sparsegpt"`.
@register(Solver)
def sparsegpt(
    weight: Tensor, hessian: Tensor, pattern: Pattern, damping: float
) -> tuple[Tensor, Tensor]:
    """Return the new values and the mask. The caller zeroes the values outside the mask.

    `damping` is the fraction of the Hessian's mean diagonal entry that is added to its diagonal.
    """
    group = pattern.m if isinstance(pattern, NM) else 1
    strongest = hessian.diagonal().view(-1, group).sum(dim=1).argsort(descending=True, stable=True)
    order = (strongest[:, None] * group + torch.arange(group, device=weight.device)).flatten()
    values, kept = _sweep(weight[:, order], hessian[order][:, order], pattern, damping)
    return values[:, order.argsort()], kept[:, order.argsort()]


def _sweep(
    weight: Tensor, hessian: Tensor, pattern: Pattern, damping: float
) -> tuple[Tensor, Tensor]:
    """Prune the columns from left to right."""
    # A Cholesky factorisation in reverse order gives H = R @ R.T with R upper, so U is R's inverse.
    shift = damping * hessian.diagonal().mean()
    r = torch.linalg.cholesky(add_to_diagonal(hessian, shift).flip(0, 1)).flip(0, 1)
    identity = torch.eye(len(hessian), dtype=hessian.dtype, device=hessian.device)
    upper = torch.linalg.solve_triangular(r, identity, upper=True).contiguous()
    scales = upper.diagonal().clone()
    upper /= scales[:, None]

    columns = weight.T.clone(memory_format=torch.contiguous_format)
    kept = torch.empty_like(columns, dtype=torch.bool)
    # If at least 1% of the entries are zero, they count as pruned earlier and must stay zero.
    # `allowed` then marks the non-zeros. Otherwise it is None.
    allowed = nonzeros_if_pruned(columns)
    group = pattern.m if isinstance(pattern, NM) else _BLOCK
    block = max(1, _BLOCK // group) * group
    for start in range(0, len(columns), block):
        end = min(start + block, len(columns))
        errors = torch.empty_like(columns[start:end])
        for i in range(start, end):
            if i % group == 0:  # Choose a group's mask once all earlier errors have reached it.
                ahead = slice(i, min(i + group, end))
                scores = columns[ahead].abs() / scales[ahead, None]
                scores = scores if allowed is None else scores * allowed[ahead]
                kept[ahead] = _choose_group(scores, pattern, i * len(weight))
            stays = kept[i] if allowed is None else kept[i] & allowed[i]
            error = errors[i - start].copy_(columns[i]).masked_fill_(stays, 0)
            columns[i + 1 : end].addr_(upper[i, i + 1 : end], error, alpha=-1)
        if end < len(columns):
            updates = upper[start:end, end:].T.contiguous()
            columns[end:] -= times_transposed(updates, errors.T.contiguous())
    return (columns if allowed is None else columns * allowed).T, kept.T


def _choose_group(scores: Tensor, pattern: Pattern, entries_before: int) -> Tensor:
    """Return the mask of one group, given its scores as [columns, rows].

    `entries_before` is the number of weight entries in earlier groups. Unstructured pruning uses it
    to round each group's count so that the whole weight gets exactly the requested sparsity.
    """
    if isinstance(pattern, NM):
        return choose_mask(scores, pattern, input_dim=0)
    count = pattern.count_kept(entries_before + scores.numel()) - pattern.count_kept(entries_before)
    return top_k_mask(scores, count)
