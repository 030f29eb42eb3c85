"""Autograd for matmuls with a packed weight, which is a compact copy of a sparse weight.

A model that is trained under `asp.compile` multiplies by the packed copy, and the gradient goes to
the dense weight. A model converted by `asp.pack` has no dense weights, so `untrainable` makes its
backward pass raise. `define_kernel` defines an op from its schema, kernel and fake kernel, and
`define_composite` one that tracing decomposes.

A `Geometry` holds a convolution's stride, padding, dilation and output memory format, or marks a
linear. Ops take it as the four arguments that GEOMETRY spells out. `kept` is a weight's boolean
mask, which is False at pruned entries. Each `is_*sparse` argument is a list that says for each
power-of-two range of token counts (matmul rows) whether to use the sparse kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from asp.backends.cpu import CPU
from asp.backends.matmul import Geometry, as_rows
from asp.formats.format import PackedWeight
from asp.ops.library import define_composite, define_kernel
from asp.ops.matmul import GEOMETRY, multiply
from asp.state.runs import decision_for


def _kept_gradient(grad: Tensor, x: Tensor, kept: Tensor, *rest: Any) -> Tensor:
    """Implement `weight_gradient`. `rest` holds the geometry's four fields and `is_sparse`."""
    geometry, is_sparse = Geometry.of(*rest[:4]), rest[4]
    tokens = geometry.count_tokens(x, kept.shape)
    # `decision_for` picks the item of `is_sparse` for this token count.
    if tokens and decision_for(tokens, is_sparse):
        return CPU.kept_gradient(grad, x, kept, geometry)
    full = grad.T @ x if geometry.is_linear else conv2d_weight(x, kept.shape, grad, *geometry[:3])
    has_output_layout = geometry.is_linear and full.dtype is torch.float32
    full = full if has_output_layout else _like_kept(grad, x, kept).copy_(full)
    return full.masked_fill_(~kept, 0)


def _like_kept(grad: Tensor, x: Tensor, kept: Tensor, *_: object) -> Tensor:
    """Allocate the result of `weight_gradient`. This is also the op's fake kernel."""
    return x.new_empty(kept.shape, dtype=torch.float32)


# Computes the weight's gradient in float32 for its kept entries, and zero for the others.
# For a linear, `grad` and `x` must be matrices.
weight_gradient = define_kernel(
    f"weight_gradient(Tensor grad, Tensor x, Tensor kept, {GEOMETRY}, bool[] is_sparse) -> Tensor",
    _kept_gradient,
    _like_kept,
)


class _Differentiable(torch.autograd.Function):
    """Implements `differentiable_matmul`, whose schema below names the arguments in `rest`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dense: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        # `ctx.format` is the transposed weight's. `is_input_sparse` and `is_weight_sparse` choose
        # the kernels for the gradients of the input and of the weight.
        packed, format, is_sparse, transposed, ctx.format, ctx.is_input_sparse = rest[:6]
        kept, ctx.is_weight_sparse, ctx.geometry = rest[6], rest[7], Geometry.of(*rest[8:])
        needs_x = ctx.needs_input_grad[1] or not ctx.geometry.is_linear
        ctx.save_for_backward(x if needs_x else None, dense, kept, *transposed)
        weight = PackedWeight(format, packed, tuple(dense.shape))
        # `multiply` runs the sparse kernel on `weight` or torch's op on `dense`, by `is_sparse`.
        return multiply(x, dense, weight, ctx.geometry, bias, is_sparse)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Here `packed` holds the tensors of the transposed weight.
        (x, dense, kept, *packed), geometry = ctx.saved_tensors, ctx.geometry
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        leading, grad_x, grad_weight = grad.shape[:-1], None, None
        if geometry.is_linear:
            grad, x = as_rows(grad), None if x is None else as_rows(x)
        if needs_x and packed:
            # The input gradient is `grad` times the transposed weight. For a convolution,
            # `geometry.backwards` makes that a transposed convolution.
            swapped = dense.detach().transpose(0, 1)
            weight = PackedWeight(ctx.format, packed, tuple(swapped.shape))
            grad_x = multiply(grad, swapped, weight, geometry.backwards, None, ctx.is_input_sparse)
        if needs_weight and kept is not None:
            grad_weight = weight_gradient(grad, x, kept, *geometry, ctx.is_weight_sparse)
        # Dense ops compute whichever of the gradients of (x, weight, bias) are marked here.
        wanted = [needs_x and grad_x is None, needs_weight and grad_weight is None, False]
        if any(wanted):
            gradients = _dense_gradients(grad, x, dense.to(grad.dtype), geometry, wanted)
            grad_x = gradients[0] if wanted[0] else grad_x
            grad_weight = gradients[1] if wanted[1] else grad_weight
        if grad_x is not None and geometry.is_linear:
            grad_x = grad_x.view(*leading, dense.shape[1])
        grad_bias = grad.sum(dim=0 if geometry.is_linear else (0, 2, 3)) if needs_bias else None
        # The 12 arguments in `rest` have no gradient.
        return grad_x, grad_weight, grad_bias, *[None] * 12


def _dense_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: list[bool]
) -> Sequence[Tensor | None]:
    """Return the gradients of `x` and of `weight`, as far as `wanted` asks for them."""
    if geometry.is_linear:
        return grad @ weight if wanted[0] else None, grad.T @ x if wanted[1] else None
    # No bias sizes; stride, padding, dilation; not transposed; no output padding; one group.
    return torch.ops.aten.convolution_backward(
        grad, x, weight, None, *geometry[:3], False, [0, 0], 1, wanted
    )


# A linear or a convolution with a backward pass. `dense` is the weight, and `packed` holds its
# tensors in the format named `format`. `transposed` holds those of the weight's transpose. If
# `transposed` is empty, a dense matmul computes the input gradient. If the mask `kept` is None, the
# weight gradient includes the pruned entries.
differentiable_matmul = define_composite(
    "differentiable_matmul(Tensor x, Tensor dense, Tensor? bias, "
    "Tensor[] packed, str format, bool[] is_sparse, "
    "Tensor[] transposed, str transposed_format, bool[] is_input_gradient_sparse, "
    f"Tensor? kept, bool[] is_weight_gradient_sparse, {GEOMETRY}) -> Tensor",
    _Differentiable.apply,
)


def refuse_training(*arguments: object) -> NoReturn:
    raise RuntimeError("a packed model cannot be trained. Call asp.unpack(model) first.")


# The compiler traces the backward pass even if it never runs. The error is therefore raised inside
# an op, whose real kernel tracing does not call.
_refused_gradient = define_kernel(
    "refused_gradient(Tensor grad, SymInt[] shape) -> Tensor",
    refuse_training,
    lambda grad, shape: grad.new_empty(shape),
)


class _Untrainable(torch.autograd.Function):
    """Returns a copy of `y` that depends on the `sources`, and whose backward pass raises."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, *sources: Tensor) -> Tensor:
        ctx.shapes = [source.shape for source in sources]
        return y.clone()  # The copy lets the caller modify the result in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(_refused_gradient(grad, shape) for shape in ctx.shapes)


_untrainable = define_composite(
    "untrainable(Tensor y, Tensor[] sources) -> Tensor",
    lambda y, sources: _Untrainable.apply(y, *sources),
)


def untrainable(y: Tensor, *inputs: Tensor | None) -> Tensor:
    """Return `y` such that a backward pass to any of the `inputs` raises a clear error."""
    sources = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    return _untrainable(y, sources) if sources and torch.is_grad_enabled() else y
