"""Fuses two or three packed linears with the same input into one call, if their format allows.

Typical cases are the query, key and value projections, and the gate and up projections of an MLP.
For a quantized format, the fused call quantizes the shared input only once.

A *packed linear* is asp's op for a weight that is stored in a compact format. Its first argument is
the input. `format_of` returns the `PanelFormat` of a packed linear or convolution, and None for any
other node. The format's `linear` is its op for a single linear, and its `fusions` list the
fused ops that it offers: PAIR for two linears and TRIPLE for three.
"""

from __future__ import annotations

import operator

from torch import fx

from asp._compat.dynamo import example_value
from asp.compiler.fuse import can_move_past, format_of
from asp.formats.panels import PAIR, TRIPLE, PanelFormat
from asp.graph.matmuls import replace_node

_FUSION_BY_COUNT = {2: PAIR, 3: TRIPLE}


def fuse_qkv(graph: fx.Graph) -> None:
    """Replace each group of linears with one format and one input by a fused op."""
    groups: list[tuple[PanelFormat, list[fx.Node]]] = []
    # The groups that a later linear can still join, by format and input.
    open_groups: dict[object, list[fx.Node]] = {}
    for node in graph.nodes:
        format, output = format_of(node), example_value(node)  # `output` is a fake tensor.
        is_fusable = format and format.fusions and node.target is format.linear
        if not can_move_past(node):  # No linear may move up past, say, an in-place op.
            open_groups.clear()
        elif format and is_fusable and not output.requires_grad:
            group = open_groups.get(key := (format, node.args[0]), [])
            if _FUSION_BY_COUNT.get(len(group) + 1) in format.fusions and _can_run_early(node):
                group.append(node)
            else:
                open_groups[key] = [node]
                groups.append((format, open_groups[key]))
    for format, group in groups:
        if len(group) > 1:
            _fuse_group(graph, format, group)


def _can_run_early(linear: fx.Node) -> bool:
    """Return whether all arguments except the input are available from the start of the graph."""
    nodes = (argument for argument in linear.args[1:] if isinstance(argument, fx.Node))
    return all(node.op in ("placeholder", "get_attr") for node in nodes)


def _fuse_group(graph: fx.Graph, format: PanelFormat, group: list[fx.Node]) -> None:
    """Replace the linears by one call, at the position of the first of them."""
    first, op = group[0], format.fused_linears[_FUSION_BY_COUNT[len(group)]]
    # The later linears' weights and biases have to be defined before the fused call.
    for argument in (argument for node in group[1:] for argument in node.all_input_nodes):
        if argument > first:  # Nodes compare by their position in the graph.
            first.prepend(argument)
    with graph.inserting_before(first):
        arguments = (argument for node in group for argument in node.args[1:])
        call = graph.call_function(op, (first.args[0], *arguments))
        results = [graph.call_function(operator.getitem, (call, i)) for i in range(len(group))]
    for node, result in zip(group, results, strict=True):
        replace_node(node, result)
