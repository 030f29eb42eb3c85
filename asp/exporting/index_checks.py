"""Adds checks of index tensors to a graph that `asp.export` compiles ahead of time.

Inductor checks indices inside its parallel loops, where a failure terminates the process. A check
ahead of the loop raises an ordinary error instead.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from asp._compat.dynamo import example_value
from asp.graph.matmuls import operation_name

aten = torch.ops.aten
# These ops take (tensor, dim, indices, ...).
_GATHER_AND_SCATTER = ("gather", "scatter", "scatter_add", "scatter_reduce")
# These ops take (tensor, [indices or None for each dimension], ...).
_ADVANCED_INDEXING = ("index", "index_put")


def check_indices(graph: fx.Graph, check_op: Any) -> None:
    """Pass every index tensor through `check_op`, which raises if an index is out of range.

    The graph must have been decomposed by Inductor, which leaves only a few ops that take indices.
    `check_op(indices, size, allow_negative)` returns the indices.
    """

    def checked(node: Any, indices: fx.Node, dim: int, allow_negative: bool = False) -> fx.Node:
        """Insert a check of `indices` against dimension `dim` of the tensor that `node` indexes."""
        # `example_value` returns the fake tensor that stood for a node's result in tracing.
        indexed, fake_indices = example_value(node.args[0]), example_value(indices)
        size = size_argument = indexed.shape[dim] if indexed.dim() else 1
        with graph.inserting_before(node):
            if not isinstance(size, int):  # The size is dynamic, so read it at run time.
                size_argument = graph.call_function(aten.sym_size.int, (node.args[0], dim))
                size_argument.meta["val"] = size
            check = graph.call_function(check_op, (indices, size_argument, allow_negative))
        with fake_indices.fake_mode:
            check.meta["val"] = check_op(fake_indices, size, allow_negative)
        return check

    for node in list[Any](graph.nodes):
        name = operation_name(node).removesuffix("_")  # In-place variants count too.
        if name == "embedding":
            node.update_arg(1, checked(node, node.args[1], dim=0))
        elif name in _GATHER_AND_SCATTER:
            node.update_arg(2, checked(node, node.args[2], node.args[1]))
        elif name in _ADVANCED_INDEXING and not any(map(_is_mask, node.args[1])):
            # An index of None stays None. The True allows negative indices, as subscripts do.
            by_dim = enumerate(node.args[1])
            node.update_arg(1, [index and checked(node, index, dim, True) for dim, index in by_dim])


def _is_mask(index: fx.Node | None) -> bool:
    """Return whether a subscript is a boolean mask, which cannot be out of range."""
    return index is not None and example_value(index).dtype not in (torch.int64, torch.int32)
