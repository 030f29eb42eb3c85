"""The tiled kernel, which reads its input as an image with any strides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asp import _native
from asp.kernels.epilogue import activation_code, address, per_output
from asp.kernels.packing import Packed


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

    @property
    def backwards(self) -> Convolution:
        """At stride 1, the input's gradient walks the taps the other way, from the other side."""
        padding, dilation = (tuple(-each for each in pair) for pair in self[1:3])
        return self._replace(padding=padding, dilation=dilation)

    def words(self, x: Tensor, weight_shape: Sequence[int]) -> tuple[int, ...]:
        """The fields of `Image` in cpu/problem.h."""
        steps = zip(x.shape, x.stride(), strict=True)
        return (
            *x.shape[1:],
            *x.stride(),
            1 + sum((size - 1) * stride for size, stride in steps),
            *self.output_shape(x, weight_shape)[2:],
            *weight_shape[2:],
            *self.stride,
            *self.padding,
            *self.dilation,
            not self.channels_last,
        )

    def reach(self, weight_shape: Sequence[int], axis: int) -> int:
        return self.dilation[axis] * (weight_shape[2 + axis] - 1) + 1


POINTWISE = Convolution((1, 1), (0, 0), (1, 1), channels_last=True)


def as_image(matrix: Tensor) -> Tensor:
    """[tokens, features] as one row of pixels."""
    return matrix.T[None, :, None, :]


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
        _native.extension.convolve(
            *packed.words,
            *map(address, (x, y, scale, bias, residual)),
            activation_code(activation),
            batch * height * width,
            torch.get_num_threads(),
            *geometry.words(x, packed.shape),
        )
    return y


def multiply_strided(
    x: Tensor, packed: Packed, bias: Tensor | None = None, is_flipped: bool = False
) -> Tensor:
    """`x @ weight.T + bias`, or its transpose, for a matrix `x` that is read where it lies."""
    geometry = POINTWISE._replace(channels_last=not is_flipped)
    y = convolve(as_image(x), Packed((*packed.shape, 1, 1), packed.tensors), geometry, bias=bias)
    return y[0, :, 0] if is_flipped else y[0, :, 0].T
