"""Ops on weights that exist only in packed form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from asp.kernels.image import Convolution, convolve
from asp.kernels.library import define_composite, define_kernel
from asp.kernels.linear import multiply
from asp.kernels.packing import checked

_WEIGHT = "Tensor[] packed, int[] shape"


def _linear(
    x: Tensor, packed: Sequence[Tensor], shape: Sequence[int], bias: Tensor | None
) -> Tensor:
    return multiply(x, checked(shape, packed), bias)


packed_linear = define_kernel(
    f"packed_linear(Tensor x, {_WEIGHT}, Tensor? bias) -> Tensor",
    _linear,
    lambda x, packed, shape, bias: x.new_empty((*x.shape[:-1], shape[0])),
)


def _convolution(
    x: Tensor, packed: Sequence[Tensor], shape: Sequence[int], bias: Tensor | None, *geometry: Any
) -> Tensor:
    return convolve(x, checked(shape, packed), Convolution.of(*geometry), bias=bias)


packed_convolution = define_kernel(
    f"packed_convolution(Tensor x, {_WEIGHT}, Tensor? bias, "
    "int[] stride, int[] padding, int[] dilation, bool channels_last) -> Tensor",
    _convolution,
    lambda x, packed, shape, bias, *geometry: Convolution.of(*geometry).empty_output(x, shape),
)

unpacked = define_kernel(
    f"unpacked({_WEIGHT}) -> Tensor",
    lambda packed, shape: checked(shape, packed).unpack(),
    lambda packed, shape: packed[0].new_empty(shape),
)


def _refuse(grad: Tensor, shape: Sequence[int]) -> NoReturn:
    raise RuntimeError("a packed model cannot be trained. Call asp.unpack(model) first.")


# An op, because a compiler traces the backward pass even if it never runs.
_refused_gradient = define_kernel(
    "refused_gradient(Tensor grad, SymInt[] shape) -> Tensor",
    _refuse,
    lambda grad, shape: grad.new_empty(shape),
)


class _Untrainable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, *sources: Tensor) -> Tensor:
        ctx.shapes = [source.shape for source in sources]
        return y.clone()  # so that the caller may write to it

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(_refused_gradient(grad, shape) for shape in ctx.shapes)


# `y`, tied to the sources that it came from so that a backward pass through it raises.
untrainable = define_composite(
    "untrainable(Tensor y, Tensor[] sources) -> Tensor",
    lambda y, sources: _Untrainable.apply(y, *sources),
)
