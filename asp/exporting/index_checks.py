"""Checks indices before the compiled loops use them. A loop's own check would end the process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from asp._compat.dynamo import example_value
from asp.graph.matmuls import operation_name

_SCATTERS = ("gather", "scatter", "scatter_add", "scatter_reduce")  # (tensor, dim, indices, ...)
_SUBSCRIPTS = ("index", "index_put")  # (tensor, [indices or None], ...)


def check_indices(graph: fx.Graph, checked_indices: Any) -> None:
    """On Inductor's decomposed graph, where few ops are left that take indices."""
    nodes: list[Any] = list(graph.nodes)
    for node in nodes:
        name = operation_name(node).removesuffix("_")
        check = _checker(node, checked_indices)
        if name == "embedding":
            node.update_arg(1, check(node.args[1], 0, False))
        elif name in _SCATTERS:
            node.update_arg(2, check(node.args[2], node.args[1], False))
        elif name in _SUBSCRIPTS and all(map(_holds_places, subscripts := node.args[1])):
            by_dim = enumerate(subscripts)
            node.update_arg(1, [each and check(each, dim, True) for dim, each in by_dim])


def _holds_places(subscript: Any) -> bool:
    return subscript is None or example_value(subscript).dtype in (torch.int64, torch.int32)


def _checker(node: fx.Node, checked_indices: Any) -> Callable[[Any, Any, bool], fx.Node]:
    def check(indices: Any, dim: Any, wraps: bool) -> fx.Node:
        source: Any = node.args[0]
        fake: Tensor = example_value(source)
        size: Any = fake.shape[dim] if fake.dim() else 1
        with node.graph.inserting_before(node):
            if not isinstance(value := size, int):
                size = node.graph.call_function(torch.ops.aten.sym_size.int, (source, dim))
                size.meta["val"] = value
            checked = node.graph.call_function(checked_indices, (indices, size, wraps))
        with example_value(indices).fake_mode:
            checked.meta["val"] = checked_indices(example_value(indices), value, wraps)
        return checked

    return check
