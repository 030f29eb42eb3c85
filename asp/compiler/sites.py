"""The places in a graph where a weight is multiplied, and how each becomes an asp op."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from asp.compiler.dynamo import example_value
from asp.compiler.fusion import has_epilogue
from asp.graph.products import Product
from asp.kernels.choice import Operation
from asp.kernels.convolution import Convolution, convolution, split_padding
from asp.kernels.linear import LINEAR, linear

aten = torch.ops.aten


class NoKernel(Exception):
    """Its message is the reason."""


@dataclass
class Site:
    product: Product
    operation: Operation
    weight: Tensor  # real, in the layout that the op takes
    tokens: int | torch.SymInt

    def emit(self, how: str, owner: fx.Node | None) -> fx.Node:
        """Insert the nodes that replace the product, and return the last."""
        raise NotImplementedError

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self.product.node.graph.call_function(target, args, kwargs)

    def _input(self) -> fx.Node:
        x, dtype = self.product.input, example_value(self.product.node).dtype
        return x if example_value(x).dtype == dtype else self._call(aten.to.dtype, x, dtype)


class LinearSite(Site):
    def emit(self, how: str, owner: fx.Node | None) -> fx.Node:
        product, call = self.product, self._call
        x, weight, bias = self._input(), product.weight, product.bias
        alpha, beta = product.options.get("alpha", 1), product.options.get("beta", 1)
        is_flipped = product.input_dim == -1 and example_value(product.input).dim() > 1  # W @ x
        if product.input_dim == -2:
            weight, owner = call(aten.t.default, weight), owner or weight
        if is_flipped:
            x = call(aten.transpose.int, x, -1, -2)
        takes_bias = (
            bias is not None
            and (alpha, beta, is_flipped) == (1, 1, False)
            and example_value(bias).shape == self.weight.shape[:1]
        )
        # Asked for here, the copy fuses into whatever computes x.
        y = call(
            linear,
            call(aten.contiguous.default, x),
            weight,
            bias if takes_bias else None,
            how,
            owner,
        )
        if is_flipped:
            y = call(aten.contiguous.default, call(aten.transpose.int, y, -1, -2))
        if alpha != 1:
            y = call(aten.mul.Tensor, y, alpha)
        if bias is not None and not takes_bias and beta != 0:
            bias = call(aten.to.dtype, bias, example_value(product.node).dtype)
            y = call(aten.add.Tensor, y, bias, alpha=beta)
        return y


@dataclass
class ConvolutionSite(Site):
    geometry: Convolution
    extra_padding: list[int]

    def emit(self, how: str, owner: fx.Node | None) -> fx.Node:
        product, call = self.product, self._call
        x, weight = self._input(), product.weight
        added_dims = [-2] if product.operation == "conv1d" else []
        if added_dims:
            weight, owner = call(aten.unsqueeze.default, weight, -2), owner or weight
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
        y = call(convolution, x, weight, product.bias, *map(list, steps), channels_last, how, owner)
        for dim in added_dims:
            y = call(aten.squeeze.dim, y, dim)
        return y


def site_of(product: Product, weight: Tensor) -> Site:
    """Raises NoKernel for a product that the kernels do not cover."""
    output = example_value(product.node)
    if product.operation.startswith("conv"):
        return _convolution_site(product, weight, output)
    if weight.dim() != 2:
        raise NoKernel("no sparse kernel for a batch of matrices")
    if not set(product.options) <= {"alpha", "beta"} or not all(
        isinstance(option, (int, float)) for option in product.options.values()
    ):
        raise NoKernel(
            f"no sparse kernel for {product.operation} with {', '.join(product.options)}"
        )
    matrix = weight.t() if product.input_dim == -2 else weight
    return LinearSite(product, LINEAR, matrix, output.numel() // len(matrix))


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
    return ConvolutionSite(product, geometry.operation(is_fused), weight, tokens, geometry, extra)
