"""Trace a node of Dynamo's graph back to the real weight behind it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from asp.compiler.dynamo import example_value, is_held_by_module
from asp.graph.products import CASTS, mutates, operation_name
from asp.kernels.records import has_memory


@dataclass(frozen=True)
class Input:
    """An input of the outermost graph."""

    position: int
    placeholder: fx.Node
    tensor: Tensor

    @property
    def is_persistent(self) -> bool:
        """False for activations, whose zeros are chance."""
        return isinstance(self.tensor, nn.Parameter) or is_held_by_module(self.placeholder)


@dataclass(frozen=True)
class Origin:
    input: Input
    view: Tensor | None  # what the node will be at run time; None if the graph computes it


Inputs = dict[fx.Node, Input]


def graph_inputs(graph: fx.Graph, values: Sequence[Any]) -> Inputs:
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    return {
        node: Input(position, node, value)
        for position, (node, value) in enumerate(zip(placeholders, values, strict=True))
        if isinstance(value, Tensor) and value.dim() >= 2 and has_memory(value)
    }


def origin_of(node: fx.Node, inputs: Inputs) -> Origin | None:
    """The input that `node` is a view or a cast of."""
    source, is_view = node, True
    while source.op != "placeholder":
        parent = source.args[0] if source.args else None
        if not isinstance(parent, fx.Node):
            return None
        if not _aliases(source, parent):
            if operation_name(source) not in CASTS:
                return None
            is_view = False
        source = parent
    if source not in inputs:
        return None
    tensor, fake = inputs[source].tensor, example_value(node)
    if not is_view or is_written(source):
        return Origin(inputs[source], None)
    if node is source:
        return Origin(inputs[source], tensor)
    if not isinstance(fake, Tensor) or fake.dtype != tensor.dtype:
        return Origin(inputs[source], None)
    geometry = (*fake.shape, *fake.stride(), fake.storage_offset())
    if not all(isinstance(number, int) for number in geometry):
        return Origin(inputs[source], None)
    return Origin(
        inputs[source], tensor.detach().as_strided(fake.shape, fake.stride(), fake.storage_offset())
    )


def _aliases(node: fx.Node, parent: fx.Node) -> bool:
    own, parents = _storage(node), _storage(parent)
    return own is not None and own is parents


def _storage(node: fx.Node) -> object:
    value = example_value(node)
    if isinstance(value, (tuple, list)) and value:  # the parts of a split
        value = value[0]
    try:
        return value.untyped_storage() if isinstance(value, Tensor) else None
    except RuntimeError:  # sparse layouts and functorch's wrappers have none
        return None


def is_written(node: fx.Node) -> bool:
    return any(
        (mutates(user) and user.args[:1] == (node,)) or (_aliases(user, node) and is_written(user))
        for user in node.users
    )


def placeholder_of(view: fx.Node) -> fx.Node | None:
    """The graph input behind a node that `origin_of` accepted; None if it is that input."""
    source: Any = view
    while source.op != "placeholder":
        source = source.args[0]
    return None if source is view else source
