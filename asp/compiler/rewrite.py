"""The third pass: replace each product that was planned sparse by one of `torch.ops.asp`.

The ops take packed tensors. For a weight that the graph holds, they become its buffers. For a
weight that is an input, they become inputs too, which the caller supplies on each call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.proxy import GraphAppendingTracer

from asp._compat.dynamo import describe_input, example_value
from asp.backends.backend import WeightTraits
from asp.backends.matmul import as_images
from asp.compiler.match import Match, steps_of
from asp.compiler.packed_inputs import Need
from asp.compiler.plan import Plan
from asp.compiler.weights import GraphWeight, Scope, aliases
from asp.formats.format import PackedWeight
from asp.formats.table import FLOAT
from asp.graph.matmuls import Matmul, replace_node
from asp.ops.gradients import differentiable_matmul
from asp.ops.matmul import multiply
from asp.state.runs import INPUT_GRADIENT, OUTPUT, WEIGHT_GRADIENT

aten = torch.ops.aten
Multiply = Callable[[Any, Any, Any], Any]  # (x, the dense weight, bias) -> y, all as proxies


# The new tensors of the outermost graph, in the order of its inputs.
Supplies = dict[tuple[GraphWeight, Need], dict[fx.Node, Tensor]]


def rewrite(outermost: Scope, plans: dict[Match, Plan]) -> Supplies:
    supplies: Supplies = {}
    # Last to first, so that each product's operands are still in the graph when it is replaced.
    for match, plan in reversed(plans.items()):
        if match.product is None or not plan.is_lowered:
            continue
        nodes = {}
        for role, need in plan.needs.items():
            if (key := (match.weight, need)) not in supplies:
                supplies[key] = _supply(outermost, *key, name=f"asp_{len(supplies)}")
            nodes[role] = list(map(match.scope.reach, supplies[key]))
        call = functools.partial(_multiply, match, plan, nodes)
        if not match.product.operation.startswith("conv"):
            replace_linear(match.product, call)
        elif match.geometry.is_linear:
            _replace(match.product, _pointwise, call)
        else:
            _replace(match.product, functools.partial(_convolution, match), call)
    return supplies


def replace_linear(product: Matmul, multiply: Multiply) -> None:
    _replace(product, _linear, multiply)


def _supply(outermost: Scope, weight: GraphWeight, need: Need, name: str) -> dict[fx.Node, Tensor]:
    module, nodes = outermost.module, {}
    tensors = need.fetcher(weight.parameter)(weight.parameter) or ()
    if weight.node.op == "get_attr" and (format := FLOAT.get(_format(need))):
        tensors = format.trimmed(PackedWeight(format.name, tensors, ())).tensors
    for at, tensor in enumerate(tensors):
        if weight.node.op == "get_attr":
            module.register_buffer(f"{name}_{at}", tensor)
            with module.graph.inserting_before(weight.node):
                node = module.graph.get_attr(f"{name}_{at}")
        else:
            node = outermost.add_input(f"{name}_{at}")
            describe_input(node, tensor, is_static=need.layout is not None)
        nodes[node] = tensor
    return nodes


def _format(need: Need | None) -> str:
    return need.layout.format if need is not None and isinstance(need.layout, WeightTraits) else ""


def _multiply(match: Match, plan: Plan, nodes: Any, x: Any, dense: Any, bias: Any) -> Any:
    assert match.view is not None
    proxies = fx.map_arg(nodes, x.tracer.proxy)
    (tensors, format, is_sparse), transposed = (
        (proxies.get(role, []), _format(plan.needs.get(role)), plan.is_sparse(role))
        for role in (OUTPUT, INPUT_GRADIENT)
    )
    if not match.output.requires_grad:
        packed = PackedWeight(format, tensors, match.view.shape)
        return multiply(x, dense, packed, match.geometry, bias, is_sparse)
    (kept,) = proxies.get(WEIGHT_GRADIENT, [None])
    gradients = (*transposed, kept, plan.is_sparse(WEIGHT_GRADIENT), *match.geometry)
    return differentiable_matmul(x, dense, bias, tensors, format, is_sparse, *gradients)


def _replace(product: Matmul, emit: Callable[..., Any], multiply: Multiply) -> None:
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


def _linear(product: Matmul, x: Any, weight: Any, bias: Any, multiply: Multiply) -> Any:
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


def _pointwise(product: Matmul, x: Any, weight: Any, bias: Any, multiply: Multiply) -> Any:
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
    match: Match, product: Matmul, x: Any, weight: Any, bias: Any, multiply: Multiply
) -> Any:
    is_1d = product.operation == "conv1d"
    is_batched = example_value(product.input).dim() == example_value(product.weight).dim()
    weight = aten.unsqueeze.default(weight, -2) if is_1d else weight
    return as_images(x, is_1d, is_batched, match.extra_padding, lambda x: multiply(x, weight, bias))
