"""Which dimensions of a model's tensors must be reordered together.

An axis is a node of a graph. It may be defined by others, to which its edges then lead: as the same
axis, as their product (heads × head size), or as their concatenation. Undefined axes can be
permuted, unless a path leads to them from `PINNED`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import networkx as nx
import torch
from torch import Tensor

Axis = int
PINNED, UNIT = 0, 1
PRODUCT, CONCATENATION = "product", "concatenation"


class Axes:
    def __init__(self) -> None:
        self._graph: nx.DiGraph[Axis] = nx.DiGraph()
        self._graph.add_nodes_from((PINNED, UNIT), size=1)
        self._same: dict[Axis, Axis] = {}
        self._parts: dict[Axis, tuple[str, list[Axis]]] = {}

    def new(self, size: int) -> Axis:
        if size == 1:
            return UNIT
        self._graph.add_node(axis := len(self._graph), size=size)
        return axis

    def size(self, axis: Axis) -> int:
        return int(self._graph.nodes[axis]["size"])

    def pin(self, axes: Iterable[Axis]) -> None:
        self._graph.add_edges_from((PINNED, axis) for axis in axes)

    def product(self, parts: Sequence[Axis]) -> Axis:
        parts = [part for part in parts if part != UNIT]
        if len(parts) <= 1:
            return parts[0] if parts else UNIT
        return self._define(self.new(math.prod(map(self.size, parts))), PRODUCT, parts)

    def concatenation(self, parts: Sequence[Axis]) -> Axis:
        if len(parts) == 1:
            return parts[0]
        return self._define(self.new(sum(map(self.size, parts))), CONCATENATION, list(parts))

    def unify(self, first: Axis, second: Axis) -> None:
        first, second = self._resolved(first), self._resolved(second)
        if first == second or UNIT in (first, second):  # a size of 1 is broadcast
            return
        if first in self._parts:
            first, second = second, first
        if self.size(first) != self.size(second) or self.size(first) == 0:
            return self.pin((first, second))
        if first not in self._parts:
            self._same[first] = second
            self._graph.add_edge(first, second)
            return
        (kind, ours), (other_kind, theirs) = self._parts[first], self._parts[second]
        if kind == other_kind == PRODUCT:
            theirs = self.regroup(theirs, list(map(self.size, ours)))
        elif kind != other_kind or list(map(self.size, ours)) != list(map(self.size, theirs)):
            return self.pin((first, second))
        for pair in zip(ours, theirs, strict=True):
            self.unify(*pair)

    def regroup(self, axes: Sequence[Axis], sizes: Sequence[int]) -> list[Axis]:
        """The axes of a tensor after a reshape. Where that cuts across them, all are pinned."""
        left, result = [factor for axis in axes for factor in self._factors(axis)], []
        for size in sizes:
            taken: list[Axis] = []
            while size > 1 and left:
                factor, *more = self._factors(left.pop(0))
                left[:0] = more
                if size % max(1, self.size(factor)) == 0 and self.size(factor):
                    taken.append(factor)
                    size //= self.size(factor)
                elif (
                    self.size(factor) % size == 0
                    and self.size(factor)
                    and factor not in self._parts
                ):
                    left.insert(
                        0,
                        self._define(
                            factor, PRODUCT, [self.new(size), self.new(self.size(factor) // size)]
                        ),
                    )
                else:
                    break
            if size != 1:
                pinned = list(map(self.new, sizes))
                self.pin([*axes, *pinned])
                return pinned
            result.append(self.product(taken))
        return result

    def free(self) -> set[Axis]:
        bound = nx.descendants(self._graph, PINNED) | {PINNED, UNIT, *self._same, *self._parts}
        return set(self._graph) - bound

    def leaves(self, axis: Axis) -> set[Axis]:
        below = nx.descendants(self._graph, axis) | {axis}
        return {each for each in below if each not in self._same and each not in self._parts}

    def index(self, axis: Axis, orders: Mapping[Axis, Tensor]) -> Tensor:
        """For each place along `axis`, the place that it comes from."""
        axis = self._resolved(axis)
        if axis not in self._parts:
            return orders[axis] if axis in orders else torch.arange(self.size(axis))
        kind, parts = self._parts[axis]
        index = torch.zeros(int(kind == PRODUCT), dtype=torch.int64)
        for part in parts:
            own = self.index(part, orders)
            index = (
                (index[:, None] * len(own) + own).flatten()
                if kind == PRODUCT
                else torch.cat([index, len(index) + own])
            )
        return index

    def runs(self, axis: Axis) -> list[tuple[Axis, int]]:
        """Each undefined axis whose entries lie side by side along `axis`, and where they start."""
        axis = self._resolved(axis)
        if axis not in self._parts:
            return [(axis, 0)]
        kind, parts = self._parts[axis]
        if kind == PRODUCT:
            starts = range(0, self.size(axis), self.size(parts[-1]))
            parts = parts[-1:] * len(starts)
        runs, start = [], 0
        for part in parts:
            runs += [(leaf, start + offset) for leaf, offset in self.runs(part)]
            start += self.size(part)
        return runs

    def _define(self, axis: Axis, kind: str, parts: list[Axis]) -> Axis:
        self._parts[axis] = (kind, parts)
        self._graph.add_edges_from((axis, part) for part in parts)
        return axis

    def _resolved(self, axis: Axis) -> Axis:
        while axis in self._same:
            axis = self._same[axis]
        return axis

    def _factors(self, axis: Axis) -> list[Axis]:
        axis = self._resolved(axis)
        kind, parts = self._parts.get(axis, ("", []))
        if kind == PRODUCT:
            return [factor for part in parts for factor in self._factors(part)]
        return [] if axis == UNIT else [axis]
