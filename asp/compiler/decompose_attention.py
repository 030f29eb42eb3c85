"""Decomposes torch's fused attention ops, which hide their linears inside a single node.

`nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call these ops. Once a node is decomposed,
the rest of asp's `torch.compile` backend sees its projections as ordinary linears, and can run them
sparse.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from asp._compat.dynamo import example_value
from asp._compat.library import fused_attention_arguments
from asp.compiler.weights import first_output
from asp.graph.matmuls import operation_name

_PADDING_MASK = 1  # torch's `mask_type` for a mask of shape [batch, keys].


def _attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Compute the fused op `_native_multi_head_attention` with ordinary ops."""
    # The op's arguments, by the names in its schema.
    named = SimpleNamespace(**fused_attention_arguments(args, kwargs))
    if named.query is named.key is named.value:
        projections: Any = F.linear(named.query, named.qkv_weight, named.qkv_bias).chunk(3, dim=-1)
    else:
        inputs = (named.query, named.key, named.value)
        projections = map(F.linear, inputs, named.qkv_weight.chunk(3), named.qkv_bias.chunk(3))
    q, k, v = (x.unflatten(-1, (named.num_head, -1)).transpose(1, 2) for x in projections)
    mask, weights = named.mask, None
    if mask is not None:  # The fused op hides each position at which the mask is not zero.
        mask = (mask[:, None, None] if named.mask_type == _PADDING_MASK else mask) != 0
    if named.need_weights:
        scores = q @ k.mT / math.sqrt(named.embed_dim // named.num_head)
        weights = (scores if mask is None else scores.masked_fill(mask, -math.inf)).softmax(dim=-1)
        heads = weights @ v
        weights = weights.mean(dim=1) if named.average_attn_weights else weights
    else:
        heads = F.scaled_dot_product_attention(q, k, v, None if mask is None else ~mask)
    return F.linear(heads.transpose(1, 2).flatten(2), named.proj_weight, named.proj_bias), weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """Compute the fused op `_transformer_encoder_layer_fwd` with ordinary ops.

    `width` is the embedding size. `projections` below are the weight and the bias of the
    attention's input projection, and then those of its output projection.
    """
    projections, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    norm1, norm2, up, down = rest[7:9], rest[9:11], rest[11:13], rest[13:15]  # (weight, bias) each.
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        arguments = (x, x, x, width, heads, *projections, mask)
        return _attention(*arguments, need_weights=False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (weight, bias) in ((attend, norm1), (feed_forward, norm2)):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "multi_head_attention_forward": F.multi_head_attention_forward,  # It is Python code already.
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}


def is_attention(node: fx.Node) -> bool:
    """Return whether `node` is one of the fused ops that `decompose_attention` knows."""
    return operation_name(node) in _DECOMPOSITIONS


def decompose_attention(node: fx.Node) -> None:
    """Replace `node` by the ATen ops that tracing its decomposition gives."""
    function, graph = _DECOMPOSITIONS[operation_name(node)], node.graph
    arguments = node.all_input_nodes  # Each is listed once, so `query is key` survives tracing.

    def call(*values: Any) -> Any:
        value_of = dict(zip(arguments, values, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), value_of.__getitem__)
        return function(*args, **kwargs)

    output: Any = first_output(node)  # The fake tensor of the node's first result.
    fakes = [example_value(argument) for argument in arguments]
    dtypes = {fake.dtype for fake in fakes if isinstance(fake, Tensor) and fake.is_floating_point()}
    # A 16-bit result from inputs of another dtype shows that the node was traced under autocast.
    is_autocast = output.dtype in (torch.bfloat16, torch.float16) and dtypes != {output.dtype}
    with (
        output.fake_mode,
        torch.set_grad_enabled(output.requires_grad),
        torch.autocast("cpu", output.dtype if is_autocast else None, is_autocast),
    ):
        traced = make_fx(call, pre_dispatch=True)(*fakes)
        # Compute the new nodes' example values from the graph's own fake tensors, so that a view of
        # a weight shares that weight's storage. The compiler recognises such views by their
        # storage.
        interpreter = fx.Interpreter(traced, garbage_collect_values=False)
        interpreter.run(*fakes)

    placeholders = traced.graph.find_nodes(op="placeholder")
    copies = dict(zip(placeholders, arguments, strict=True))
    with graph.inserting_before(node):
        result = graph.graph_copy(traced.graph, copies)
    for original, copy in copies.items():
        if original.op != "placeholder":
            copy.meta = {"example_value": interpreter.env[original]}
    if isinstance(result, fx.Node):
        node.replace_all_uses_with(result)
    for user in list(node.users):  # If the op returns a tuple, its users each pick one item.
        assert user.target is operator.getitem and isinstance(result, (tuple, list))
        part: Any = result[user.args[1]]  # type: ignore[index]
        if part is not None:
            user.replace_all_uses_with(part)
        graph.erase_node(user)
    graph.erase_node(node)
