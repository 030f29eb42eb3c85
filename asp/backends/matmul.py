"""The parameters of a linear or a convolution: its geometry, and the fused epilogue after it.

The *geometry* is a convolution's stride, padding and dilation. The *epilogue* is the elementwise
work that a kernel applies to the result before storing it. A weight's shape is [outputs, inputs],
followed by [height, width] for a convolution, and `axis` is 0 for the height and 1 for the width.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class Epilogue(NamedTuple):
    """`activation(scale * matmul + bias + residual)`. Linears use only bias and activation."""

    scale: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    activation: str = "none"


class Geometry(NamedTuple):
    """A 2D convolution's parameters as (height, width) pairs. For a linear, they are empty."""

    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    channels_last: bool = True  # The memory format of the output.

    @classmethod
    def of(cls, *arguments: Any) -> Geometry:
        """Build a geometry from the arguments of asp's custom ops, in which the pairs are lists."""
        stride, padding, dilation, channels_last = arguments
        return cls(tuple(stride), tuple(padding), tuple(dilation), channels_last)

    @property
    def is_linear(self) -> bool:
        return not self.stride

    @property
    def memory_format(self) -> torch.memory_format:
        is_last = self.channels_last and not self.is_linear
        return torch.channels_last if is_last else torch.contiguous_format

    @property
    def backwards(self) -> Geometry:
        """The geometry that computes the input gradient of a convolution with stride 1.

        It negates the dilation and the padding, which tells asp's kernels to apply the filter in
        reverse, as a transposed convolution does. The caller must pass a weight whose first two
        dimensions are swapped.
        """
        padding, dilation = (tuple(-size for size in pair) for pair in self[1:3])
        return self._replace(padding=padding, dilation=dilation)

    def reach(self, weight_shape: Sequence[int], axis: int) -> int:
        """The smallest input size along `axis` that gives one output pixel."""
        return self.dilation[axis] * (weight_shape[2 + axis] - 1) + 1 - 2 * self.padding[axis]

    def output_shape(self, x: Tensor, weight_shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of the result, or raise a ValueError if `x` does not fit the weight."""
        outputs, inputs = weight_shape[:2]
        if self.is_linear and x.dim() and x.shape[-1] == inputs:
            return *x.shape[:-1], outputs
        if not self.is_linear and x.dim() == 4 and x.shape[1] == inputs:
            height, width = (
                (x.shape[2 + axis] - self.reach(weight_shape, axis)) // self.stride[axis] + 1
                for axis in (0, 1)
            )
            if height > 0 and width > 0:
                return x.shape[0], outputs, height, width
        raise ValueError(
            f"an input of shape {list(x.shape)} does not fit the weight {list(weight_shape)}."
        )

    def count_tokens(self, x: Tensor, weight_shape: Sequence[int]) -> int:
        """Count the rows of the matmul. For a convolution, these are its output pixels."""
        return math.prod(self.output_shape(x, weight_shape)) // weight_shape[0]

    def empty_output(self, x: Tensor, weight_shape: Sequence[int]) -> Tensor:
        shape = self.output_shape(x, weight_shape)
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=self.memory_format)

    def dense(self, x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        """Compute the result with torch's dense ops. The weight is cast to the dtype of `x`."""
        scale, bias, residual, activation = epilogue
        weight = weight.to(x.dtype)
        if self.is_linear:
            y = F.linear(x, weight, None if bias is None else bias.to(x.dtype))
            return ACTIVATIONS[activation](y)
        if self.dilation[0] > 0:
            y = F.conv2d(x, weight, None, *self[:3])
        else:
            # This geometry came from `backwards`. Applying that again restores the signs.
            _, padding, dilation, _ = self.backwards
            y = F.conv_transpose2d(x, weight.transpose(0, 1), padding=padding, dilation=dilation)
        if scale is not None:
            y *= scale[:, None, None]
        if bias is not None:
            y += bias[:, None, None]
        if residual is not None:
            y += residual
        return ACTIVATIONS[activation](y)


LINEAR, NO_EPILOGUE = Geometry(), Epilogue()


def convolution_geometry(
    weight_shape: Sequence[int], stride: Any, padding: Any, dilation: Any, channels_last: bool
) -> tuple[Geometry, tuple[int, ...]]:
    """Return the geometry of a 1D or 2D convolution, and any padding to apply with `F.pad` first.

    `stride`, `padding` and `dilation` have one item per axis, and `padding` may also be "same" or
    "valid". A 1D convolution is treated as a 2D one whose images are one pixel high, and
    `weight_shape` must already be 4D.

    asp's kernels pad opposite sides equally. "same" may need one more pixel at the right or the
    bottom, and that is the second result.
    """
    stride, dilation = (1, *stride)[-2:], (1, *dilation)[-2:]
    if not isinstance(padding, str):
        return Geometry(stride, (0, *padding)[-2:], dilation, channels_last), ()
    spans = (dilation[axis] * (weight_shape[2 + axis] - 1) for axis in (0, 1))
    down, across = spans if padding == "same" else (0, 0)
    geometry = Geometry(stride, (down // 2, across // 2), dilation, channels_last)
    return geometry, (0, across % 2, 0, down % 2)


def as_rows(x: Tensor) -> Tensor:
    """Flatten the leading dimensions. Unlike `reshape(-1, ...)`, this accepts empty tensors."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def as_images(x: Any, is_1d: bool, is_batched: bool, padding: Sequence[int], convolve: Any) -> Any:
    """Call `convolve`, which takes a batch of 2D images, on a 1D or unbatched input too.

    `x` is first padded with zeros by `padding`, in the order of `F.pad`. It may be an `fx.Proxy`.
    """
    aten = torch.ops.aten
    added_dims = [dim for dim, is_missing in ((-2, is_1d), (0, not is_batched)) if is_missing]
    for dim in added_dims:
        x = aten.unsqueeze.default(x, dim)
    y = convolve(aten.constant_pad_nd.default(x, padding) if any(padding) else x)
    for dim in added_dims:
        y = aten.squeeze.dim(y, dim)
    return y
