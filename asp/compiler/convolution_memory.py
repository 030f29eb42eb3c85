"""A pass of asp's compiler that arranges the memory of the tensors between packed convolutions.

A *packed convolution* is asp's op for a weight that is stored in a compact format. Its kernels are
fastest in the channels-last memory format, and some weight formats work in no other. The op takes
an optional *residual*, which it adds to its result. Its argument `channels_last` selects the memory
format of that result.

`format_of` returns the weight format of a packed convolution, or None if the op chooses its kernel
on each call.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from asp.compiler.fuse import arguments_of, format_of, update_arguments

_contiguous = torch.ops.aten.contiguous.default
_CHANNELS_LAST: Any = {"memory_format": torch.channels_last}


def arrange_memory(graph: fx.Graph, convolutions: set[fx.Node]) -> None:
    """Choose the memory formats of these convolutions, and let them overwrite spent residuals."""
    for node in sorted(convolutions):  # Nodes sort by their position in the graph.
        residual, feeds_convolutions = arguments_of(node)["residual"], convolutions >= {*node.users}
        if _needs_channels_last(node):
            _convert_explicitly(node, convolutions)
        elif feeds_convolutions and (residual is None or _is_channels_last(residual, convolutions)):
            update_arguments(node, channels_last=True)
    # Decide for all nodes first, because overwriting a residual changes that residual's users.
    in_place_ops = {node: _in_place_op(node, convolutions) for node in sorted(convolutions)}
    for node, op in in_place_ops.items():
        if op is not None:
            node.replace_all_uses_with(arguments_of(node)["residual"])
            node.target, node.meta = op, {}


def _needs_channels_last(node: fx.Node) -> bool:
    format = format_of(node)
    return format is not None and format.needs_channels_last


def _is_channels_last(node: fx.Node, convolutions: set[fx.Node]) -> bool:
    """Return whether `node` is a packed convolution with a channels-last result."""
    return node in convolutions and arguments_of(node)["channels_last"]


def _convert_explicitly(node: fx.Node, convolutions: set[fx.Node]) -> None:
    """Make the convolution channels-last, with nodes for the conversions that this takes.

    The op would convert its operands and its result itself. Explicit nodes are cheaper, because
    Inductor can fuse them into the neighbouring ops.
    """
    graph, named = node.graph, arguments_of(node)
    for name in ("x", "residual"):
        if (source := named[name]) is not None and not _is_channels_last(source, convolutions):
            with graph.inserting_before(node):
                converted = graph.call_function(_contiguous, (source,), _CHANNELS_LAST)
            update_arguments(node, **{name: converted})
    if not named["channels_last"] and not convolutions >= {*node.users}:
        with graph.inserting_after(node):
            restored = graph.call_function(_contiguous, (node,))
        restored.meta = dict(node.meta)
        node.replace_all_uses_with(restored, lambda user: user is not restored)
    update_arguments(node, channels_last=True)


def _in_place_op(node: fx.Node, convolutions: set[fx.Node]) -> Any:
    """Return an op that overwrites the convolution's residual, or None if that is not possible.

    Overwriting saves an allocation and a pass over memory, but nothing may read the residual later.
    """
    named, format = arguments_of(node), format_of(node)
    residual = named["residual"]
    # A convolution's result is a new tensor, and the convolutions that read it make no views of it.
    is_spent = (
        _is_channels_last(residual, convolutions)
        and convolutions >= {*residual.users}
        and max(residual.users) is node
        and residual is not named["x"]
    )
    return format.convolution_in_place if format and is_spent else None
