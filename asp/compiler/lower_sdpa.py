"""Beside int8 linears, attention is much of what is left. Use asp's kernel where it wins."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.proxy import GraphAppendingTracer

from asp import _native
from asp._compat.dynamo import example_value, size_hint
from asp.backends.autotune import Candidates, autotune
from asp.backends.backend import TuningProblem, WeightTraits
from asp.backends.cpu import CPU
from asp.graph.matmuls import operation_name, replace_node
from asp.state.runs import DENSE, bucket_of

aten, _attention = torch.ops.aten, _native.op("attention")
_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_FEWEST_QUERIES = 8  # the kernel's vectors span queries
_MOST_TIMED = 512  # queries, and keys
_TIMED_HEADS = 16


def lower_attention(graph: fx.Graph, kernels: str) -> None:
    proxy: Any = GraphAppendingTracer(graph).proxy
    for node in list(graph.nodes):
        if operation_name(node) != "scaled_dot_product_attention":
            continue
        given: Any = {**dict(zip(_ARGUMENTS, node.args, strict=False)), **node.kwargs}
        if not _is_supported(node, given) or not _wins(given, kernels):
            continue
        query, key, value, mask = (given.get(name) for name in _ARGUMENTS[:4])
        scale = given.get("scale")
        scale = example_value(query).shape[-1] ** -0.5 if scale is None else float(scale)
        with graph.inserting_before(node):
            mask = None if mask is None else _by_key(proxy(mask), example_value(mask))
            operands = map(proxy, (query, key, value))
            y = _attention(*operands, mask, scale, given.get("is_causal", False))
            y = aten.transpose.int(y, 1, 2)
            y = aten.contiguous.default(y) if example_value(node).is_contiguous() else y
        replace_node(node, y.node)


def _is_supported(node: fx.Node, given: dict[str, Any]) -> bool:
    output = example_value(node)
    query, key, value = tensors = [example_value(given[name]) for name in _ARGUMENTS[:3]]
    return (
        not any(isinstance(given.get(name), fx.Node) for name in (*_ARGUMENTS[4:], "scale"))
        and not (given.get("dropout_p") or output.requires_grad or output.is_nested)
        and all(
            each.is_cpu and each.dtype is torch.float32 and each.dim() == 4
            for each in (output, *tensors)
        )
        and isinstance(query.shape[3], int)
        and statically_known_true(
            sym_eq((query.shape[0], *key.shape), (key.shape[0], *value.shape))
        )
        and (output.is_contiguous() or output.transpose(1, 2).is_contiguous())
        and statically_known_true(sym_eq(output.shape, query.shape))
        and (size_hint(query.shape[2]) or 0) >= _FEWEST_QUERIES
    )


def _wins(given: dict[str, Any], kernels: str) -> bool:
    query, key = (example_value(given[name]) for name in _ARGUMENTS[:2])
    queries, keys = (min(size_hint(each.shape[2]) or 1, _MOST_TIMED) for each in (query, key))
    keys, width, is_causal = 1 << bucket_of(keys), query.shape[3], given.get("is_causal", False)

    def candidates() -> Candidates:
        draws = torch.Generator().manual_seed(0)
        q, k = (
            torch.randn(
                1, count, _TIMED_HEADS, width, generator=draws, dtype=torch.float32, device="cpu"
            ).transpose(1, 2)
            for count in (queries, keys)
        )
        return [
            functools.partial(_attention, q, k, k, None, width**-0.5, is_causal),
            functools.partial(F.scaled_dot_product_attention, q, k, k, is_causal=is_causal),
        ]

    layout, shape = WeightTraits("attention", torch.float32, 1.0), (_TIMED_HEADS * keys, 2 * width)
    with torch.autocast("cpu", enabled=False):
        run = autotune(
            CPU, TuningProblem(is_causal, shape, layout, queries, False), kernels, candidates
        )
    return run.kernel != DENSE


def _by_key(mask: Any, fake: Tensor) -> Any:
    """What to add to the scores, as [batch, head, key, query]. Sizes of 1 stay."""
    for _ in range(4 - fake.dim()):
        mask = aten.unsqueeze.default(mask, 0)
    if fake.dtype is torch.bool:
        zeros = aten.zeros_like.default(mask, dtype=torch.float32)
        mask = aten.masked_fill.Scalar(zeros, aten.logical_not.default(mask), -torch.inf)
    return aten.contiguous.default(aten.transpose.int(mask, 2, 3))
