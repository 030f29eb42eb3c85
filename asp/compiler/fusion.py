"""Fold what follows a lowered product into its kernel, saving a trip through memory.

Only where no gradient is needed. A linear takes an activation; a convolution takes a batch norm,
a residual and an activation, in that order.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from asp.compiler.dynamo import example_value
from asp.graph.products import mutates, operation_name, replace_node
from asp.kernels.convolution import convolution, fused_convolution
from asp.kernels.cuda import cusparselt
from asp.kernels.linear import fused_linear, linear

aten = torch.ops.aten
_RESIDUAL, _CHANNELS_LAST = 4, 8  # among the arguments of fused_convolution
_BATCH_NORM = (
    "input",
    "running_mean",
    "running_var",
    "weight",
    "bias",
    "training",
    "momentum",
    "eps",
)


def fuse_epilogues(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        output = example_value(node)
        if node.target not in (linear, convolution) or output is None or output.requires_grad:
            continue
        if not cusparselt.serves(output):  # there, Inductor fuses it with what comes next
            (_fuse_linear if node.target is linear else _fuse_convolution)(node)
    _pass_on_channels_last(graph)


def has_epilogue(convolution: fx.Node) -> bool:
    """Whether this dense convolution would take anything with it, once lowered."""
    chain = [convolution]
    for take in (_take_batch_norm, _take_residual, _take_activation):
        take(chain)
    return len(chain) > 1


def _pass_on_channels_last(graph: fx.Graph) -> None:
    """The kernels' faster format, for results that only other fused convolutions see."""
    for node in graph.find_nodes(op="call_function", target=fused_convolution):
        residual: Any = node.args[_RESIDUAL]
        has_format = residual is None or (
            residual.target is fused_convolution and residual.args[_CHANNELS_LAST]
        )
        if has_format and all(user.target is fused_convolution for user in node.users):
            node.update_arg(_CHANNELS_LAST, True)


def _fuse_linear(node: fx.Node) -> None:
    chain = [node]
    activation = _take_activation(chain)
    *operands, how, owner, _ = node.args
    with node.graph.inserting_after(chain[-1]):
        _replace(chain, node.graph.call_function(fused_linear, (*operands, activation, how, owner)))


def _fuse_convolution(node: fx.Node) -> None:
    chain = [node]
    norm, residual, activation = (
        _take_batch_norm(chain),
        _take_residual(chain),
        _take_activation(chain),
    )
    x, weight, bias, *geometry, how, owner, _ = node.args
    with node.graph.inserting_before(chain[-1]):
        scale, bias = (None, bias) if norm is None else _fold(node.graph, norm, bias)
        arguments = (x, weight, scale, bias, residual, *geometry, activation, how, owner)
        fused = node.graph.call_function(fused_convolution, arguments)
    _replace(chain, fused)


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
        # A write could change the product's input. So could a node that is no plain tensor op.
        is_known = operation_name(between) or str(between.target).startswith("asp.")
        is_mode_switch = operation_name(between).startswith("_")
        if between.op not in ("placeholder", "get_attr") and (
            mutates(between) or is_mode_switch or not is_known
        ):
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


def _take_batch_norm(chain: list[fx.Node]) -> dict[str, Any] | None:
    user = _next(chain)
    if user is None or user.target is not torch.nn.functional.batch_norm:
        return None
    norm: dict[str, Any] = {
        "eps": 1e-5,
        **dict(zip(_BATCH_NORM, user.args, strict=False)),
        **user.kwargs,
    }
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
    writes_to_other = mutates(user) and user.args[0] is others[0]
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


def _replace(chain: list[fx.Node], fused: fx.Node) -> None:
    replace_node(chain[-1], fused)
    for node in reversed(chain[:-1]):
        fused.graph.erase_node(node)
