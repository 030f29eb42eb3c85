"""Replaces the matmuls in a `torch.compile` graph by sparse ops from `torch.ops.asp`.

Earlier passes have made a `Match` for each matmul node with a weight, and a `Plan` for each match.
`match.view.shape` is the weight's shape with outputs first and inputs second. The plan says whether
to replace (*lower*) the node. For each *role* of the weight (the forward pass, OUTPUT, or one of
the two gradients), the plan may hold a `Requirement`, which names the tensors that the op needs: a
*packed* (compact) copy of the weight, or its pruning mask. A `Scope` is the outermost graph or an
activation checkpoint's subgraph.

If the weight is an attribute of the graph, as under `torch.export`, those tensors are added as
buffers. If the weight is an input of the graph, they are added as inputs, which a wrapper of the
compiled graph (in guard.py) passes on each call.

New nodes are built with `fx.Proxy` objects: calling an op on a proxy adds a node to its graph.
`example_value` returns the fake tensor that tracing recorded for a node.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.proxy import GraphAppendingTracer

from asp._compat.dynamo import describe_input, example_value
from asp.backends.matmul import as_images
from asp.compiler.match import Match, option_per_axis
from asp.compiler.packed_inputs import Requirement
from asp.compiler.plan import Plan
from asp.compiler.weights import GraphWeight, Scope, shares_storage
from asp.formats.format import PackedWeight
from asp.formats.table import FLOAT
from asp.graph.matmuls import Matmul, replace_node
from asp.ops.gradients import differentiable_matmul
from asp.ops.matmul import multiply
from asp.state.runs import INPUT_GRADIENT, OUTPUT, WEIGHT_GRADIENT

aten = torch.ops.aten
Proxy = Any  # An `fx.Proxy`, which stands in for a tensor in calls of ops.
# Adds the nodes for the matmul itself. It takes (x, dense weight, bias) and returns the result.
EmitOp = Callable[[Proxy, Proxy, Proxy], Proxy]
# For each weight and requirement: the nodes that were added to the outermost graph, and their
# tensors. The order is that of the graph's new inputs.
AddedTensors = dict[tuple[GraphWeight, Requirement], dict[fx.Node, Tensor]]


def rewrite(outermost: Scope, plans: dict[Match, Plan]) -> AddedTensors:
    """Lower the matmuls as planned, and return the tensors that this adds to the graph."""
    added: AddedTensors = {}
    # Go backwards, so that a matmul's operands have not been replaced yet when it is rewritten.
    for match, plan in reversed(plans.items()):
        # `matmul` is None if no sparse kernel supports the node, or if it is a fused attention op.
        if match.matmul is None or not plan.is_lowered:
            continue
        nodes_by_role = {}
        for role, requirement in plan.inputs.items():
            if (key := (match.weight, requirement)) not in added:
                added[key] = _add_tensors(outermost, *key, name=f"asp_{len(added)}")
            # If the matmul is in a subgraph, `pass_in` hands each node down to it.
            nodes_by_role[role] = list(map(match.scope.pass_in, added[key]))
        emit_op = functools.partial(_emit_sparse_op, match, plan, nodes_by_role)
        if not match.matmul.operation.startswith("conv"):
            replace_matmul(match.matmul, emit_op)
        elif match.geometry.is_linear:  # A 1x1 convolution that runs as a linear, on a GPU.
            replace_matmul(match.matmul, emit_op, _emit_pointwise)
        else:
            replace_matmul(match.matmul, emit_op, functools.partial(_emit_convolution, match))
    return added


def _add_tensors(
    outermost: Scope, weight: GraphWeight, requirement: Requirement, name: str
) -> dict[fx.Node, Tensor]:
    """Add a weight's packed tensors, or its mask, to the graph as buffers or as inputs."""
    module, nodes, is_attribute = outermost.module, {}, weight.node.op == "get_attr"
    # `fetcher` returns a function, which gives the tensors for the parameter's current values.
    tensors = requirement.fetcher(weight.parameter)(weight.parameter) or ()
    if is_attribute and (format := FLOAT.get(requirement.format)):
        # `FLOAT` holds the unquantized formats. They allocate spare room, so that a denser version
        # of the weight can be packed into the same tensors. A buffer is never repacked, so that
        # room is dropped.
        tensors = format.trimmed(PackedWeight(format.name, tensors, ())).tensors
    for index, tensor in enumerate(tensors):
        if is_attribute:
            module.register_buffer(f"{name}_{index}", tensor)
            with module.graph.inserting_before(weight.node):
                node = module.graph.get_attr(f"{name}_{index}")
        else:
            node = outermost.add_input(f"{name}_{index}")
            # On a GPU, packed tensors keep their address between calls. A mask may not. `expected`
            # is None if the requirement is for the mask.
            describe_input(node, tensor, is_static=requirement.expected is not None)
        nodes[node] = tensor
    return nodes


def _emit_sparse_op(
    match: Match, plan: Plan, nodes_by_role: Any, x: Proxy, dense: Proxy, bias: Proxy
) -> Proxy:
    """Add the op that multiplies by the packed weight, with a backward pass if one is needed."""
    assert match.view is not None
    proxies = fx.map_arg(nodes_by_role, x.tracer.proxy)
    formats = {role: requirement.format for role, requirement in plan.inputs.items()}
    # `is_sparse` says whether to use the sparse kernel, with one flag for each power of two of the
    # input's row count. A role without a packed weight gets no tensors and the format "".
    (tensors, format, is_sparse), for_input_gradient = (
        (proxies.get(role, []), formats.get(role, ""), plan.is_sparse(role))
        for role in (OUTPUT, INPUT_GRADIENT)
    )
    if not match.output.requires_grad:
        packed = PackedWeight(format, tensors, match.view.shape)
        return multiply(x, dense, packed, match.geometry, bias, is_sparse)
    (mask,) = proxies.get(WEIGHT_GRADIENT, [None])
    backward = (*for_input_gradient, mask, plan.is_sparse(WEIGHT_GRADIENT), *match.geometry)
    return differentiable_matmul(x, dense, bias, tensors, format, is_sparse, *backward)


def _emit_linear(matmul: Matmul, x: Proxy, weight: Proxy, bias: Proxy, emit_op: EmitOp) -> Proxy:
    """Express a `linear`, `matmul`, `mm` or `addmm` through an op for `x @ weight.T + bias`."""
    alpha, beta = matmul.options.get("alpha", 1), matmul.options.get("beta", 1)
    # `input_dim` is the weight's dimension that is summed over: -2 in `x @ W`, and -1 in `W @ x`.
    is_weight_transposed = matmul.input_dim == -2
    # `W @ x` is computed as `(x.T @ W.T).T`.
    is_flipped = matmul.input_dim == -1 and example_value(matmul.input).dim() > 1
    outputs = example_value(matmul.weight).shape[1 if is_weight_transposed else 0]
    op_adds_bias = (
        matmul.bias is not None
        and (alpha, beta, is_flipped) == (1, 1, False)
        and example_value(matmul.bias).shape == (outputs,)
    )
    weight = aten.t.default(weight) if is_weight_transposed else weight
    x = aten.transpose.int(x, -1, -2) if is_flipped else x
    # The kernel needs a contiguous x. Inductor can fuse this copy into the op that computes x.
    y = emit_op(aten.contiguous.default(x), weight, bias if op_adds_bias else None)
    if is_flipped:
        y = aten.contiguous.default(aten.transpose.int(y, -1, -2))
    if alpha != 1:
        y = aten.mul.Tensor(y, alpha)
    if bias is not None and not op_adds_bias and beta != 0:
        y = aten.add.Tensor(y, aten.to.dtype(bias, example_value(matmul.node).dtype), alpha=beta)
    return y


def _emit_pointwise(matmul: Matmul, x: Proxy, weight: Proxy, bias: Proxy, emit_op: EmitOp) -> Proxy:
    """Express a 1x1 convolution as a linear over the channels."""
    stride = option_per_axis(matmul, "stride", 1)
    channel_dim = -len(stride) - 1
    for dim, step in enumerate(stride, start=channel_dim + 1):
        x = aten.slice.Tensor(x, dim, None, None, step)
    x = aten.contiguous.default(aten.movedim.int(x, channel_dim, -1))
    y = emit_op(x, aten.squeeze.dims(weight, list(range(channel_dim + 1, 0))), bias)
    y = aten.movedim.int(y, -1, channel_dim)
    return aten.contiguous.default(y) if example_value(matmul.node).is_contiguous() else y


def _emit_convolution(
    match: Match, matmul: Matmul, x: Proxy, weight: Proxy, bias: Proxy, emit_op: EmitOp
) -> Proxy:
    """Express a 1D or 2D convolution as an op that takes a batch of 2D images."""
    is_1d = matmul.operation == "conv1d"
    is_batched = example_value(matmul.input).dim() == example_value(matmul.weight).dim()
    weight = aten.unsqueeze.default(weight, -2) if is_1d else weight
    return as_images(x, is_1d, is_batched, match.extra_padding, lambda x: emit_op(x, weight, bias))


def replace_matmul(
    matmul: Matmul, emit_op: EmitOp, emit_layer: Callable[..., Proxy] = _emit_linear
) -> None:
    """Replace a matmul node by new nodes.

    `emit_op` adds the op itself. `emit_layer` calls `emit_op`, and adds the transposes and reshapes
    that are needed around it.
    """
    node, dtype = matmul.node, example_value(matmul.node).dtype
    proxy: Any = GraphAppendingTracer(node.graph).proxy
    x, weight, bias = fx.map_arg((matmul.input, matmul.weight, matmul.bias), proxy)
    with node.graph.inserting_before(node):
        if example_value(matmul.input).dtype != dtype:  # Autocast does not apply to asp's ops.
            x = aten.to.dtype(x, dtype)
        y = emit_layer(matmul, x, weight, bias, emit_op)
    replace_node(node, y.node)
    # asp's C++ ops do not take the dense weight, so views of it may now be unused. Erase first the
    # views that `emit_layer` just added, which have no example value, and then the model's own.
    for user in list(matmul.weight.users):
        if not user.users and example_value(user) is None and user.op != "output":
            node.graph.erase_node(user)
    _erase_unused_view(matmul.weight)


def _erase_unused_view(node: fx.Node) -> None:
    """Erase `node` if it is a view without users, and then likewise the node that it views."""
    parent = node.args[0] if node.args else None
    if not node.users and isinstance(parent, fx.Node) and shares_storage(node, parent):
        node.graph.erase_node(node)
        _erase_unused_view(parent)
