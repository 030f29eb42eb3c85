"""Tracks which dimensions of a model's tensors must be reordered together.

Reordering channels lets an N:M mask keep larger weights, but must not change the model's outputs.

An *axis* is a set of channels with one order. For example, the outputs of one linear and the inputs
of the next are the same axis. An axis can be defined by other axes in three ways. It can be
*unified* with another one, which means that both have the same order. It can be their *product*, as
when [heads, head size] is flattened to one dimension. Or it can be their *concatenation*. The axes
in a product or concatenation are its *parts*. An axis without such a definition is a *leaf*. Only
leaves get a new order, and the orders of all other axes follow from those of the leaves.

A *pinned* axis must keep its order. All the axes that define a pinned axis must keep their orders
too. The axes are the nodes of a directed graph, with an edge from each axis to those that define
it, and from `PINNED` to each pinned axis.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import networkx as nx
import torch
from torch import Tensor

Axis = int  # The axis's node in the graph.
# Two special nodes. `PINNED` has an edge to each pinned axis. `UNIT` is the axis of every dimension
# of size 1, which has only one possible order.
PINNED, UNIT = 0, 1
PRODUCT, CONCATENATION = "product", "concatenation"


class Axes:
    """All axes of one model, and the relations between them."""

    def __init__(self) -> None:
        self._graph: nx.DiGraph[Axis] = nx.DiGraph()
        self._graph.add_nodes_from((PINNED, UNIT), size=1)
        # Maps a former leaf to the axis that it was unified with.
        self._same_as: dict[Axis, Axis] = {}
        # Maps a composite axis to its kind (PRODUCT or CONCATENATION) and its parts.
        self._parts: dict[Axis, tuple[str, list[Axis]]] = {}

    def new(self, size: int) -> Axis:
        """Return a new leaf."""
        if size == 1:
            return UNIT
        self._graph.add_node(axis := len(self._graph), size=size)
        return axis

    def size(self, axis: Axis) -> int:
        return int(self._graph.nodes[axis]["size"])

    def pin(self, axes: Iterable[Axis]) -> None:
        """Forbid reordering these axes."""
        self._graph.add_edges_from((PINNED, axis) for axis in axes)

    def product(self, parts: Sequence[Axis]) -> Axis:
        """Return the axis that results from flattening dimensions with these axes into one."""
        parts = [part for part in parts if part != UNIT]
        if len(parts) <= 1:
            return parts[0] if parts else UNIT
        return self._define(self.new(math.prod(map(self.size, parts))), PRODUCT, parts)

    def concatenation(self, parts: Sequence[Axis]) -> Axis:
        """Return the axis that results from concatenating dimensions with these axes."""
        if len(parts) == 1:
            return parts[0]
        return self._define(self.new(sum(map(self.size, parts))), CONCATENATION, list(parts))

    def unify(self, first: Axis, second: Axis) -> None:
        """Require both axes to have the same order. If their structures conflict, pin both."""
        first, second = self._resolve(first), self._resolve(second)
        if first == second or UNIT in (first, second):  # A dimension of size 1 is broadcast.
            return
        if first in self._parts:  # Swap, so that `first` is a leaf if either axis is one.
            first, second = second, first
        if self.size(first) != self.size(second) or self.size(first) == 0:
            return self.pin((first, second))
        if first not in self._parts:
            self._same_as[first] = second
            self._graph.add_edge(first, second)
            return
        (kind, parts), (other_kind, other_parts) = self._parts[first], self._parts[second]
        sizes = list(map(self.size, parts))
        if kind == other_kind == PRODUCT:
            other_parts = self.reshape(other_parts, sizes)
        elif kind != other_kind or sizes != list(map(self.size, other_parts)):
            return self.pin((first, second))
        for pair in zip(parts, other_parts, strict=True):
            self.unify(*pair)

    def reshape(self, axes: Sequence[Axis], shape: Sequence[int]) -> list[Axis]:
        """Return the axes of a tensor after it is reshaped from `axes` to `shape`.

        A leaf is split into a product where the new shape requires it. If the two shapes have no
        common factorisation, such as [4, 6] and [6, 4], all axes are pinned.
        """
        unused, result = [factor for axis in axes for factor in self._factors(axis)], []
        for missing in shape:  # The part of this dimension's size that `taken` does not cover yet.
            taken: list[Axis] = []
            while missing > 1 and unused:
                # The `_define` call below may have split this axis, so expand it again.
                unused[:1] = self._factors(unused[0])
                factor, size = unused[0], self.size(unused[0])
                if size and missing % size == 0:
                    taken.append(unused.pop(0))
                    missing //= size
                elif size and size % missing == 0 and factor not in self._parts:
                    self._define(factor, PRODUCT, [self.new(missing), self.new(size // missing)])
                else:
                    break
            if missing != 1:
                result = list(map(self.new, shape))
                self.pin([*axes, *result])
                return result
            result.append(self.product(taken))
        return result

    def free_leaves(self) -> set[Axis]:
        """Return the leaves that are not pinned, and so can be reordered."""
        pinned = nx.descendants(self._graph, PINNED) | {PINNED, UNIT}
        return set(self._graph).difference(pinned, self._same_as, self._parts)

    def leaves(self, axis: Axis) -> set[Axis]:
        """Return the leaves whose orders determine the order of `axis`."""
        return {axis, *nx.descendants(self._graph, axis)}.difference(self._same_as, self._parts)

    def indices(self, axis: Axis, orders: Mapping[Axis, Tensor]) -> Tensor:
        """Return the indices that reorder `axis`, given new orders for some of the leaves."""
        axis = self._resolve(axis)
        if axis not in self._parts:
            return orders[axis] if axis in orders else torch.arange(self.size(axis))
        kind, parts = self._parts[axis]
        indices, *others = (self.indices(part, orders) for part in parts)
        for other in others:
            if kind == PRODUCT:
                indices = (indices[:, None] * len(other) + other).flatten()
            else:
                indices = torch.cat([indices, len(indices) + other])
        return indices

    def segments(self, axis: Axis) -> list[tuple[Axis, int]]:
        """Split `axis` into contiguous segments of one leaf each, and return (leaf, start) pairs.

        For heads × head size, the result has the head-size axis once for each head.
        """
        axis = self._resolve(axis)
        if axis not in self._parts:
            return [(axis, 0)]
        kind, parts = self._parts[axis]
        if kind == PRODUCT:  # Only the last factor is contiguous, and it repeats.
            parts = [parts[-1] for _ in range(0, self.size(axis), self.size(parts[-1]))]
        segments, start = [], 0
        for part in parts:
            segments += [(leaf, start + offset) for leaf, offset in self.segments(part)]
            start += self.size(part)
        return segments

    def _define(self, axis: Axis, kind: str, parts: list[Axis]) -> Axis:
        """Record that `axis` is the product or concatenation of `parts`, and return it."""
        self._parts[axis] = (kind, parts)
        self._graph.add_edges_from((axis, part) for part in parts)
        return axis

    def _resolve(self, axis: Axis) -> Axis:
        """Return the axis that represents all those which were unified with `axis`."""
        while axis in self._same_as:
            axis = self._same_as[axis]
        return axis

    def _factors(self, axis: Axis) -> list[Axis]:
        """Expand nested products into a flat list of axes, without those of size 1."""
        axis = self._resolve(axis)
        kind, parts = self._parts.get(axis, ("", []))
        if kind == PRODUCT:
            return [factor for part in parts for factor in self._factors(part)]
        return [] if axis == UNIT else [axis]
