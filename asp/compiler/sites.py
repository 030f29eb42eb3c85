"""The places in a graph where a weight is multiplied, and how each becomes an asp op."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from asp.compiler.dynamo import example_value
from asp.compiler.fusion import has_epilogue
from asp.graph.products import Product
from asp.kernels.choice import Operation
from asp.kernels.convolution import convolution, operation_of
from asp.kernels.cuda import cusparselt
from asp.kernels.image import Convolution, split_padding
from asp.kernels.linear import LINEAR, linear

aten = torch.ops.aten


class NoKernel(Exception):
    """Its message is the reason."""


class Options(NamedTuple):
    """The last arguments of the ops."""

    how: str
    owner: fx.Node | None
    sparse_weight_grad: bool

    def viewing(self, weight: fx.Node) -> Options:
        return self._replace(owner=self.owner or weight)


@dataclass
class Site:
    product: Product
    operation: Operation
    weight: Tensor  # real, in the layout that the op takes
    tokens: int | torch.SymInt

    def emit(self, options: Options) -> fx.Node:
        """Insert the nodes that replace the product, and return the last."""
        raise NotImplementedError

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self.product.node.graph.call_function(target, args, kwargs)

    def _input(self) -> fx.Node:
        x, dtype = self.product.input, example_value(self.product.node).dtype
        return x if example_value(x).dtype == dtype else self._call(aten.to.dtype, x, dtype)


class LinearSite(Site):
    def emit(self, options: Options) -> fx.Node:
        product, call = self.product, self._call
        x, weight, bias = self._input(), product.weight, product.bias
        alpha, beta = product.options.get("alpha", 1), product.options.get("beta", 1)
        is_flipped = product.input_dim == -1 and example_value(product.input).dim() > 1  # W @ x
        if product.input_dim == -2:
            weight, options = call(aten.t.default, weight), options.viewing(weight)
        if is_flipped:
            x = call(aten.transpose.int, x, -1, -2)
        takes_bias = (
            bias is not None
            and (alpha, beta, is_flipped) == (1, 1, False)
            and example_value(bias).shape == self.weight.shape[:1]
        )
        # Asked for here, the copy fuses into whatever computes x.
        x = call(aten.contiguous.default, x)
        y = self._linear(x, weight, bias if takes_bias else None, options)
        if is_flipped:
            y = call(aten.contiguous.default, call(aten.transpose.int, y, -1, -2))
        if alpha != 1:
            y = call(aten.mul.Tensor, y, alpha)
        if bias is not None and not takes_bias and beta != 0:
            bias = call(aten.to.dtype, bias, example_value(product.node).dtype)
            y = call(aten.add.Tensor, y, bias, alpha=beta)
        return y

    def _linear(self, x: fx.Node, weight: fx.Node, bias: Any, options: Options) -> fx.Node:
        return self._call(linear, x, weight, bias, *options)


@dataclass
class PointwiseSite(Site):
    """A 1x1 convolution as a linear, for cuSPARSELt."""

    stride: tuple[int, ...]

    def emit(self, options: Options) -> fx.Node:
        product, call, rank = self.product, self._call, len(self.stride)
        x, output = self._input(), example_value(product.node)
        for dim, step in enumerate(self.stride, start=-rank):
            x = call(aten.slice.Tensor, x, dim, None, None, step)
        x = call(aten.contiguous.default, call(aten.movedim.int, x, -rank - 1, -1))
        weight = call(aten.squeeze.dims, product.weight, list(range(2, 2 + rank)))
        y = call(linear, x, weight, product.bias, *options.viewing(product.weight))
        y = call(aten.movedim.int, y, -1, -rank - 1)
        return call(aten.contiguous.default, y) if output.is_contiguous() else y


@dataclass
class ConvolutionSite(Site):
    geometry: Convolution
    extra_padding: list[int]

    def emit(self, options: Options) -> fx.Node:
        product, call = self.product, self._call
        x, weight = self._input(), product.weight
        added_dims = [-2] if product.operation == "conv1d" else []
        if added_dims:
            weight, options = call(aten.unsqueeze.default, weight, -2), options.viewing(weight)
        if example_value(product.input).dim() < example_value(product.weight).dim():
            added_dims.append(0)
        for dim in added_dims:
            x = call(aten.unsqueeze.default, x, dim)
        if any(self.extra_padding):
            x = call(
                aten.constant_pad_nd.default,
                x,
                self.extra_padding,
            )
        *steps, channels_last = self.geometry
        y = call(convolution, x, weight, product.bias, *map(list, steps), channels_last, *options)
        for dim in added_dims:
            y = call(aten.squeeze.dim, y, dim)
        return y


def site_of(product: Product, weight: Tensor) -> Site:
    """Raises NoKernel for a product that the kernels do not cover."""
    output = example_value(product.node)
    if product.operation.startswith("conv"):
        make = _pointwise_site if cusparselt.serves(weight) else _convolution_site
        return make(product, weight, output)
    check_linear(product, weight)
    matrix = weight.t() if product.input_dim == -2 else weight
    return LinearSite(product, LINEAR, matrix, output.numel() // len(matrix))


def check_linear(product: Product, weight: Tensor) -> None:
    if weight.dim() != 2:
        raise NoKernel("no sparse kernel for a batch of matrices")
    if not set(product.options) <= {"alpha", "beta"} or not all(
        isinstance(option, (int, float)) for option in product.options.values()
    ):
        raise NoKernel(
            f"no sparse kernel for {product.operation} with {', '.join(product.options)}"
        )


def _pointwise_site(product: Product, weight: Tensor, output: Tensor) -> Site:
    options, rank = product.options, weight.dim() - 2
    padding, stride = (
        tuple(value) if isinstance(value, (tuple, list)) else (value,)
        for value in (options.get("padding", 0), options.get("stride", 1))
    )
    if (
        "transpose" in product.operation
        or math.prod(weight.shape[2:]) != 1
        or options.get("groups", 1) != 1
        or not all(each in (0, "same", "valid") for each in padding)
    ):
        raise NoKernel("on a GPU, only 1x1 convolutions without groups or padding have a kernel")
    matrix = weight.squeeze(tuple(range(2, 2 + rank)))
    return PointwiseSite(
        product, LINEAR, matrix, output.numel() // len(matrix), (stride * rank)[:rank]
    )


def _convolution_site(product: Product, weight: Tensor, output: Tensor) -> Site:
    if product.operation not in ("conv1d", "conv2d"):
        kind = "transposed" if "transpose" in product.operation else "3D"
        raise NoKernel(f"no sparse kernel for {kind} convolutions")
    options, rank = product.options, weight.dim() - 2
    if options.get("groups", 1) != 1:
        raise NoKernel("no sparse kernel for grouped convolutions")
    if rank == 1:
        weight = weight.unsqueeze(-2)

    def pair(value: Any, neutral: int) -> tuple[int, ...]:
        values = list(value) if isinstance(value, (tuple, list)) else [value]
        if not all(isinstance(each, int) for each in values):
            raise NoKernel("no sparse kernel for a stride or padding that changes between calls")
        return (neutral, values[0]) if rank == 1 else (values[0], values[-1])

    stride, dilation = pair(options.get("stride", 1), 1), pair(options.get("dilation", 1), 1)
    asked = options.get("padding", 0)
    padding, extra = split_padding(
        asked if isinstance(asked, str) else pair(asked, 0), dilation, weight.shape
    )
    channels_last = output.dim() == 4 and not output.is_contiguous()
    tokens = math.prod(output.shape) // len(weight)
    geometry = Convolution(stride, padding, dilation, channels_last)
    is_fused = rank == 2 and output.dim() == 4 and has_epilogue(product.node)
    return ConvolutionSite(
        product, operation_of(geometry, is_fused), weight, tokens, geometry, extra
    )
