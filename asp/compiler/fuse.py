"""A pass of asp's compiler that fuses the elementwise ops after a matmul into its kernel.

The pass applies to *packed matmuls*, which are asp's ops that read a weight in a compact format.
Earlier passes put them in place of matmuls with sparse weights, and layers that `asp.pack` or
`asp.quantize` converted call them too. A matmul whose result needs a gradient is left alone.

Each fused op saves one pass over the output in memory. Together the fused ops are the kernel's
*epilogue*. A convolution can fuse a batch norm, a residual and an activation function, in that
order. A linear can fuse an activation function. With some weight formats, it can also fuse a
residual before the activation function.

A *chain* is a list of nodes: the matmul, followed by the nodes that it has absorbed so far.
`example_value` returns a node's fake tensor.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.proxy import GraphAppendingTracer

from asp._compat.dynamo import example_value
from asp._compat.library import argument_types, bound_arguments, is_op
from asp.backends.cpu import CPU
from asp.backends.devices import backend_for
from asp.formats.panels import RESIDUAL, PanelFormat
from asp.formats.table import WITH_KERNELS
from asp.graph.matmuls import named_arguments, operation_name, replace_node, written_nodes

aten = torch.ops.aten
# `matmul_by_size` picks the sparse or the dense kernel on each call, by the number of input rows.
_PACKED_MATMULS = ("asp.packed_linear.", "asp.packed_convolution.", "asp.matmul_by_size.")
_BATCH_NORM_ARGUMENTS = list(inspect.signature(torch.nn.functional.batch_norm).parameters)


def fuse(graph: fx.Graph) -> set[fx.Node]:
    """Fuse the epilogue of each packed matmul. Return those that are convolutions on the CPU."""
    convolutions: set[fx.Node] = set()
    for node in list(filter(is_packed_matmul, graph.nodes)):
        output, named = example_value(node), arguments_of(node)
        # Only asp's CPU kernels have an epilogue. On a GPU, Inductor fuses the elementwise ops.
        if output is None or output.requires_grad or backend_for(output) is not CPU:
            continue
        if named.get("stride"):  # A linear has no stride, or an empty one.
            convolutions.add(node)
        # Skip an op that has an epilogue already. `scale` holds a batch norm's factors.
        if named["activation"] == "none" and not (named.get("scale") or named.get("residual")):
            _fuse_epilogue(node, is_convolution=node in convolutions)
    return convolutions


def is_packed_matmul(node: fx.Node) -> bool:
    """Return whether `node` is one of asp's linears or convolutions that can take an epilogue."""
    return is_op(node.target) and str(node.target).startswith(_PACKED_MATMULS) and not node.kwargs


def format_of(node: fx.Node) -> PanelFormat | None:
    """Return the weight format of a `packed_linear` or `packed_convolution` node, or else None.

    Each format has its own overloads of those two ops, so the node's target identifies it.
    """
    formats = WITH_KERNELS.values()
    return next((fmt for fmt in formats if node.target in (fmt.linear, fmt.convolution)), None)


def can_move_past(node: fx.Node) -> bool:
    """Return whether a matmul may be moved from one side of `node` to the other.

    It may not be moved past an in-place op or an unknown function, which could change its input.
    Nor may it be moved past a private function of torch, because some of those switch autocast or
    gradients on and off.
    """
    name = operation_name(node)  # It is "" unless the node calls one of torch's own operations.
    is_tensor_op = not name.startswith("_") if name else str(node.target).startswith("asp.")
    return node.op in ("placeholder", "get_attr") or (is_tensor_op and not written_nodes(node))


def has_epilogue(convolution: fx.Node) -> bool:
    """Return whether this dense convolution would fuse with any op if it became a packed matmul."""
    chain = [convolution]
    for absorb in (_absorb_batch_norm, _absorb_residual, _absorb_activation):
        absorb(chain)
    return len(chain) > 1


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Return the arguments of an op's node, by their names in the op's schema."""
    return bound_arguments(node.target, node.args, node.kwargs)


def update_arguments(node: fx.Node, **arguments: Any) -> None:
    """Set some arguments of an op's node by name."""
    node.args = tuple({**arguments_of(node), **arguments}.values())


def _fuse_epilogue(node: fx.Node, is_convolution: bool) -> None:
    """Move the ops that follow `node` into its arguments, and erase them from the graph."""
    chain, format = [node], format_of(node)
    # This is the format's op for a linear that also adds a residual, or None if it has no such op.
    residual_op = None if is_convolution or not format else format.fused_linears.get(RESIDUAL)
    norm = _absorb_batch_norm(chain) if is_convolution else None
    _absorb_inactive_dropout(chain)
    residual = _absorb_residual(chain) if is_convolution or residual_op else None
    update_arguments(node, activation=_absorb_activation(chain))
    if len(chain) == 1:
        return
    chain[-1].prepend(node)  # Move the matmul down, as the residual may be computed after it.
    if residual is not None and residual_op:
        # This op takes the residual before its last arguments: bias, outputs, inputs, activation.
        node.target, node.args = residual_op, (*node.args[:-4], residual, *node.args[-4:])
    elif residual is not None:
        update_arguments(node, residual=residual)
    if norm is not None:
        with node.graph.inserting_before(node):
            scale, bias = _fold_batch_norm(node.graph, norm, arguments_of(node)["bias"])
        update_arguments(node, scale=scale, bias=bias)
    replace_node(chain[-1], node)
    for absorbed in reversed(chain[1:-1]):
        node.graph.erase_node(absorbed)


def _sole_user(chain: list[fx.Node]) -> fx.Node | None:
    """Return the only user of the chain's result, if the matmul can be delayed until that node."""
    if len(chain[-1].users) != 1:
        return None
    (user,) = chain[-1].users
    result, output = example_value(user), example_value(chain[0])
    if not _has_same_layout(result, output) or result.requires_grad:
        return None
    between = chain[-1].next
    while between is not user and can_move_past(between):
        between = between.next
    return user if between is user else None


def _has_same_layout(value: Any, output: Tensor) -> bool:
    """Return whether `value` is a tensor with the dtype, device, shape and strides of `output`."""
    return (
        isinstance(value, Tensor)
        and (value.dtype, value.device, value.dim()) == (output.dtype, output.device, output.dim())
        and statically_known_true(sym_eq(value.shape, output.shape))
        and statically_known_true(sym_eq(value.stride(), output.stride()))
    )


def _absorb_activation(chain: list[fx.Node]) -> str:
    """Append an activation function that follows, and return its name, or "none"."""
    user = _sole_user(chain)
    name = "" if user is None else operation_name(user).removesuffix("_")
    if user is None or name not in ("relu", "gelu", "silu") or "out" in user.kwargs:
        return "none"
    chain.append(user)
    return "gelu_tanh" if user.kwargs.get("approximate") == "tanh" else name


def _absorb_inactive_dropout(chain: list[fx.Node]) -> None:
    """Append a dropout that follows, if it is in evaluation mode and so does nothing."""
    user = _sole_user(chain)
    if user is not None and operation_name(user) == "dropout":
        named = named_arguments(("input", "p", "training"), user.args, user.kwargs)
        if named.get("training") is False:
            chain.append(user)


def _absorb_batch_norm(chain: list[fx.Node]) -> dict[str, Any] | None:
    """Append a batch norm in evaluation mode that follows, and return its arguments by name."""
    user = _sole_user(chain)
    if user is None or user.target not in (torch.nn.functional.batch_norm, aten.batch_norm.default):
        return None
    names = argument_types(user.target) if is_op(user.target) else _BATCH_NORM_ARGUMENTS
    norm = {"eps": 1e-5, **named_arguments(list(names), user.args, user.kwargs)}
    if norm.get("training", False) is not False or norm["input"] is not chain[-1]:
        return None
    chain.append(user)
    return norm


def _absorb_residual(chain: list[fx.Node]) -> fx.Node | None:
    """Append an addition that follows, and return its other operand: the residual."""
    user = _sole_user(chain)
    if user is None or operation_name(user) not in ("add", "iadd", "add_") or user.kwargs:
        return None
    others = [argument for argument in user.args if argument is not chain[-1]]
    if len(others) != 1 or not isinstance(residual := others[0], fx.Node):
        return None
    has_same_layout = _has_same_layout(example_value(residual), example_value(chain[0]))
    # `residual += y` cannot be fused, because the residual itself has to change.
    if not has_same_layout or residual in written_nodes(user):
        return None
    chain.append(user)
    return residual


def _fold_batch_norm(graph: fx.Graph, norm: dict[str, Any], bias: Any) -> tuple[fx.Node, fx.Node]:
    """Add nodes for a float32 scale and shift such that `y * scale + shift == norm(y + bias)`."""
    proxy: Any = GraphAppendingTracer(graph).proxy

    def float32(vector: fx.Node) -> Any:
        return aten.to.dtype(proxy(vector), torch.float32)

    eps = fx.map_arg(norm["eps"], proxy)  # With dynamic shapes, it is a node.
    scale = aten.rsqrt.default(aten.add.Tensor(float32(norm["running_var"]), eps))
    if norm.get("weight") is not None:
        scale = aten.mul.Tensor(scale, float32(norm["weight"]))
    shift = aten.neg.default(float32(norm["running_mean"]))
    if bias is not None:
        shift = aten.add.Tensor(shift, float32(bias))
    shift = aten.mul.Tensor(shift, scale)
    if norm.get("bias") is not None:
        shift = aten.add.Tensor(shift, float32(norm["bias"]))
    return scale.node, shift.node
