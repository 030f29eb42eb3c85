"""2D convolution on the sparse kernels."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asp import _native
from asp.kernels.choice import TRIAL, Contender, packed_if_chosen
from asp.kernels.epilogue import ACTIVATIONS
from asp.kernels.gradients import input_gradient, kept_gradient
from asp.kernels.image import Convolution, convolve
from asp.kernels.library import define_composite, define_kernel
from asp.kernels.packing import DTYPES

_TRIAL_WIDTH = 32


def operation_of(geometry: Convolution, is_fused: bool) -> _Operation:
    # Fused convolutions hand their results to each other in channels_last.
    return _Operation(geometry._replace(channels_last=True) if is_fused else geometry, is_fused)


class _Operation(NamedTuple):
    geometry: Convolution
    is_fused: bool

    def contenders(self, weight: Tensor, dtype: torch.dtype, tokens: int) -> Sequence[Contender]:
        geometry = self.geometry
        is_1d = weight.shape[2] == 1 and weight.shape[3] > 1
        width = tokens if is_1d else min(_TRIAL_WIDTH, round(tokens**0.5))
        height = min(width, -(-tokens // width))
        sizes = [
            max(
                1,
                (out - 1) * geometry.stride[axis]
                + geometry.reach(weight.shape, axis)
                - 2 * geometry.padding[axis],
            )
            for axis, out in enumerate((height, width))
        ]
        batch = max(1, tokens // (height * width))
        x = torch.ones(batch, weight.shape[1], *sizes, dtype=dtype, device="cpu")
        own = x.contiguous(memory_format=geometry.memory_format)
        # Inductor moves dense convolutions to channels_last, so that format races too.
        inputs = (
            [own]
            if geometry.channels_last
            else [own, x.contiguous(memory_format=torch.channels_last)]
        )

        def dense(x: Tensor, weight: Tensor) -> Tensor:
            y = geometry.dense(x, weight)
            return y.relu_() if self.is_fused else y  # the pass that fusing saves

        return [
            lambda each: fused_convolution(own, each, None, None, None, *geometry, "none", TRIAL),
            *(functools.partial(dense, each) for each in inputs),
        ]


def _kernel(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    channels_last: bool,
    activation: str,
    how: str,
    owner: Tensor | None = None,
) -> Tensor:
    geometry = Convolution.of(stride, padding, dilation, channels_last)
    batch, _, height, width = geometry.output_shape(x, weight.shape)
    if x.dtype in DTYPES and x.numel() and weight.numel() and _native.extension is not None:
        is_fused = scale is not None or residual is not None or activation != "none"
        packed = packed_if_chosen(
            operation_of(geometry, is_fused), weight, owner, x.dtype, batch * height * width, how
        )
        if packed is not None:
            return convolve(x, packed, geometry, scale, bias, residual, activation)
    y = geometry.dense(x, weight)
    if scale is not None:
        y *= scale[:, None, None]
    if bias is not None:
        y += bias[:, None, None]
    if residual is not None:
        y += residual
    y = ACTIVATIONS[activation](y)
    expected = geometry.empty_output(x, weight.shape)
    return y if y.stride() == expected.stride() else expected.copy_(y)


def _fake(x: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    return Convolution.of(*arguments[3:7]).empty_output(x, weight.shape)


_GEOMETRY = "int[] stride, int[] padding, int[] dilation, bool channels_last"
fused_convolution = define_kernel(
    "fused_convolution(Tensor x, Tensor weight, Tensor? scale, Tensor? bias, Tensor? residual, "
    f"{_GEOMETRY}, str activation, str how, Tensor? owner=None) -> Tensor",
    _kernel,
    _fake,
)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
        *ctx.steps, channels_last, ctx.how, owner, ctx.is_weight_grad_sparse = options
        ctx.save_for_backward(x, weight, owner)
        geometry = (*ctx.steps, channels_last)
        return fused_convolution(x, weight, None, bias, None, *geometry, "none", ctx.how, owner)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, owner = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        of_x = of_weight = None
        steps = [each for pair in ctx.steps for each in pair]
        if needs_x and steps[:2] == [1, 1]:
            of_x = input_gradient(grad, weight, steps, ctx.how, owner)
        if needs_weight and ctx.is_weight_grad_sparse:
            of_weight = kept_gradient(grad, x, weight, steps, ctx.how)
        dense = [needs_x and of_x is None, needs_weight and of_weight is None, False]
        if any(dense):
            gradients = torch.ops.aten.convolution_backward(
                grad, x, weight.to(x.dtype), None, *ctx.steps, False, [0, 0], 1, dense
            )
            of_x = gradients[0] if dense[0] else of_x
            of_weight = gradients[1] if dense[1] else of_weight
        return of_x, of_weight, grad.sum(dim=(0, 2, 3)) if needs_bias else None, *[None] * 7


convolution = define_composite(
    f"convolution(Tensor x, Tensor weight, Tensor? bias, {_GEOMETRY}, "
    "str how, Tensor? owner, bool sparse_weight_grad) -> Tensor",
    _Differentiable.apply,
)
