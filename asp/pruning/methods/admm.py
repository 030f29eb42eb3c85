"""Operator splitting on a layer's reconstruction error, as in ALPS (Meng et al., 2024).

With each input scaled to unit norm, it minimises (W − W₀) H (W − W₀)ᵀ subject to W = Z, where Z
has the pattern. The penalty p rises until the mask settles. Conjugate gradients then solve for the
kept values.
"""

from __future__ import annotations

import torch
from torch import Tensor

from asp.calibration.algebra import inverse, shifted, times_transposed
from asp.masks.create import choose_mask
from asp.masks.pattern import Pattern
from asp.pruning.method import Solver, register

_PENALTIES = (0.05, 0.1, 0.2, 0.4, 0.8)
_ITERATIONS = 7  # at each penalty
_GRADIENT_STEPS = 10


@register(Solver)
def admm(
    weight: Tensor, hessian: Tensor, pattern: Pattern, damping: float
) -> tuple[Tensor, Tensor]:
    norms, hessian = _normalised(hessian, damping)
    dense = weight * norms
    kept = choose_mask(dense, pattern, input_dim=1)
    sparse, dual, previous = dense * kept, torch.zeros_like(dense), _PENALTIES[0]
    for penalty in _PENALTIES:
        dual *= previous / penalty
        previous, pull = penalty, inverse(shifted(hessian, penalty)).mul_(penalty)
        for _ in range(_ITERATIONS):
            # W = W₀ + p (Z − U − W₀) (H + p)⁻¹, and Z is the sparse matrix nearest to W + U.
            dual += times_transposed(sparse.sub_(dual).sub_(dense), pull).add_(dense)
            kept = choose_mask(dual, pattern, input_dim=1)
            sparse = dual * kept
            dual -= sparse
    return _refined(sparse, kept, dense, hessian) / norms, kept


def refit(weight: Tensor, hessian: Tensor, kept: Tensor, damping: float) -> Tensor:
    """The kept values, for a mask that was chosen elsewhere."""
    norms, hessian = _normalised(hessian, damping)
    return _refined(weight * norms * kept, kept, weight * norms, hessian) / norms


def _normalised(hessian: Tensor, damping: float) -> tuple[Tensor, Tensor]:
    hessian = shifted(hessian, damping * hessian.diagonal().mean())
    norms = hessian.diagonal().sqrt()
    return norms, hessian.div_(norms).div_(norms[:, None])


def _refined(sparse: Tensor, kept: Tensor, dense: Tensor, hessian: Tensor) -> Tensor:
    """Conjugate gradients on the support. Each output is a system of its own."""
    support, tiny = kept.to(dense.dtype), torch.finfo(dense.dtype).tiny
    residual = times_transposed(dense - sparse, hessian).mul_(support)
    direction, size = residual.clone(), _dots(residual, residual)
    for _ in range(_GRADIENT_STEPS):
        bent = times_transposed(direction, hessian).mul_(support)
        curvature = _dots(direction, bent)
        step = torch.where(curvature > tiny, size / curvature, 0)
        sparse.addcmul_(step, direction)
        residual.addcmul_(step, bent, value=-1)
        size, previous = _dots(residual, residual), size
        direction.mul_(size / previous.clamp(min=tiny)).add_(residual)
    return sparse


def _dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=1, keepdim=True)
