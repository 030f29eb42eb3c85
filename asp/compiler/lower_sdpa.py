"""Replaces `scaled_dot_product_attention` by asp's float32 CPU kernel where that is faster.

This compiler pass runs only on graphs with quantized linears. Those linears are fast, so attention
takes much of such a graph's time.

`example_value` returns a node's fake tensor. `size_hint` returns the value of a size in the call
that is being compiled, or None if the size depends on tensor values.
"""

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
from asp.graph.matmuls import named_arguments, operation_name, replace_node
from asp.state.runs import DENSE, bucket_of

aten, _attention = torch.ops.aten, _native.op("attention")
_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_MIN_QUERIES = 8  # The kernel vectorises across queries, so it gains nothing with fewer.
_MAX_TIMED_LENGTH = 512  # A timing uses at most this many queries, and this many keys.
_TIMED_HEADS = 16


def lower_sdpa(graph: fx.Graph, kernels: str) -> None:
    """Replace the graph's attention nodes by asp's op, where it is supported and chosen.

    `kernels` is the option of `asp.compile`: "auto" times both kernels, "sparse" always picks
    asp's, and "dense" always picks torch's.
    """
    proxy: Any = GraphAppendingTracer(graph).proxy
    for node in list(graph.nodes):
        if operation_name(node) != "scaled_dot_product_attention":
            continue
        named: Any = named_arguments(_ARGUMENTS, node.args, node.kwargs)
        if not _is_supported(node, named) or not _is_faster(named, kernels):
            continue
        query, key, value, mask = (named.get(name) for name in _ARGUMENTS[:4])
        scale = named.get("scale")
        scale = example_value(query).shape[-1] ** -0.5 if scale is None else float(scale)
        with graph.inserting_before(node):
            mask = None if mask is None else _additive_mask(proxy(mask), example_value(mask))
            operands = map(proxy, (query, key, value))
            y = _attention(*operands, mask, scale, named.get("is_causal", False))
            y = aten.transpose.int(y, 1, 2)  # The kernel returns [batch, query, head, width].
            y = aten.contiguous.default(y) if example_value(node).is_contiguous() else y
        replace_node(node, y.node)


def _is_supported(node: fx.Node, named: dict[str, Any]) -> bool:
    """Return whether the kernel supports the node, whose arguments `named` holds by name."""
    output = example_value(node)
    query, key, value = (example_value(named[name]) for name in _ARGUMENTS[:3])
    tensors = (query, key, value, output)
    options = (named.get(name) for name in ("dropout_p", "is_causal", "scale"))
    return (
        not any(isinstance(option, fx.Node) for option in options)
        and not (named.get("dropout_p") or output.requires_grad or output.is_nested)
        and all(x.is_cpu and x.dtype is torch.float32 and x.dim() == 4 for x in tensors)
        and isinstance(query.shape[3], int)  # The head size is not dynamic.
        and statically_known_true(sym_eq(query.shape[0], key.shape[0]))
        and statically_known_true(sym_eq(key.shape, value.shape))
        and (output.is_contiguous() or output.transpose(1, 2).is_contiguous())
        and statically_known_true(sym_eq(output.shape, query.shape))
        and (size_hint(query.shape[2]) or 0) >= _MIN_QUERIES
    )


def _is_faster(named: dict[str, Any], kernels: str) -> bool:
    """Ask the autotuner whether asp's kernel beats torch's on random inputs of about this size."""
    query, key = example_value(named["query"]), example_value(named["key"])
    queries, keys = (min(size_hint(x.shape[2]) or 1, _MAX_TIMED_LENGTH) for x in (query, key))
    # The number of keys is rounded up to a power of two, so that similar sizes share a timing.
    keys, width, is_causal = 1 << bucket_of(keys), query.shape[3], named.get("is_causal", False)

    def candidates() -> Candidates:
        """Return the two calls to time: first asp's kernel, and then torch's."""
        generator, shape = torch.Generator().manual_seed(0), (queries + keys, _TIMED_HEADS, width)
        values = torch.randn(1, *shape, generator=generator, dtype=torch.float32, device="cpu")
        q, k = values.transpose(1, 2).split([queries, keys], dim=2)
        return [
            # The keys also serve as the values, and there is no mask.
            functools.partial(_attention, q, k, k, None, width**-0.5, is_causal),
            functools.partial(F.scaled_dot_product_attention, q, k, k, is_causal=is_causal),
        ]

    # The autotuner knows only matmuls, so describe one with the same number of multiplications.
    # Its imaginary weight has the format name "attention", and a density of 1 (nothing pruned).
    traits, shape = WeightTraits("attention", torch.float32, 1.0), (_TIMED_HEADS * keys, 2 * width)
    # The problem is the key of the cached timing, so `is_causal` keeps causal and non-causal
    # timings apart. `repacks` would mean that each call first converts a weight to a sparse format.
    problem = TuningProblem(is_causal, shape, traits, queries, repacks=False)
    with torch.autocast("cpu", enabled=False):
        return autotune(CPU, problem, kernels, candidates).kernel != DENSE  # DENSE is torch's.


def _additive_mask(mask: Any, fake: Tensor) -> Any:
    """Convert an attention mask to floats to add to the scores, as [batch, head, key, query].

    `mask` is an `fx.Proxy`, and `fake` is its fake tensor. Dimensions of size 1 are not expanded.
    """
    for _ in range(4 - fake.dim()):
        mask = aten.unsqueeze.default(mask, 0)
    if fake.dtype is torch.bool:
        zeros = aten.zeros_like.default(mask, dtype=torch.float32)
        mask = aten.masked_fill.Scalar(zeros, aten.logical_not.default(mask), -torch.inf)
    return aten.contiguous.default(aten.transpose.int(mask, 2, 3))
