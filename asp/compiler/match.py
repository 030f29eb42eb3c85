"""The first pass: find every product with a weight, and see whether a kernel has its shape."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from asp._compat.dynamo import example_value, is_transformed
from asp._compat.library import is_higher_order
from asp.backends import devices
from asp.backends.matmul import LINEAR, Geometry, split_padding
from asp.compiler.decompose_attention import first_output, is_attention
from asp.compiler.weights import GraphWeight, Scope, View, is_checkpoint, origin_of
from asp.graph.matmuls import Matmul, matmuls_of, operation_name
from asp.state.runs import STACKED_EXPERTS

_CHANGED_IN_GRAPH = "the graph converts or changes the weight before it multiplies"
# They multiply by a weight, in ways that no kernel covers.
_OTHER_PRODUCTS = (
    *("einsum", "tensordot", "bmm", "baddbmm", "addbmm", "bilinear", "mv", "addmv", "inner"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "convolution", "conv_tbc"),
)


class Unsupported(Exception):
    """Its message is the reason."""


@dataclass(frozen=True, eq=False)
class Match:
    scope: Scope
    node: fx.Node
    weight: GraphWeight
    unsupported_reason: str | None = None
    view: View | None = None  # the weight as the kernels take it, unless that is unsupported
    product: Matmul | None = None  # None too inside an attention op that is still closed
    geometry: Geometry = LINEAR
    extra_padding: tuple[int, ...] = ()

    @property
    def output(self) -> Tensor:
        return first_output(self.node)

    @property
    def tokens(self) -> int | torch.SymInt:
        return 0 if self.view is None else self.output.numel() // self.view.shape[0]

    @property
    def is_trained(self) -> bool:
        return self.weight.parameter.requires_grad and getattr(self.output, "requires_grad", False)


def match(scope: Scope) -> list[Match]:
    return [each for node in scope.module.graph.nodes for each in match_node(scope, node)]


def match_node(scope: Scope, node: fx.Node) -> Iterator[Match]:
    for product in matmuls_of(node):
        if (origin := origin_of(product.weight, scope)) is not None:
            yield _checked(Match(scope, node, origin[0], view=origin[1], product=product))
        elif product.input_dim >= 0:  # a matmul does not say which side is the weight
            for weight in _computed_from(product.weight, scope):
                is_expert = weight.parameter.dim() == 3 and product.operation == "linear"
                yield Match(
                    scope, node, weight, STACKED_EXPERTS if is_expert else _CHANGED_IN_GRAPH
                )
    is_other = operation_name(node) in _OTHER_PRODUCTS
    if is_attention(node) or is_other or (is_higher_order(node.target) and not is_checkpoint(node)):
        for weight, view in filter(None, (origin_of(each, scope) for each in node.all_input_nodes)):
            if not is_attention(node):
                name = getattr(node.target, "__name__", node.target)
                yield Match(scope, node, weight, f"no sparse kernel for {name}")
            elif weight.parameter.dim() == 2:
                yield _checked(Match(scope, node, weight, view=view))


def _computed_from(node: fx.Node, scope: Scope, depth: int = 3) -> Iterator[GraphWeight]:
    if node in scope.weights:
        yield scope.weights[node]
    elif getattr(example_value(node), "dtype", None) is torch.bool:
        return  # a weight that only lends its pattern, as to a masked adapter
    elif depth and not any(matmuls_of(node)):
        for argument in node.all_input_nodes:
            yield from _computed_from(argument, scope, depth - 1)


def _checked(match: Match) -> Match:
    product, view = match.product, match.view
    try:
        _require_plain_operands(match)
        if view is None:
            raise Unsupported(_CHANGED_IN_GRAPH)
        if product is None:
            return match
        if not product.operation.startswith("conv"):
            require_linear(product)
            return replace(match, view=view.transposed if product.input_dim == -2 else view)
        if devices.backend_for(match.weight.parameter).has_convolutions:
            return _as_convolution(match, product, view)
        return _as_pointwise(match, product, view)
    except Unsupported as reason:
        return Match(match.scope, match.node, match.weight, str(reason))


def _require_plain_operands(match: Match) -> None:
    output, parameter = match.output, match.weight.parameter
    if output.is_nested or is_transformed(output):
        raise Unsupported("no sparse kernel for nested tensors, or under torch.func")
    if any(getattr(example_value(each), "is_sparse", False) for each in match.node.all_input_nodes):
        raise Unsupported("no sparse kernel for an input in a sparse layout")
    if parameter.dtype not in (output.dtype, torch.float32):
        raise Unsupported(f"no sparse kernel for {parameter.dtype}")
    if match.view is not None and 0 in match.view.shape:
        raise Unsupported("the weight is empty")
    if (reason := devices.unsupported_reason(parameter, output.dtype)) is not None:
        raise Unsupported(reason)


def require_linear(product: Matmul) -> None:
    if example_value(product.weight).dim() != 2:
        raise Unsupported("no sparse kernel for a batch of matrices")
    options = product.options
    is_plain = all(isinstance(option, (int, float)) for option in options.values())
    if not is_plain or not set(options) <= {"alpha", "beta"}:
        raise Unsupported(f"no sparse kernel for {product.operation} with {', '.join(options)}")


def steps_of(product: Matmul, name: str, default: int) -> tuple[Any, ...]:
    """A convolution's option, once for each of its dimensions."""
    value, rank = product.options.get(name, default), example_value(product.weight).dim() - 2
    steps = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if not all(isinstance(each, (int, str)) for each in steps):
        raise Unsupported("no sparse kernel for a stride or padding that changes between calls")
    return (steps * rank)[:rank]


def _as_pointwise(match: Match, product: Matmul, view: View) -> Match:
    """A 1x1 convolution is a linear."""
    steps_of(product, "stride", 1)
    if (
        "transpose" in product.operation
        or math.prod(view.shape[2:]) != 1
        or product.options.get("groups", 1) != 1
        or not set(steps_of(product, "padding", 0)) <= {0, "same", "valid"}
    ):
        raise Unsupported("on a GPU, only 1x1 convolutions without groups or padding have a kernel")
    return replace(match, view=view.arranged(0, 1))


def _as_convolution(match: Match, product: Matmul, view: View) -> Match:
    if product.operation not in ("conv1d", "conv2d"):
        kind = "transposed" if "transpose" in product.operation else "3D"
        raise Unsupported(f"no sparse kernel for {kind} convolutions")
    if product.options.get("groups", 1) != 1:
        raise Unsupported("no sparse kernel for grouped convolutions")
    if product.operation == "conv1d":  # an image one pixel high
        view = view.arranged(0, 1, None, 2)
    stride, padding, dilation = (
        (default, *steps_of(product, name, default))[-2:]
        for name, default in (("stride", 1), ("padding", 0), ("dilation", 1))
    )
    named = padding[1] if isinstance(padding[1], str) else None
    padding, extra = split_padding(named or padding, dilation, view.shape)
    channels_last = match.output.dim() == 4 and not match.output.is_contiguous()
    geometry = Geometry(stride, padding, dilation, channels_last)
    return replace(match, view=view, geometry=geometry, extra_padding=tuple(extra))
