"""Open torch's attention ops, which hide their projections inside one node."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from asp._compat.dynamo import example_value
from asp.graph.matmuls import operation_name

_PADDING_MASK = 1  # torch's mask_type for [batch, keys]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if query is key is value:
        projections = list(F.linear(query, qkv_weight, qkv_bias).chunk(3, dim=-1))
    else:
        projections = list(
            map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
        )
    q, k, v = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections)
    if mask is not None:  # the fused op reads any non-zero as "hidden"
        mask = (mask[:, None, None] if mask_type == _PADDING_MASK else mask) != 0
    weights = None
    if need_weights:
        scores = q @ k.mT / math.sqrt(width // heads)
        weights = (scores if mask is None else scores.masked_fill(mask, -math.inf)).softmax(dim=-1)
        mixed = weights @ v
        weights = weights.mean(dim=1) if average_attn_weights else weights
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, None if mask is None else ~mask)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps) = arguments[:4], arguments[4:7]
    norm1, norm2, up, down = (arguments[at : at + 2] for at in range(7, 15, 2))
    mask, mask_type = (*arguments[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg, arg-type]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (weight, bias) in ((attend, norm1), (feed_forward, norm2)):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


_OPENED: dict[str, Callable[..., Any]] = {
    "multi_head_attention_forward": F.multi_head_attention_forward,
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}


def first_output(node: fx.Node) -> Tensor:
    value = example_value(node)
    return value[0] if isinstance(value, (tuple, list)) else value


def is_attention(node: fx.Node) -> bool:
    return operation_name(node) in _OPENED


def open_attention(node: fx.Node) -> None:
    """Replace `node` by the ATen ops that it stands for."""
    function, graph = _OPENED[operation_name(node)], node.graph
    arguments = node.all_input_nodes  # each once, which keeps `query is key`

    def call(*values: Any) -> Any:
        value_of = dict(zip(arguments, values, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), value_of.__getitem__)
        return function(*args, **kwargs)

    output: Any = first_output(node)
    fakes = [example_value(argument) for argument in arguments]
    is_autocast = any(
        isinstance(each, Tensor) and each.is_floating_point() and each.dtype != output.dtype
        for each in fakes
    )
    is_autocast &= output.dtype in (torch.bfloat16, torch.float16)
    with (
        output.fake_mode,
        torch.set_grad_enabled(output.requires_grad),
        torch.autocast("cpu", output.dtype if is_autocast else None, is_autocast),
    ):
        traced = make_fx(call, pre_dispatch=True)(*fakes)
        # On Dynamo's own fake tensors, so that views of weights still alias them.
        values = fx.Interpreter(traced, garbage_collect_values=False)
        values.run(*fakes)

    placeholders = traced.graph.find_nodes(op="placeholder")
    copies = dict(zip(placeholders, arguments, strict=True))
    with graph.inserting_before(node):
        result = graph.graph_copy(traced.graph, copies)
    for original, copy in copies.items():
        if original.op != "placeholder":
            copy.meta = {"example_value": values.env[original]}
    if isinstance(result, fx.Node):
        node.replace_all_uses_with(result)
    for user in list(node.users):
        assert user.target is operator.getitem and isinstance(result, (tuple, list))
        part: Any = result[user.args[1]]  # type: ignore[index]
        if part is not None:
            user.replace_all_uses_with(part)
        graph.erase_node(user)
    graph.erase_node(node)
