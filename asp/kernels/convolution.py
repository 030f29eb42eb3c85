"""2D convolution on the sparse kernels."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asp import _native
from asp.kernels.choice import TRIAL, Contender, packed_if_chosen
from asp.kernels.epilogue import ACTIVATIONS, activation_code, address, per_output
from asp.kernels.library import define_composite, define_kernel
from asp.kernels.packing import DTYPES, Packed

_TRIAL_WIDTH = 32


class Convolution(NamedTuple):
    """Each pair is (down, across). `channels_last` is the output's memory format."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    channels_last: bool

    @classmethod
    def of(
        cls,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        channels_last: bool,
    ) -> Convolution:
        if (
            not len(stride) == len(padding) == len(dilation) == 2
            or min(*stride, *dilation) < 1
            or min(padding) < 0
        ):
            raise ValueError(
                "expected pairs, with stride and dilation positive and padding not negative, "
                f"got stride={stride}, padding={padding}, dilation={dilation}."
            )
        return cls(tuple(stride), tuple(padding), tuple(dilation), channels_last)

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def output_shape(self, x: Tensor, weight_shape: Sequence[int]) -> tuple[int, ...]:
        if x.dim() == len(weight_shape) == 4 and x.shape[1] == weight_shape[1]:
            height, width = (
                (x.shape[2 + axis] + 2 * self.padding[axis] - self.reach(weight_shape, axis))
                // self.stride[axis]
                + 1
                for axis in (0, 1)
            )
            if height > 0 and width > 0:
                return x.shape[0], weight_shape[0], height, width
        raise ValueError(
            f"an input of shape {list(x.shape)} does not fit the weight {list(weight_shape)} "
            f"with padding {self.padding} and dilation {self.dilation}."
        )

    def empty_output(self, x: Tensor, weight_shape: Sequence[int]) -> Tensor:
        shape = self.output_shape(x, weight_shape)
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=self.memory_format)

    def dense(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.conv2d(x, weight.to(x.dtype), None, self.stride, self.padding, self.dilation)

    def operation(self, is_fused: bool) -> _Operation:
        # Fused convolutions hand their results to each other in channels_last.
        return _Operation(self._replace(channels_last=True) if is_fused else self, is_fused)

    def reach(self, weight_shape: Sequence[int], axis: int) -> int:
        return self.dilation[axis] * (weight_shape[2 + axis] - 1) + 1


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


def split_padding(
    padding: str | tuple[int, ...], dilation: Sequence[int], weight_shape: Sequence[int]
) -> tuple[tuple[int, ...], list[int]]:
    """The kernels' even padding, and what "same" needs beyond it, as `F.pad` takes it."""
    if not isinstance(padding, str):
        return padding, [0, 0, 0, 0]
    down, across = (
        dilation[axis] * (weight_shape[2 + axis] - 1) if padding == "same" else 0 for axis in (0, 1)
    )
    return (down // 2, across // 2), [0, across % 2, 0, down % 2]


def convolve(
    x: Tensor,
    packed: Packed,
    geometry: Convolution,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    """The kernel itself: `activation(scale * conv(x) + bias + residual)`."""
    if x.dtype is not packed.dtype or not x.is_cpu:
        raise ValueError(
            f"expected a {packed.dtype} input on the CPU, got {x.dtype} on {x.device}."
        )
    y = geometry.empty_output(x, packed.shape)
    batch, outputs, height, width = y.shape
    scale, bias = per_output(scale, outputs, "scale"), per_output(bias, outputs, "bias")
    if residual is not None:
        if (residual.shape, residual.dtype, residual.device) != (y.shape, y.dtype, y.device):
            raise ValueError(
                f"expected a residual like the output, {y.dtype} {list(y.shape)}, "
                f"got {residual.dtype} {list(residual.shape)}."
            )
        residual = residual.contiguous(memory_format=geometry.memory_format)
    if batch and not x.numel():
        raise ValueError(f"the input of shape {list(x.shape)} has no pixels.")
    if batch:
        span = 1 + sum(
            (size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)
        )
        _native.extension.convolve(
            *packed.words,
            *map(address, (x, y, scale, bias, residual)),
            activation_code(activation),
            batch * height * width,
            torch.get_num_threads(),
            # The fields of `Image` in cpu/problem.h.
            *x.shape[1:],
            *x.stride(),
            span,
            height,
            width,
            *packed.shape[2:],
            *geometry.stride,
            *geometry.padding,
            *geometry.dilation,
            not geometry.channels_last,
        )
    return y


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
            geometry.operation(is_fused), weight, owner, x.dtype, batch * height * width, how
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


class _WithDenseGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
        *geometry, how, owner = options
        ctx.save_for_backward(x, weight)
        ctx.steps = geometry[:3]
        return fused_convolution(x, weight, None, bias, None, *geometry, "none", how, owner)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[:3])
        gradients = torch.ops.aten.convolution_backward(
            grad, x, weight.to(x.dtype), [len(weight)], *ctx.steps, False, [0, 0], 1, wanted
        )
        return (
            *(each if want else None for each, want in zip(gradients, wanted, strict=True)),
            *[None] * 6,
        )


convolution = define_composite(
    "convolution(Tensor x, Tensor weight, Tensor? bias, "
    f"{_GEOMETRY}, str how, Tensor? owner) -> Tensor",
    _WithDenseGradients.apply,
)
