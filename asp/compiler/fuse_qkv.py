"""Fuse quantized linears that share an input into one call, which quantizes that input once."""

from __future__ import annotations

import operator

from torch import fx

from asp._compat.dynamo import example_value
from asp.compiler.fuse import can_pass, format_of
from asp.formats.panels import PAIR, TRIPLE
from asp.graph.matmuls import replace_node

_MOST = 3


def join_linears(graph: fx.Graph) -> None:
    groups: list[list[fx.Node]] = []
    joinable: dict[object, list[fx.Node]] = {}  # by op and input
    for node in graph.nodes:
        format, output = format_of(node), example_value(node)
        if not can_pass(node):
            joinable.clear()
        elif (
            format
            and PAIR in format.fusions
            and node.target is format.linear
            and not output.requires_grad
        ):
            group = joinable.get(key := (node.target, node.args[0]))
            if group and len(group) < _MOST and all(map(_is_given, node.args[1:])):
                group.append(node)
            else:
                joinable[key] = [node]
                groups.append(joinable[key])
    for group in groups:
        if len(group) > 1:
            _join(graph, group)


def _is_given(argument: object) -> bool:
    """Whether it is there from the graph's start, so that its linear can run sooner."""
    return not isinstance(argument, fx.Node) or argument.op in ("placeholder", "get_attr")


def _join(graph: fx.Graph, group: list[fx.Node]) -> None:
    first, format = group[0], format_of(group[0])
    assert format is not None
    for argument in (each for node in group[1:] for each in node.all_input_nodes):
        if argument > first:
            first.prepend(argument)
    op = format.fused_linears[PAIR if len(group) == 2 else TRIPLE]
    with graph.inserting_before(first):
        arguments = (each for node in group for each in node.args[1:])
        call = graph.call_function(op, (first.args[0], *arguments))
        results = [graph.call_function(operator.getitem, (call, at)) for at in range(len(group))]
    for node, result in zip(group, results, strict=True):
        replace_node(node, result)
