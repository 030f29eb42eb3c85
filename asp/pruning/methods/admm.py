"""Prunes by ADMM on a layer's reconstruction error, as in ALPS (Meng et al., 2024).

It minimises trace(G (W − W₀) H (W − W₀)ᵀ) subject to W = Z, where W₀ is the dense weight and Z has
the sparsity pattern. H is the Hessian XᵀX of the layer's inputs X. G says how much the model's
output depends on each of the layer's outputs: it is the output-side factor of the Fisher matrix. G
and H are both scaled to a unit diagonal. The penalty p on W − Z rises until the mask settles, and
conjugate gradients then refine the kept values.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from asp.calibration.algebra import damped, eigh_in_place, times_transposed
from asp.masks.create import choose_mask
from asp.masks.pattern import Pattern
from asp.pruning.method import Solver, register

_FIRST_PENALTY, _LAST_PENALTY, _ITERATIONS = 0.08, 0.55, 14
# The number of conjugate gradient steps. With G, each step costs up to four times as much, so fewer
# are taken.
_CG_STEPS, _CG_STEPS_WITH_FISHER = 16, 3


# This makes "admm" a pruning method. A `Solver` is a method that uses calibration data.
# `fits_dense_model` says that it aims at the unpruned model's outputs. The caller then adjusts
# `weight` for the errors of the layers pruned earlier, and passes `allowed` and `fisher_blocks`.
@register(Solver, fits_dense_model=True)
def admm(
    weight: Tensor,
    hessian: Tensor,
    pattern: Pattern,
    damping: float,
    allowed: Tensor | None = None,
    fisher_blocks: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    """Return the new values of a weight [outputs, inputs], and its boolean mask.

    `damping` is the fraction by which H's diagonal is raised. `allowed` is False at entries that an
    earlier pruning zeroed, which stay zero, and is None for a dense weight. `fisher_blocks` are the
    diagonal blocks of G, and without them G is the identity.
    """

    def project(values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the nearest matrix that has the pattern, and its mask."""
        values = values if allowed is None else values * allowed
        kept = choose_mask(values, pattern, input_dim=1)
        return values * kept, kept

    curvature = _Curvature(hessian, damping, fisher_blocks)
    dense = curvature.scale(weight)
    (sparse, kept), dual = project(dense), torch.zeros_like(dense)
    growth = (_LAST_PENALTY / _FIRST_PENALTY) ** (1 / (_ITERATIONS - 1))
    for step in range(_ITERATIONS):
        # With the scaled dual U: W = W₀ + p (G ⊗ H + p)⁻¹ (Z − U − W₀), and Z = project(W + U).
        dual /= growth
        change = curvature.solve(sparse.sub_(dual).sub_(dense), _FIRST_PENALTY * growth**step)
        sparse, kept = project(dual.add_(change).add_(dense))
        dual -= sparse
    del dual, change
    support = kept if allowed is None else kept & allowed
    return curvature.unscale(_conjugate_gradients(sparse, support, dense, curvature)), kept


def refit(weight: Tensor, hessian: Tensor, kept: Tensor, damping: float) -> Tensor:
    """Return the values that best reconstruct the layer's outputs under a given mask."""
    curvature = _Curvature(hessian, damping, ())
    dense = curvature.scale(weight)
    return curvature.unscale(_conjugate_gradients(dense * kept, kept, dense, curvature))


class _Curvature:
    """The matrix G ⊗ H, stored as eigenvalues and eigenvectors.

    In the eigenbasis, multiplying by (G ⊗ H + p)⁻¹ is an elementwise division, for any penalty p. H
    acts on a weight's columns. G acts on its rows, and is the identity if it has no blocks.
    """

    def __init__(self, hessian: Tensor, damping: float, fisher_blocks: Sequence[Tensor]) -> None:
        self._h_scales, self._h_values, self._h_basis = _factorize(damped(hessian, damping))
        self._g_scales, self._g_values = hessian.new_ones(2, 1, 1)
        self.g_bases: Sequence[Tensor] = ()
        if fisher_blocks:
            factors = (_factorize(block.to(hessian, copy=True)) for block in fisher_blocks)
            scales, values, self.g_bases = zip(*factors, strict=True)
            self._g_scales, self._g_values = torch.cat(scales)[:, None], torch.cat(values)[:, None]

    def scale(self, weight: Tensor) -> Tensor:
        """Return the weight in the units in which G and H have a unit diagonal."""
        return (weight * self._h_scales).mul_(self._g_scales).contiguous()

    def unscale(self, weight: Tensor) -> Tensor:
        return weight.div_(self._h_scales).div_(self._g_scales)

    def multiply(self, x: Tensor) -> Tensor:
        """Return (G ⊗ H) x, which is G x H."""
        return self._from_basis(self._to_basis(x).mul_(self._h_values).mul_(self._g_values))

    def solve(self, x: Tensor, p: float) -> Tensor:
        """Return p (G ⊗ H + p)⁻¹ x."""
        return self._from_basis(self._to_basis(x).div_(self._g_values / p * self._h_values + 1))

    def _to_basis(self, x: Tensor) -> Tensor:
        # `times_transposed(a, b)` is `a @ b.T`. The bases hold their eigenvectors as rows.
        return _rotate_rows(times_transposed(x, self._h_basis), self.g_bases)

    def _from_basis(self, x: Tensor) -> Tensor:
        return times_transposed(_rotate_rows(x, [b.T for b in self.g_bases]), self._h_basis.T)


def _rotate_rows(matrix: Tensor, blocks: Sequence[Tensor]) -> Tensor:
    """Multiply `matrix` in place, from the left, by the block-diagonal matrix of these blocks."""
    parts = matrix.split([len(block) for block in blocks]) if blocks else ()
    for rows, block in zip(parts, blocks, strict=True):
        rows.copy_(times_transposed(block, rows.T))
    return matrix


def _factorize(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Scale `matrix` to a unit diagonal in place. Return the scales, eigenvalues and vectors."""
    scales = matrix.diagonal().sqrt()
    return scales, *eigh_in_place(matrix.div_(scales).div_(scales[:, None]))


def _conjugate_gradients(x: Tensor, kept: Tensor, dense: Tensor, curvature: _Curvature) -> Tensor:
    """Move the kept entries of `x` in place, to minimise its weighted distance from `dense`."""

    def dot(left: Tensor, right: Tensor) -> Tensor:
        # Without G, each row is a separate linear system with its own step size.
        return (left * right).sum(dim=None if curvature.g_bases else 1, keepdim=True)

    tiny, residual = torch.finfo(dense.dtype).tiny, curvature.multiply(dense - x).mul_(kept)
    direction, squared_residual = residual.clone(), dot(residual, residual)
    for _ in range(_CG_STEPS_WITH_FISHER if curvature.g_bases else _CG_STEPS):
        image = curvature.multiply(direction).mul_(kept)
        denominator = dot(direction, image)
        step = torch.where(denominator > tiny, squared_residual / denominator, 0)
        x.addcmul_(step, direction)
        residual.addcmul_(step, image, value=-1)
        squared_residual, previous = dot(residual, residual), squared_residual
        direction.mul_(squared_residual / previous.clamp(min=tiny)).add_(residual)
    return x
