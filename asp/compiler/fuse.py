"""The fourth pass: fold what follows a sparse product into its kernel, to save a trip to memory.

It serves lowered products and packed layers alike, where no gradient is needed. A convolution takes
a batch norm, a residual and an activation, in that order. A linear takes an activation, and before
that a residual if its format has that fusion.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from asp._compat.dynamo import example_value
from asp._compat.library import argument_names, is_op
from asp.backends.cpu import CPU
from asp.backends.devices import backend_for
from asp.formats.panels import RESIDUAL, PanelFormat
from asp.formats.table import WITH_KERNELS
from asp.graph.matmuls import operation_name, replace_node, written_nodes

aten = torch.ops.aten
_PRODUCTS = ("asp.packed_linear.", "asp.packed_convolution.", "asp.matmul_by_size.")
_BATCH_NORM = list(inspect.signature(torch.nn.functional.batch_norm).parameters)


def fuse(graph: fx.Graph) -> None:
    convolutions: set[fx.Node] = set()
    for node in list(filter(is_sparse_product, graph.nodes)):
        output, arguments = example_value(node), _arguments(node)
        # On a GPU, Inductor fuses the epilogue with what comes next.
        if output is None or output.requires_grad or backend_for(output) is not CPU:
            continue
        if arguments.get("stride"):
            convolutions.add(node)
        if arguments["activation"] == "none" and not (
            arguments.get("scale") or arguments.get("residual")
        ):
            _take_epilogue(node, is_convolution=node in convolutions)
    for node in sorted(convolutions):  # some have moved behind their residual
        format = format_of(node)
        if format and format.needs_channels_last and node.args[0] not in convolutions:
            # The kernel needs this format. Asked for here, the copy fuses into what computes x.
            with graph.inserting_before(node):
                last: Any = {"memory_format": torch.channels_last}
                _update(node, x=graph.call_function(aten.contiguous.default, node.args[:1], last))
        # The kernels' faster format, for results that only other convolutions of theirs see.
        residual = _arguments(node)["residual"]
        has_format = residual is None or (
            residual in convolutions and _arguments(residual)["channels_last"]
        )
        if has_format and all(user in convolutions for user in node.users):
            _update(node, channels_last=True)


def is_sparse_product(node: fx.Node) -> bool:
    return is_op(node.target) and str(node.target).startswith(_PRODUCTS) and not node.kwargs


def format_of(node: fx.Node) -> PanelFormat | None:
    """Return the weight format of a `packed_linear` or `packed_convolution` node, or else None."""
    formats = WITH_KERNELS.values()
    return next((one for one in formats if node.target in (one.linear, one.convolution)), None)


def can_pass(between: fx.Node) -> bool:
    """Whether a product may move past this node."""
    # A write could change the product's input. So could a node that is no plain tensor op.
    is_known = operation_name(between) or str(between.target).startswith("asp.")
    is_mode_switch = operation_name(between).startswith("_")
    return between.op in ("placeholder", "get_attr") or (
        bool(is_known) and not is_mode_switch and not written_nodes(between)
    )


def has_epilogue(convolution: fx.Node) -> bool:
    """Whether this dense convolution would take anything with it, once lowered."""
    chain = [convolution]
    for take in (_take_batch_norm, _take_residual, _take_activation):
        take(chain)
    return len(chain) > 1


def _arguments(node: fx.Node) -> dict[str, Any]:
    return dict(zip(argument_names(node.target), node.args, strict=False))


def _update(node: fx.Node, **arguments: Any) -> None:
    node.args = tuple({**_arguments(node), **arguments}.values())


def _take_epilogue(node: fx.Node, is_convolution: bool) -> None:
    chain, format = [node], format_of(node)
    with_residual = None if is_convolution or not format else format.fused_linears.get(RESIDUAL)
    norm = _take_batch_norm(chain) if is_convolution else None
    _take_idle_dropout(chain)
    residual = _take_residual(chain) if is_convolution or with_residual else None
    _update(node, activation=_take_activation(chain))
    if len(chain) == 1:
        return
    chain[-1].prepend(node)  # the residual may be computed in between
    if residual is not None and with_residual:
        node.target, node.args = with_residual, (*node.args[:-4], residual, *node.args[-4:])
    elif residual is not None:
        _update(node, residual=residual)
    if norm is not None:
        with node.graph.inserting_before(node):
            scale, bias = _fold(node.graph, norm, _arguments(node)["bias"])
        _update(node, scale=scale, bias=bias)
    replace_node(chain[-1], node)
    for taken in reversed(chain[1:-1]):
        node.graph.erase_node(taken)


def _next(chain: list[fx.Node]) -> fx.Node | None:
    """The only user of the chain's result, if the product can wait until then."""
    if len(chain[-1].users) != 1:
        return None
    (user,) = chain[-1].users
    result, output = example_value(user), example_value(chain[0])
    if not _is_like(result, output) or result.requires_grad:
        return None
    between = chain[-1].next
    while between is not user:
        if not can_pass(between):
            return None
        between = between.next
    return user


def _is_like(value: Any, output: Tensor) -> bool:
    return (
        isinstance(value, Tensor)
        and (value.dtype, value.device, value.dim()) == (output.dtype, output.device, output.dim())
        and statically_known_true(
            sym_eq((*value.shape, *value.stride()), (*output.shape, *output.stride()))
        )
    )


def _take_activation(chain: list[fx.Node]) -> str:
    user = _next(chain)
    name = "" if user is None else operation_name(user).removesuffix("_")
    if user is None or name not in ("relu", "gelu", "silu") or "out" in user.kwargs:
        return "none"
    chain.append(user)
    return "gelu_tanh" if user.kwargs.get("approximate") == "tanh" else name


def _take_idle_dropout(chain: list[fx.Node]) -> None:
    user = _next(chain)
    if user is not None and operation_name(user) == "dropout":
        given = {**dict(zip(("input", "p", "training"), user.args, strict=False)), **user.kwargs}
        if given.get("training") is False:
            chain.append(user)


def _take_batch_norm(chain: list[fx.Node]) -> dict[str, Any] | None:
    user = _next(chain)
    if user is None or user.target not in (torch.nn.functional.batch_norm, aten.batch_norm.default):
        return None
    names = argument_names(user.target) if is_op(user.target) else _BATCH_NORM
    norm: dict[str, Any] = {"eps": 1e-5, **dict(zip(names, user.args, strict=False)), **user.kwargs}
    if norm.get("training", False) is not False or norm["input"] is not chain[-1]:
        return None
    chain.append(user)
    return norm


def _take_residual(chain: list[fx.Node]) -> fx.Node | None:
    user = _next(chain)
    if user is None or operation_name(user) not in ("add", "iadd", "add_") or user.kwargs:
        return None
    others = [argument for argument in user.args if argument is not chain[-1]]
    if len(others) != 1 or not isinstance(others[0], fx.Node):
        return None
    writes_to_other = others[0] in written_nodes(user)
    if writes_to_other or not _is_like(example_value(others[0]), example_value(chain[0])):
        return None
    chain.append(user)
    return others[0]


def _fold(graph: fx.Graph, norm: dict[str, Any], bias: Any) -> tuple[fx.Node, fx.Node]:
    """The batch norm, after the convolution's own bias, as a scale and a bias in float32."""

    def call(target: Any, *args: Any) -> fx.Node:
        return graph.call_function(target, args)

    def wide(vector: Any) -> fx.Node:
        return call(aten.to.dtype, vector, torch.float32)

    scale = call(aten.rsqrt.default, call(aten.add.Tensor, wide(norm["running_var"]), norm["eps"]))
    if norm.get("weight") is not None:
        scale = call(aten.mul.Tensor, scale, wide(norm["weight"]))
    shift = call(aten.neg.default, wide(norm["running_mean"]))
    if bias is not None:
        shift = call(aten.add.Tensor, shift, wide(bias))
    shift = call(aten.mul.Tensor, shift, scale)
    if norm.get("bias") is not None:
        shift = call(aten.add.Tensor, shift, wide(norm["bias"]))
    return scale, shift
