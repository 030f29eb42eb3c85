"""Rounds a weight to a few levels times a scale for each group of inputs, with error feedback.

The aim is a small error of the layer's outputs, trace(E H Eᵀ), where E is the weight's rounding
error and the *Hessian* H is XᵀX for the layer's inputs X. As in GPTQ (Frantar et al., 2023), the
columns are rounded one after another, and each makes up for the errors of the earlier ones. With
H = U D Uᵀ, where U is upper triangular with a unit diagonal, column i aims at the *target*

    t[i] = weight[i] + the sum over j < i of U[j, i] * E[j]

and adds D[i] * (t[i] - rounded[i]) ** 2 to the outputs' error. The groups, and the columns within
each, go in order of falling input energy, so that the largest errors have the most columns left to
absorb them. Each group is rounded with several candidate scales at once, and each row takes the one
that adds the least error.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

MAX_GROUP_SCALE = 127
# Each candidate scale maps the group's largest magnitude to one of these multiples of the first or
# of the last level. The first one gives back a weight that needs no rounding.
_STRETCHES = (1, 0.86, 0.9, 0.935, 0.97, 1.03, 1.065, 1.1)


class GroupRounding:
    """Rounds matrices of `inputs` columns, in groups of `group` columns.

    `levels` are ascending integers. `hessian` may lack the last columns, which are then padding.
    Without it, all columns count as independent and equally important.
    """

    def __init__(
        self, levels: Sequence[int], group: int, inputs: int, hessian: Tensor | None
    ) -> None:
        self._group, values = group, torch.tensor(levels, dtype=torch.float32, device="cpu")
        self._peak_levels = torch.outer(values[[0, -1]], values.new_tensor(_STRETCHES)).view(-1, 1)
        # The nearest level can change only at multiples of one half, so a table finds it.
        self._table_offset = -2 * values[0]
        centres = torch.arange(2 * levels[0], 2 * levels[-1] + 1, device="cpu") / 2 + 0.25
        self._nearest_level = values[(centres[:, None] - values).abs().argmin(dim=1)]

        full = torch.eye(inputs, dtype=values.dtype, device="cpu")
        if hessian is not None:
            full *= hessian.diagonal().min()
            full[: len(hessian), : len(hessian)] = hessian
        energies = full.diagonal().view(-1, group)
        self._group_order = energies.sum(dim=1).argsort(descending=True, stable=True)
        within = energies[self._group_order].argsort(dim=1, descending=True, stable=True)
        self._order = (self._group_order[:, None] * group + within).flatten()
        # A Cholesky factorization in reverse order gives an upper triangular factor.
        backwards = self._order.flip(0)
        full = full[backwards[:, None], backwards]
        factor = torch.linalg.cholesky(full).flip(0, 1)
        self._costs = factor.diagonal().square().tolist()  # This is D.
        self._feedback = factor.div_(factor.diagonal().clone()).T.contiguous()  # This is Uᵀ.

    def __call__(self, matrix: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        """Return each entry's level and each group's scale, as int8 matrices.

        The level is zero wherever the boolean `kept` is False.
        """
        # From here on, the first dimension runs over the columns, in the order of rounding.
        weights, is_kept = matrix.T[self._order], kept.T[self._order]
        levels, errors = torch.empty_like(weights, dtype=torch.int8), torch.empty_like(weights)
        scales = levels.new_empty(len(self._group_order), len(matrix))
        for start, group in zip(
            range(0, len(weights), self._group), self._group_order, strict=True
        ):
            columns = slice(start, start + self._group)
            carried = self._feedback[columns, :start] @ errors[:start]
            rounded, scales[group] = self._round_group(
                columns, weights[columns], is_kept[columns].float(), carried
            )
            levels[self._order[columns]] = rounded.to(torch.int8)
            errors[columns] = weights[columns] - rounded * scales[group]
        return levels.T.contiguous(), scales.T

    def _round_group(
        self, columns: slice, weights: Tensor, is_kept: Tensor, carried: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return one group's levels and scales. `carried` is the earlier groups' feedback."""
        feedback, targets = self._feedback[columns, columns], weights + carried
        # These are the values that the group would get if it did not have to be rounded.
        ideal = (weights + torch.linalg.solve_triangular(feedback, carried, upper=False)) * is_kept
        peaks = ideal.gather(0, ideal.abs().max(dim=0, keepdim=True).indices)
        scales = (peaks / self._peak_levels).round_().clamp_(-MAX_GROUP_SCALE, MAX_GROUP_SCALE)
        scales.masked_fill_(scales == 0, 1)  # Its shape is [candidates, rows].
        errors, losses = scales.new_empty(len(weights), *scales.shape), torch.zeros_like(scales)
        steps = 2 / scales
        for i, cost in enumerate(self._costs[columns]):
            target = torch.addmv(
                targets[i].repeat(len(scales)), errors[:i].flatten(1).T, feedback[i, :i]
            ).view_as(scales)
            entries = torch.addcmul(self._table_offset, target, steps)
            entries.clamp_(0, len(self._nearest_level) - 1)
            levels = self._nearest_level.index_select(0, entries.int().flatten()).view_as(scales)
            rounded = levels.mul_(is_kept[i]).mul_(scales)
            torch.sub(weights[i], rounded, out=errors[i])
            losses.addcmul_(target.sub_(rounded), target, value=cost)
        best = losses.min(dim=0, keepdim=True).indices
        scale, error = scales.gather(0, best)[0], errors.gather(1, best.expand(len(errors), 1, -1))
        return ((weights - error[:, 0]) / scale).round_(), scale
