"""The weights of a graph, and the way from a node back to the weight that it is a view of.

Only Parameters are weights. Another input's zeros are chance, and nothing says when they change.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from asp._compat.dynamo import example_value
from asp._native import has_memory
from asp.graph.matmuls import CASTS, operation_name, written_nodes

_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")


class View(NamedTuple):
    """A part of a parameter, by its geometry alone: a graph may serve many instances of a class."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, tensor: Tensor) -> Tensor:
        offset = tensor.storage_offset() + self.offset
        return tensor.detach().as_strided(self.shape, self.strides, offset)

    def arranged(self, *dims: int | None) -> View:
        """These dimensions, in this order. None adds one of size 1."""
        shape = tuple(1 if dim is None else self.shape[dim] for dim in dims)
        strides = tuple(1 if dim is None else self.strides[dim] for dim in dims)
        return View(shape, strides, self.offset)

    @property
    def transposed(self) -> View:
        return self.arranged(1, 0, *range(2, len(self.shape)))


@dataclass(frozen=True, eq=False)
class GraphWeight:
    node: fx.Node  # an input or an attribute of the outermost graph
    parameter: Tensor


@dataclass(frozen=True, eq=False)
class Scope:
    """The outermost graph, or the body of an activation checkpoint in it."""

    module: fx.GraphModule
    weights: dict[fx.Node, GraphWeight]
    outer: tuple[Scope, fx.Node] | None = None  # and its node that calls this body

    def add_input(self, name: str) -> fx.Node:
        graph = self.module.graph
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            return graph.placeholder(name)

    def reach(self, outermost: fx.Node) -> fx.Node:
        """A node of the outermost graph, passed down into this one."""
        if self.outer is None:
            return outermost
        scope, call = self.outer
        call.args = (*call.args, scope.reach(outermost))
        return self.add_input(f"{outermost.name}_{len(call.args)}")


def scopes_of(module: fx.GraphModule, inputs: Sequence[Any]) -> list[Scope]:
    """`inputs` are the placeholders' values. A graph that holds its weights itself needs none."""
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
    for node in module.graph.find_nodes(op="get_attr"):
        values[node] = operator.attrgetter(str(node.target))(module)
    weights = {
        node: GraphWeight(node, value)
        for node, value in values.items()
        if isinstance(value, nn.Parameter) and value.dim() >= 2 and has_memory(value)
    }
    return list(_with_bodies(Scope(module, weights)))


def _with_bodies(scope: Scope) -> Iterator[Scope]:
    yield scope
    for node in filter(is_checkpoint, scope.module.graph.nodes):
        body: Any = scope.module.get_submodule(node.args[0].target)
        passed = zip(body.graph.find_nodes(op="placeholder"), node.args[1:], strict=False)
        weights = {inner: scope.weights[each] for inner, each in passed if each in scope.weights}
        yield from _with_bodies(Scope(body, weights, (scope, node)))


def is_checkpoint(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") in _CHECKPOINTS


def origin_of(node: fx.Node, scope: Scope) -> tuple[GraphWeight, View | None] | None:
    """The weight that `node` is a view or a cast of. No view, if the graph changes it."""
    source, is_view = node, True
    while source not in scope.weights:
        parent = source.args[0] if source.args else None
        if not isinstance(parent, fx.Node):
            return None
        if not aliases(source, parent):
            if operation_name(source) not in CASTS:
                return None
            is_view = False
        source = parent
    weight, fake, whole = scope.weights[source], example_value(node), example_value(source)
    is_view &= isinstance(fake, Tensor) and fake.dtype == weight.parameter.dtype
    if not is_view or is_written(source) or is_written(weight.node):
        return weight, None
    view = View(tuple(fake.shape), fake.stride(), fake.storage_offset() - whole.storage_offset())
    is_static = all(isinstance(each, int) for each in (*view.shape, *view.strides, view.offset))
    return weight, view if is_static else None


def aliases(node: fx.Node, parent: fx.Node) -> bool:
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
        node in written_nodes(user) or (aliases(user, node) and is_written(user))
        for user in node.users
    )
