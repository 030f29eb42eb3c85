"""The differentiable ops behind `asp.training`, which choose a 2:4 mask on every call.

They are registered in `torch.ops.asp`, so that `asp.compile` can find them in a graph. It replaces
a matmul that reads the result of `sparsify` or `sparsify_like` by `sparsifying_linear`, which can
run a sparse kernel. An op that chooses a mask uses the straight-through estimator: the gradient
flows to the dense tensor as if no mask had been applied.

A mask here is "transposable": it keeps two entries in each row and each column of every 4×4 tile,
so the masked matrix is 2:4 in the backward pass too. `masked_matrix` chooses and applies such a
mask. `define_composite` registers an op that tracing replaces by its Python function, and
`define_kernel` one that stays opaque. `as_rows` flattens all dimensions but the last.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from asp.backends.matmul import as_rows
from asp.masks.checks import satisfies_pattern
from asp.masks.pattern import NM
from asp.ops.library import define_composite, define_kernel
from asp.ops.sparsify import masked_matmul, masked_matrix


class _StraightThrough(torch.autograd.Function):
    """Computes `function(x)`, and passes the gradient back to `x` unchanged."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _masked_by_signed_value(matrix: Tensor) -> Tensor:
    """Apply the transposable 2:4 mask that keeps the largest signed sum."""
    # `masked_matrix` ranks by magnitude, so shift all values above zero. Every mask keeps 8 entries
    # of a 4×4 tile, so the shift does not change which mask is best.
    wide = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    scores = (wide - wide.nan_to_num(0, 0, 0).amin()).clamp_(min=torch.finfo(wide.dtype).tiny)
    return torch.where(masked_matrix(scores) != 0, matrix, 0)


def _sparsify(x: Tensor, is_signed: bool) -> Tensor:
    """Mask `x` to 2:4, ranking entries by signed value if `is_signed`, and else by magnitude."""
    apply_mask = _masked_by_signed_value if is_signed and x.numel() != 0 else masked_matrix
    return _StraightThrough.apply(as_rows(x), apply_mask).view(x.shape)


sparsify = define_composite("sparsify(Tensor x, bool is_signed) -> Tensor", _sparsify)


def _checked_mask(pattern: Tensor) -> Tensor:
    """Return where `pattern`, a tensor that was masked earlier, is nonzero. Raise if it is not 2:4.

    The check runs only on the CPU, as it would stall a GPU.
    """
    kept = (pattern != 0).contiguous()
    if pattern.is_cpu and not satisfies_pattern(as_rows(kept), NM(2, 4), input_dim=1):
        raise ValueError("the pattern is not 2:4. Pass a result of semi_structured_sparsify.")
    return kept


# The check depends on values, so it has to be in an op that the compiler does not trace into.
_mask_of_pattern = define_kernel(
    "mask_of_pattern(Tensor pattern) -> Tensor",
    _checked_mask,
    lambda pattern: pattern.new_empty(pattern.shape, dtype=torch.bool),
)


def _sparsify_like(x: Tensor, pattern: Tensor, is_straight_through: bool) -> Tensor:
    """Zero `x` wherever `pattern` is zero. Mask the gradient too, unless `is_straight_through`."""
    kept = _mask_of_pattern(pattern.detach())
    if is_straight_through:
        return _StraightThrough.apply(x, lambda x: torch.where(kept, x, 0))
    return torch.where(kept, x, 0)


sparsify_like = define_composite(
    "sparsify_like(Tensor x, Tensor pattern, bool is_straight_through) -> Tensor", _sparsify_like
)


class _MaskedMatmul(torch.autograd.Function):
    """Adds gradients to `masked_matmul`, which multiplies `dense` by S, the masked `sparse`.

    `options` is (dtype, is_weight, is_transposed, is_masked, kernels). The comment above
    `sparsifying_linear` explains all but `is_transposed`.

    The result is `dense @ S` if `is_transposed`. Otherwise it is `dense @ S.T` if `sparse` is the
    layer's weight (`is_weight`), and `S @ dense.T` if `sparse` is the layer's input.
    """

    @staticmethod
    def forward(ctx: Any, sparse: Tensor, dense: Tensor, bias: Any, *options: Any) -> Tensor:
        ctx.options, (sparse_needs_grad, dense_needs_grad) = options, ctx.needs_input_grad[:2]
        # Each operand is needed only for the gradient of the other one.
        ctx.save_for_backward(
            sparse if dense_needs_grad else None, dense if sparse_needs_grad else None
        )
        return masked_matmul(sparse, dense, bias, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sparse, dense = ctx.saved_tensors
        dtype, is_weight, is_transposed, is_masked, kernels = ctx.options
        grad_bias = grad.sum(dim=0) if ctx.needs_input_grad[2] else None
        # `S @ dense.T` is the transpose of `dense @ S.T`, so the same formulas serve both.
        grad = grad if is_weight or is_transposed else grad.T
        grad_sparse = grad_dense = None
        if dense is not None:
            dense = dense.to(dtype)
            grad_sparse = dense.T @ grad if is_transposed else grad.T @ dense
        if sparse is not None:
            options = (dtype, is_weight, not is_transposed, is_masked, kernels)
            grad_dense = _MaskedMatmul.apply(sparse, grad, None, *options)
            grad_dense = grad_dense.T if is_transposed and not is_weight else grad_dense
        return grad_sparse, grad_dense, grad_bias, *(None for _ in ctx.options)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    dtype, is_weight, is_masked, kernels = options
    sparse, dense = (weight, as_rows(x).to(dtype)) if is_weight else (as_rows(x), weight)
    # The False is `is_transposed`, which only the backward pass sets.
    y = _MaskedMatmul.apply(sparse, dense, bias, dtype, is_weight, False, is_masked, kernels)
    return y.view(*x.shape[:-1], weight.shape[0])


# Computes `F.linear` in `dtype` with one operand masked to 2:4: the weight if `is_weight`, and
# otherwise the input. `is_masked` says that this operand is 2:4 already. `kernels` is the
# `asp.compile` option of that name: "sparse" or "dense" forces a kernel, and "auto" lets asp pick.
sparsifying_linear = define_composite(
    "sparsifying_linear(Tensor x, Tensor weight, Tensor? bias, ScalarType dtype, "
    "bool is_weight, bool is_masked, str kernels) -> Tensor",
    _linear,
)
