"""Finds the weights of a graph, and traces a node back to the weight that it is a view of.

Only an `nn.Parameter` counts as a weight. The zeros of any other tensor may be there by chance, and
may be gone in the next call.

`example_value` returns the fake tensor that tracing recorded for a node. A *body* is the subgraph
that an activation checkpoint runs.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from asp._compat.dynamo import example_value
from asp._native import is_plain_tensor
from asp.graph.matmuls import CASTS, operation_name, written_nodes

_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")


class View(NamedTuple):
    """Describes a strided view of a parameter.

    It holds no tensor, so it applies to each of the models that share a compiled graph.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # Relative to the parameter's own storage offset.

    def of(self, tensor: Tensor) -> Tensor:
        """Return this view of a parameter, or of another tensor with the same strides."""
        offset = tensor.storage_offset() + self.offset
        return tensor.detach().as_strided(self.shape, self.strides, offset)

    def with_dims(self, *dims: int | None) -> View:
        """Return a view of the given dimensions in the given order. None adds one of size 1."""
        shape = tuple(1 if dim is None else self.shape[dim] for dim in dims)
        strides = tuple(1 if dim is None else self.strides[dim] for dim in dims)
        return View(shape, strides, self.offset)

    @property
    def transposed(self) -> View:
        """The view with its first two dimensions swapped."""
        return self.with_dims(1, 0, *range(2, len(self.shape)))


@dataclass(frozen=True, eq=False)
class GraphWeight:
    """A parameter, and the input or attribute node of the outermost graph that stands for it."""

    node: fx.Node
    parameter: Tensor


@dataclass(frozen=True, eq=False)
class Scope:
    """A graph that asp's compiler rewrites: the outermost one, or a checkpoint's body."""

    module: fx.GraphModule
    weights: dict[fx.Node, GraphWeight]  # The keys are nodes of this scope's graph.
    inputs: dict[fx.Node, Any]  # The real values of the placeholders. Empty for a body.
    outer: tuple[Scope, fx.Node] | None = None  # The enclosing scope, and its node that calls this.

    def add_input(self, name: str) -> fx.Node:
        """Append a placeholder to the graph's inputs."""
        graph = self.module.graph
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            return graph.placeholder(name)

    def pass_in(self, outermost_node: fx.Node) -> fx.Node:
        """Pass a node of the outermost graph down to this graph, and return its node here."""
        if self.outer is None:
            return outermost_node
        scope, call = self.outer
        call.args = (*call.args, scope.pass_in(outermost_node))
        return self.add_input(f"{outermost_node.name}_{len(call.args)}")


def scopes_of(module: fx.GraphModule, inputs: Sequence[Any]) -> list[Scope]:
    """Return the outermost scope and all nested ones. `inputs` are the placeholders' values."""
    input_values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
    # A plain tensor is strided, and is not a subclass such as a DTensor or a quantized tensor.
    weights = {
        node: GraphWeight(node, value)
        for node, value in (input_values | attribute_values(module)).items()
        if isinstance(value, nn.Parameter) and value.dim() >= 2 and is_plain_tensor(value)
    }
    return list(_with_nested_scopes(Scope(module, weights, input_values)))


def attribute_values(module: fx.GraphModule) -> dict[fx.Node, Any]:
    """Return the parameter, buffer or subgraph that each `get_attr` node of the graph reads."""
    nodes = module.graph.find_nodes(op="get_attr")
    return {node: operator.attrgetter(str(node.target))(module) for node in nodes}


def _with_nested_scopes(scope: Scope) -> Iterator[Scope]:
    """Yield `scope`, and then the scope of each checkpoint's body inside it, recursively."""
    yield scope
    for node in filter(is_checkpoint, scope.module.graph.nodes):
        # A checkpoint's arguments are its body, followed by the body's inputs.
        body: Any = scope.module.get_submodule(node.args[0].target)
        passed = zip(body.graph.find_nodes(op="placeholder"), node.args[1:], strict=False)
        weights = {inner: scope.weights[outer] for inner, outer in passed if outer in scope.weights}
        yield from _with_nested_scopes(Scope(body, weights, {}, (scope, node)))


def is_checkpoint(node: fx.Node) -> bool:
    """Return whether `node` runs a subgraph under activation checkpointing."""
    return getattr(node.target, "__name__", "") in _CHECKPOINTS


def origin_of(node: fx.Node, scope: Scope) -> tuple[GraphWeight, View | None] | None:
    """Return (weight, view) if `node` is a view or a cast of a weight, and otherwise None.

    `view` describes `node` as a view of that weight. `view` is None if the graph copies, casts or
    modifies the weight, or if the shape of `node` is dynamic.
    """
    source, is_view = node, True
    while source not in scope.weights:
        parent = source.args[0] if source.args else None
        if not isinstance(parent, fx.Node):
            return None
        if not shares_storage(source, parent):
            if operation_name(source) not in CASTS:
                return None
            is_view = False
        source = parent
    weight, fake, whole = scope.weights[source], example_value(node), example_value(source)
    is_view &= isinstance(fake, Tensor) and fake.dtype == weight.parameter.dtype
    if not is_view or is_written(source) or is_written(weight.node):
        return weight, None
    view = View(tuple(fake.shape), fake.stride(), fake.storage_offset() - whole.storage_offset())
    is_static = all(isinstance(size, int) for size in (*view.shape, *view.strides, view.offset))
    return weight, view if is_static else None


def first_output(node: fx.Node) -> Any:
    """Return the fake tensor of the node's result, or of its first result if it has several."""
    value = example_value(node)
    return value[0] if isinstance(value, (tuple, list)) and value else value


def shares_storage(node: fx.Node, other: fx.Node) -> bool:
    """Return whether the two nodes' results are views of the same memory."""
    storage = _storage(node)
    return storage is not None and storage is _storage(other)


def _storage(node: fx.Node) -> object:
    """Return the storage of the node's fake tensor, or None if it has none."""
    value = first_output(node)  # The parts of a split all share one storage.
    try:
        return value.untyped_storage() if isinstance(value, Tensor) else None
    except RuntimeError:  # Sparse layouts and the wrappers of torch.func have no storage.
        return None


def is_written(node: fx.Node) -> bool:
    """Return whether the graph modifies the node's tensor in place, directly or through a view."""
    return any(
        node in written_nodes(user) or (shares_storage(user, node) and is_written(user))
        for user in node.users
    )
