"""Runtime sparsification and its gradients, as ops that the backend can find in a graph."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from asp.masks.checks import holds
from asp.masks.pattern import NM
from asp.ops.library import define_composite, define_kernel
from asp.ops.sparsify import masked_matmul, masked_matrix


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


class _Sparsify(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, is_signed: bool) -> Tensor:
        if not is_signed or matrix.numel() == 0:
            return masked_matrix(matrix)
        # Every pattern keeps 8 of a tile, so one shift of all the scores changes no ranking.
        wide = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
        lowest = wide.nan_to_num(0, 0, 0).amin()
        scores = (wide - lowest).clamp_(min=torch.finfo(wide.dtype).tiny)
        return torch.where(masked_matrix(scores) != 0, matrix, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


sparsify = define_composite(
    "sparsify(Tensor x, bool is_signed) -> Tensor",
    lambda x, is_signed: _Sparsify.apply(_rows(x), is_signed).view(x.shape),
)


def _mask_of(pattern: Tensor) -> Tensor:
    kept = (pattern != 0).contiguous()
    if pattern.is_cpu and not holds(_rows(kept), NM(2, 4), input_dim=1):  # a GPU would stall
        raise ValueError("the pattern is not 2:4. Pass a result of semi_structured_sparsify.")
    return kept


_mask_of_pattern = define_kernel(
    "mask_of_pattern(Tensor pattern) -> Tensor",
    _mask_of,
    lambda pattern: pattern.new_empty(pattern.shape, dtype=torch.bool),
)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Tensor) -> Tensor:
        return torch.where(kept, x, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _sparsify_like(x: Tensor, pattern: Tensor, is_straight_through: bool) -> Tensor:
    kept = _mask_of_pattern(pattern.detach())
    return _StraightThrough.apply(x, kept) if is_straight_through else torch.where(kept, x, 0)


sparsify_like = define_composite(
    "sparsify_like(Tensor x, Tensor pattern, bool is_straight_through) -> Tensor", _sparsify_like
)


class _Product(torch.autograd.Function):
    """`masked_matmul`. The gradient passes straight through to the sparse operand."""

    @staticmethod
    def forward(
        ctx: Any, sparse: Tensor, dense: Tensor, bias: Tensor | None, *options: Any
    ) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(
            sparse if ctx.needs_input_grad[1] else None, dense if ctx.needs_input_grad[0] else None
        )
        return masked_matmul(sparse, dense, bias, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sparse, dense = ctx.saved_tensors
        dtype, is_weight, is_transposed, is_masked, kernels = ctx.options
        of_bias = grad.sum(dim=0) if ctx.needs_input_grad[2] else None
        grad = grad if is_weight or is_transposed else grad.T  # as for dense @ S.T
        of_sparse = of_dense = None
        if dense is not None:
            dense = dense.to(dtype)
            of_sparse = dense.T @ grad if is_transposed else grad.T @ dense
        if sparse is not None:
            options = (dtype, is_weight, not is_transposed, is_masked, kernels)
            of_dense = _Product.apply(sparse, grad, None, *options)
            of_dense = of_dense.T if is_transposed and not is_weight else of_dense
        return of_sparse, of_dense, of_bias, *[None] * 5


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    dtype, is_weight, is_masked, kernels = options
    operands = (weight, _rows(x).to(dtype)) if is_weight else (_rows(x), weight)
    y = _Product.apply(*operands, bias, dtype, is_weight, False, is_masked, kernels)
    return y.view(*x.shape[:-1], weight.shape[0])


# A linear in `dtype` that sparsifies its weight or else its input, unless that `is_masked` already.
sparsifying_linear = define_composite(
    "sparsifying_linear(Tensor x, Tensor weight, Tensor? bias, ScalarType dtype, "
    "bool is_weight, bool is_masked, str kernels) -> Tensor",
    _linear,
)
