"""Operator splitting on a layer's reconstruction error, as in ALPS (Meng et al., 2024).

It minimises tr G (W − W₀) H (W − W₀)ᵀ subject to W = Z, where Z has the pattern. H is the inputs'
second moment and G weighs the outputs; both are scaled to a unit diagonal. The penalty p rises
until the mask settles. Conjugate gradients then solve for the kept values.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from asp.calibration.algebra import damped_diagonal, eigen, shifted, times_transposed
from asp.masks.create import choose_mask
from asp.masks.pattern import Pattern
from asp.pruning.method import Solver, register

_FIRST_PENALTY, _LAST_PENALTY, _ITERATIONS = 0.08, 0.55, 14
_GRADIENT_STEPS, _COUPLED_STEPS = 16, 3  # with G, each costs up to four times as much


@register(Solver, fits_dense_model=True)
def admm(
    weight: Tensor,
    hessian: Tensor,
    pattern: Pattern,
    damping: float,
    in_use: Tensor | None = None,
    output_blocks: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    def nearest(values: Tensor) -> tuple[Tensor, Tensor]:
        values = values if in_use is None else values * in_use
        kept = choose_mask(values, pattern, input_dim=1)
        return values * kept, kept

    metric = _Metric(hessian, damping, output_blocks)
    dense = metric.scaled(weight)
    (sparse, kept), dual = nearest(dense), torch.zeros_like(dense)
    growth = (_LAST_PENALTY / _FIRST_PENALTY) ** (1 / (_ITERATIONS - 1))
    for step in range(_ITERATIONS):
        # W = W₀ + p (G ⊗ H + p)⁻¹ (Z − U − W₀), and Z is the sparse matrix nearest to W + U.
        dual /= growth
        pulled = metric.pull(sparse.sub_(dual).sub_(dense), _FIRST_PENALTY * growth**step)
        sparse, kept = nearest(dual.add_(pulled).add_(dense))
        dual -= sparse
    del dual, pulled
    support = kept if in_use is None else kept & in_use
    return metric.unscaled(_refined(sparse, support, dense, metric)), kept


def refit(weight: Tensor, hessian: Tensor, kept: Tensor, damping: float) -> Tensor:
    """The kept values, for a mask that was chosen elsewhere."""
    metric = _Metric(hessian, damping, ())
    dense = metric.scaled(weight)
    return metric.unscaled(_refined(dense * kept, kept, dense, metric))


class _Metric:
    """G ⊗ H in its eigenbasis, where every penalty's inverse is a division."""

    def __init__(self, hessian: Tensor, damping: float, output_blocks: Sequence[Tensor]) -> None:
        self._norms, self._values, self._basis = _factored(
            shifted(hessian, damped_diagonal(hessian, damping))
        )
        self.couples_rows = bool(output_blocks)
        self._row_norms, self._row_values = hessian.new_ones(2, 1, 1)
        self._row_bases: Sequence[Tensor] = ()
        if output_blocks:
            blocks = (_factored(each.to(hessian, copy=True)) for each in output_blocks)
            norms, values, self._row_bases = zip(*blocks, strict=True)
            self._row_norms, self._row_values = (torch.cat(x)[:, None] for x in (norms, values))

    def scaled(self, weight: Tensor) -> Tensor:
        return (weight * self._norms).mul_(self._row_norms).contiguous()

    def unscaled(self, weight: Tensor) -> Tensor:
        return weight.div_(self._norms).div_(self._row_norms)

    def times(self, matrix: Tensor) -> Tensor:
        return self._back(self._forth(matrix).mul_(self._values).mul_(self._row_values))

    def pull(self, matrix: Tensor, penalty: float) -> Tensor:
        return self._back(self._forth(matrix).div_(self._row_values / penalty * self._values + 1))

    def _forth(self, matrix: Tensor) -> Tensor:
        return self._turn_rows(times_transposed(matrix, self._basis), self._row_bases)

    def _back(self, matrix: Tensor) -> Tensor:
        turned = self._turn_rows(matrix, [each.T for each in self._row_bases])
        return times_transposed(turned, self._basis.T)

    @staticmethod
    def _turn_rows(matrix: Tensor, bases: Sequence[Tensor]) -> Tensor:
        parts = matrix.split([len(each) for each in bases]) if bases else ()
        for part, basis in zip(parts, bases, strict=True):
            part.copy_(times_transposed(basis, part.T))
        return matrix


def _factored(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Its diagonal's roots, and the eigenvalues and vectors of what is left. It is overwritten."""
    norms = matrix.diagonal().sqrt()
    return norms, *eigen(matrix.div_(norms).div_(norms[:, None]))


def _refined(sparse: Tensor, kept: Tensor, dense: Tensor, metric: _Metric) -> Tensor:
    """Conjugate gradients on the support. Without G, each output is a system of its own."""

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(dim=None if metric.couples_rows else 1, keepdim=True)

    tiny, residual = torch.finfo(dense.dtype).tiny, metric.times(dense - sparse).mul_(kept)
    direction, size = residual.clone(), dot(residual, residual)
    for _ in range(_COUPLED_STEPS if metric.couples_rows else _GRADIENT_STEPS):
        bent = metric.times(direction).mul_(kept)
        curvature = dot(direction, bent)
        step = torch.where(curvature > tiny, size / curvature, 0)
        sparse.addcmul_(step, direction)
        residual.addcmul_(step, bent, value=-1)
        size, previous = dot(residual, residual), size
        direction.mul_(size / previous.clamp(min=tiny)).add_(residual)
    return sparse
