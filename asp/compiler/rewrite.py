"""The third pass: replace each product that was planned sparse by one of `torch.ops.asp`.

The ops take packed tensors. For a weight that the graph holds, they become its buffers. For a
weight that is an input, they become inputs too, which the caller supplies on each call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.proxy import GraphAppendingTracer

from asp._compat.dynamo import describe_input, example_value
from asp.backends.backend import Layout
from asp.compiler import standing
from asp.compiler.match import Match, steps_of
from asp.compiler.plan import Plan
from asp.compiler.weights import GraphWeight, Scope, View, aliases
from asp.formats.table import WITH_KERNELS
from asp.formats.weight import SparseWeight
from asp.graph.products import Product, replace_node
from asp.model.runs import INPUT_GRADIENT, OUTPUT, WEIGHT_GRADIENT
from asp.ops.gradients import differentiable_product
from asp.ops.products import multiply

aten = torch.ops.aten
Multiply = Callable[[Any, Any, Any], Any]  # (x, the dense weight, bias) -> y, all as proxies


class Supply(NamedTuple):
    """A run of new inputs: the tensors of a packed copy or, without a layout, the mask."""

    weight: GraphWeight
    view: View
    format: str | None  # if the copy keeps to one
    layout: Layout | None
    tensors: Sequence[Tensor]  # as they are now
    nodes: Sequence[fx.Node]


def rewrite(outermost: Scope, plans: Sequence[Plan]) -> list[Supply]:
    """Returns the new inputs, in their order."""
    supplies: dict[object, Supply] = {}

    def supply(plan: Plan, role: str) -> list[fx.Node]:
        key = (plan.match.weight, plan.copy(role), role in plan.layouts)
        if key not in supplies:
            supplies[key] = _new_supply(outermost, plan, role, f"asp_{len(supplies)}")
        return [plan.match.scope.reach(node) for node in supplies[key].nodes]

    # Last to first, so that each product's operands are still in the graph when it is replaced.
    for plan in reversed([each for each in plans if each.is_lowered]):
        match, product = plan.match, plan.match.product
        assert product is not None
        emit: Callable[..., Any] = _linear
        if product.operation.startswith("conv"):
            emit = (
                _pointwise if match.geometry.is_linear else functools.partial(_convolution, match)
            )
        _replace(product, emit, _multiply_for(plan, functools.partial(supply, plan)))
    return [each for each in supplies.values() if each.weight.node.op == "placeholder"]


def replace_linear(product: Product, multiply: Multiply) -> None:
    _replace(product, _linear, multiply)


def _multiply_for(plan: Plan, supply: Callable[[str], list[Any]]) -> Multiply:
    match, geometry = plan.match, plan.match.geometry
    shape = plan.copy().view.shape

    def packed(role: str) -> tuple[list[Any], str, list[bool]]:
        if role not in plan.layouts:
            return [], "", [False]
        return supply(role), plan.layouts[role].format, plan.is_sparse(role)

    nodes, format, is_sparse = packed(OUTPUT)
    kept = supply(WEIGHT_GRADIENT)[0] if WEIGHT_GRADIENT in plan.runs else None
    gradients = (*packed(INPUT_GRADIENT), kept, plan.is_sparse(WEIGHT_GRADIENT))

    def call(x: Any, dense: Any, bias: Any) -> Any:
        tensors, rest = fx.map_arg((nodes, gradients), x.tracer.proxy)
        if match.output.requires_grad:
            return differentiable_product(
                x, dense, bias, tensors, format, is_sparse, *rest, *geometry
            )
        return multiply(x, dense, SparseWeight(format, tensors, shape), geometry, bias, is_sparse)

    return call


def _new_supply(outermost: Scope, plan: Plan, role: str, name: str) -> Supply:
    weight, copy, layout = plan.match.weight, plan.copy(role), plan.layouts.get(role)
    is_input = weight.node.op == "placeholder"
    tensors: Sequence[Tensor]
    if role == WEIGHT_GRADIENT:
        mask = standing.mask_of(weight.parameter)
        assert mask is not None
        tensors = [copy.view.of(mask.kept_with_strides(weight.parameter))]
    else:
        packed = copy.current(weight.parameter).weight
        assert packed is not None
        if not is_input and packed.format in WITH_KERNELS:
            packed = WITH_KERNELS[packed.format].trimmed(packed)
        tensors = packed.tensors
    nodes = []
    for at, tensor in enumerate(tensors):
        if is_input:
            nodes.append(outermost.add_input(f"{name}_{at}"))
            describe_input(nodes[-1], tensor, is_static=layout is not None)
        else:
            outermost.module.register_buffer(f"{name}_{at}", tensor)
            with outermost.module.graph.inserting_before(weight.node):
                nodes.append(outermost.module.graph.get_attr(f"{name}_{at}"))
    return Supply(weight, copy.view, copy.format, layout, tensors, nodes)


def _replace(product: Product, emit: Callable[..., Any], multiply: Multiply) -> None:
    node, dtype = product.node, example_value(product.node).dtype
    # Calling an op on these proxies adds its node to the graph.
    operands = (product.input, product.weight, product.bias)
    proxy: Any = GraphAppendingTracer(node.graph).proxy
    x, weight, bias = fx.map_arg(operands, proxy)
    with node.graph.inserting_before(node):
        if example_value(product.input).dtype != dtype:  # under autocast
            x = aten.to.dtype(x, dtype)
        y = emit(product, x, weight, bias, multiply)
    replace_node(node, y.node)
    for user in list(product.weight.users):
        if not user.users and example_value(user) is None and user.op != "output":
            node.graph.erase_node(user)  # the dense view, which a native op does not take
    _erase_unused_view(product.weight)


def _erase_unused_view(node: fx.Node) -> None:
    parent = node.args[0] if node.args else None
    if not node.users and isinstance(parent, fx.Node) and aliases(node, parent):
        node.graph.erase_node(node)
        _erase_unused_view(parent)


def _linear(product: Product, x: Any, weight: Any, bias: Any, multiply: Multiply) -> Any:
    alpha, beta = product.options.get("alpha", 1), product.options.get("beta", 1)
    is_flipped = product.input_dim == -1 and example_value(product.input).dim() > 1  # W @ x
    outputs = example_value(product.weight).shape[product.input_dim == -2]
    takes_bias = (
        product.bias is not None
        and (alpha, beta, is_flipped) == (1, 1, False)
        and example_value(product.bias).shape == (outputs,)
    )
    weight = aten.t.default(weight) if product.input_dim == -2 else weight
    x = aten.transpose.int(x, -1, -2) if is_flipped else x
    # Asked for here, the copy fuses into whatever computes x.
    y = multiply(aten.contiguous.default(x), weight, bias if takes_bias else None)
    if is_flipped:
        y = aten.contiguous.default(aten.transpose.int(y, -1, -2))
    if alpha != 1:
        y = aten.mul.Tensor(y, alpha)
    if bias is not None and not takes_bias and beta != 0:
        y = aten.add.Tensor(y, aten.to.dtype(bias, example_value(product.node).dtype), alpha=beta)
    return y


def _pointwise(product: Product, x: Any, weight: Any, bias: Any, multiply: Multiply) -> Any:
    """A 1x1 convolution as a linear."""
    stride = steps_of(product, "stride", 1)
    channels = -len(stride) - 1
    for dim, step in enumerate(stride, start=channels + 1):
        x = aten.slice.Tensor(x, dim, None, None, step)
    x = aten.contiguous.default(aten.movedim.int(x, channels, -1))
    y = multiply(x, aten.squeeze.dims(weight, list(range(channels + 1, 0))), bias)
    y = aten.movedim.int(y, -1, channels)
    return aten.contiguous.default(y) if example_value(product.node).is_contiguous() else y


def _convolution(
    match: Match, product: Product, x: Any, weight: Any, bias: Any, multiply: Multiply
) -> Any:
    added_dims = [-2] if product.operation == "conv1d" else []
    weight = aten.unsqueeze.default(weight, -2) if added_dims else weight
    if example_value(product.input).dim() < example_value(product.weight).dim():
        added_dims.append(0)
    for dim in added_dims:
        x = aten.unsqueeze.default(x, dim)
    if any(match.extra_padding):
        x = aten.constant_pad_nd.default(x, match.extra_padding)
    y = multiply(x, weight, bias)
    for dim in added_dims:
        y = aten.squeeze.dim(y, dim)
    return y
