"""Prunes by ADMM on a layer's reconstruction error, as in ALPS (Meng et al., 2024).

It minimises trace(G (W − W₀) H (W − W₀)ᵀ) subject to W = Z, where W₀ is the dense weight and Z has
the sparsity pattern. H is the Hessian XᵀX of the layer's inputs X. G says how much the model's
output depends on each of the layer's outputs: it is the output-side factor of the Fisher matrix. G
and H are both scaled to a unit diagonal. The penalty p on W − Z rises until the mask settles, and
conjugate gradients then refine the kept values.

The update of W is a proximal one: it also penalises the distance from the previous W. That lets one
matrix inverse serve every penalty and every row, where exact updates would need the eigenvectors of
H, which take five times as long to compute.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from asp.calibration.algebra import (
    add_to_diagonal,
    damped,
    eigh_in_place,
    fast_dtype,
    times_transposed,
)
from asp.masks.create import choose_mask
from asp.masks.pattern import Pattern
from asp.pruning.method import Solver, register

_FIRST_PENALTY, _LAST_PENALTY, _ITERATIONS = 0.15, 0.8, 16
# The inverse that serves all updates is that of H + `_SHIFT`. An update that needs a shift above
# `_MAX_SHIFT` would oscillate, so it gets that shift instead.
_SHIFT, _MAX_SHIFT = 0.7, 1.0
# The number of conjugate gradient steps. With G, each step costs more, so fewer are taken.
_CG_STEPS, _CG_STEPS_WITH_FISHER = 16, 5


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
        return values * kept.view(torch.uint8), kept  # That is faster than multiplying by bools.

    curvature = _Curvature(hessian, damping, fisher_blocks)
    dense = curvature.scale(weight)
    (sparse, kept), dual = project(dense), torch.zeros_like(dense)
    update = _ProximalUpdate(curvature, dense)
    growth = (_LAST_PENALTY / _FIRST_PENALTY) ** (1 / (_ITERATIONS - 1))
    for step in range(_ITERATIONS):
        # With the scaled dual U: W = W₀ + p (G ⊗ H + p)⁻¹ (Z − U − W₀), and Z = project(W + U).
        dual /= growth
        change = update.step(sparse.sub_(dual).sub_(dense), _FIRST_PENALTY * growth**step)
        sparse, kept = project(dual.add_(change).add_(dense))
        dual -= sparse
    del dual, change, update
    support = kept if allowed is None else kept & allowed
    return curvature.unscale(_conjugate_gradients(sparse, support, dense, curvature)), kept


def refit(weight: Tensor, hessian: Tensor, kept: Tensor, damping: float) -> Tensor:
    """Return the values that best reconstruct the layer's outputs under a given mask."""
    curvature = _Curvature(hessian, damping, ())
    dense = curvature.scale(weight)
    return curvature.unscale(_conjugate_gradients(dense * kept, kept, dense, curvature))


class _Curvature:
    """The matrix G ⊗ H, with both factors scaled to a unit diagonal.

    H acts on a weight's columns. G acts on its rows, and is the identity if it has no blocks.
    """

    def __init__(self, hessian: Tensor, damping: float, fisher_blocks: Sequence[Tensor]) -> None:
        self.dtype = fast_dtype(hessian, hessian.dtype)  # Matmuls round their operands to it.
        self._h_scales, self.h = _to_unit_diagonal(damped(hessian, damping))
        self._g_scales, self.g_blocks = hessian.new_ones(1, 1), list[Tensor]()
        if fisher_blocks:
            scaled = [_to_unit_diagonal(block.to(hessian, copy=True)) for block in fisher_blocks]
            self._g_scales = torch.cat([scales for scales, _ in scaled])[:, None]
            self.g_blocks = [block for _, block in scaled]

    def scale(self, weight: Tensor) -> Tensor:
        """Return the weight in the units in which G and H have a unit diagonal."""
        return (weight * self._h_scales).mul_(self._g_scales).contiguous()

    def unscale(self, weight: Tensor) -> Tensor:
        return weight.div_(self._h_scales).div_(self._g_scales)

    @functools.cached_property
    def _rounded(self) -> list[Tensor]:
        return [matrix.to(self.dtype) for matrix in (self.h, *self.g_blocks)]

    def multiply(self, x: Tensor) -> Tensor:
        """Return (G ⊗ H) x, which is G x H."""
        h, *g_blocks = self._rounded
        # `times_transposed(a, b)` is `a @ b.T`, and H is symmetric.
        return _multiply_rows(g_blocks, times_transposed(x.to(self.dtype), h)).to(x.dtype)


class _ProximalUpdate:
    """Tracks y = p (G ⊗ H + p)⁻¹ x, while x and the penalty p change slowly.

    In the basis of G's eigenvectors, a row with the eigenvalue g solves y (H + s) = s x, where the
    *shift* s is p / g. Each step solves y (H + b) = s x + (b − s) y_old instead, with one constant
    shift b. The two equations agree once y has stopped changing.
    """

    def __init__(self, curvature: _Curvature, like: Tensor) -> None:
        factor = torch.linalg.cholesky(add_to_diagonal(curvature.h, _SHIFT))
        self._inverse = torch.cholesky_inverse(factor).mT.to(curvature.dtype)
        self._y = torch.zeros_like(like, dtype=curvature.dtype)
        # The bases hold their eigenvectors as rows.
        pairs = [eigh_in_place(block.clone()) for block in curvature.g_blocks]
        self._bases = [basis.to(curvature.dtype) for _, basis in pairs]
        self._transposed_bases = [basis.T.contiguous() for basis in self._bases]
        self._g_values = torch.cat([values for values, _ in pairs] or [like.new_ones(1)])[:, None]

    def step(self, x: Tensor, p: float) -> Tensor:
        """Return the next approximation of y."""
        shifts = (p / self._g_values).clamp(max=_MAX_SHIFT).to(self._y.dtype)
        right_side = _multiply_rows(self._bases, x.to(self._y.dtype)) * shifts
        self._y = times_transposed(right_side.addcmul_(self._y, _SHIFT - shifts), self._inverse)
        return _multiply_rows(self._transposed_bases, self._y)


def _multiply_rows(blocks: Sequence[Tensor], matrix: Tensor) -> Tensor:
    """Multiply `matrix` from the left by the block-diagonal matrix of these blocks, if any."""
    if not blocks:
        return matrix
    parts = zip(blocks, matrix.split([len(block) for block in blocks]), strict=True)
    return torch.cat([times_transposed(block, rows.T) for block, rows in parts])


def _to_unit_diagonal(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Scale `matrix` to a unit diagonal in place. Return the scales, and the matrix."""
    scales = matrix.diagonal().sqrt()
    return scales, matrix.div_(scales).div_(scales[:, None])


def _conjugate_gradients(x: Tensor, kept: Tensor, dense: Tensor, curvature: _Curvature) -> Tensor:
    """Move the kept entries of `x` in place, to minimise its weighted distance from `dense`."""

    def dot(left: Tensor, right: Tensor) -> Tensor:
        # Without G, each row is a separate linear system with its own step size.
        return (left * right).sum(dim=None if curvature.g_blocks else 1, keepdim=True)

    tiny, residual = torch.finfo(dense.dtype).tiny, curvature.multiply(dense - x).mul_(kept)
    direction, squared_residual = residual.clone(), dot(residual, residual)
    for _ in range(_CG_STEPS_WITH_FISHER if curvature.g_blocks else _CG_STEPS):
        image = curvature.multiply(direction).mul_(kept)
        denominator = dot(direction, image)
        step = torch.where(denominator > tiny, squared_residual / denominator, 0)
        x.addcmul_(step, direction)
        residual.addcmul_(step, image, value=-1)
        squared_residual, previous = dot(residual, residual), squared_residual
        direction.mul_(squared_residual / previous.clamp(min=tiny)).add_(residual)
    return x
