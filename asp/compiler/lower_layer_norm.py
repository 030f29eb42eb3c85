"""Replaces `layer_norm` by asp's float32 CPU kernel, which is faster than Inductor's loop.

This compiler pass runs only on graphs with quantized linears, where the difference is noticeable.

`example_value` returns a node's fake tensor. `size_hint` returns the value of a size in the call
that is being compiled, or None if the size depends on tensor values.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from asp import _native
from asp._compat.dynamo import example_value, size_hint
from asp.graph.matmuls import named_arguments, operation_name, replace_node

_layer_norm = _native.op("layer_norm")
_ARGUMENTS = ("input", "normalized_shape", "weight", "bias", "eps")
_MIN_ELEMENTS = 1 << 14  # For a smaller input, calling an op costs more than the kernel saves.


def lower_layer_norm(graph: fx.Graph) -> None:
    """Replace the graph's layer norms over the last dimension by asp's op."""
    for node in list(graph.nodes):
        if operation_name(node) != "layer_norm":
            continue
        named: Any = {"eps": 1e-5, **named_arguments(_ARGUMENTS, node.args, node.kwargs)}
        if _is_supported(node, named):
            arguments = named["input"], named.get("weight"), named.get("bias"), float(named["eps"])
            with graph.inserting_before(node):
                replace_node(node, graph.call_function(_layer_norm, arguments))


def _is_supported(node: fx.Node, named: dict[str, Any]) -> bool:
    """Return whether the kernel suits the node, whose arguments `named` holds by name."""
    output, shape = example_value(node), named["normalized_shape"]
    return (
        isinstance(named["eps"], (int, float))
        and isinstance(shape, (tuple, list))
        and len(shape) == 1
        and not (output.requires_grad or output.is_nested)
        and all(
            x.is_cpu and x.dtype is torch.float32 and x.is_contiguous()
            for x in (example_value(named["input"]), output)
        )
        and (size_hint(output.numel()) or 0) >= _MIN_ELEMENTS
    )
