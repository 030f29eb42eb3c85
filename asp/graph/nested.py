"""The tensors inside a model's inputs and outputs, also in containers that torch does not open."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import types
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from asp._compat.tensors import tree_leaves, tree_map


def tensors_in(output: Any, _outer: tuple[int, ...] = ()) -> list[Tensor]:
    found = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif id(leaf) not in _outer and (fields := fields_of(leaf)):  # it may name its owner
            found += tensors_in(list(fields.values()), (*_outer, id(leaf)))
    return found


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """What a mapping, a dataclass or a namespace holds; None for anything else."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if isinstance(value, type) or not dataclasses.is_dataclass(value):
        return None
    # With slots it has no __dict__, and without them it may hold more than its fields.
    names = [*(each.name for each in dataclasses.fields(value)), *getattr(value, "__dict__", ())]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def copied(value: Any, device: torch.device | None = None) -> Any:
    """Its containers too: some models put their results into the mapping that they were given."""
    twins: dict[int, Any] = {}  # of the containers being copied, for a part that names its owner

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device or leaf.device, copy=True)
        if id(leaf) in twins:
            return twins[id(leaf)]
        is_read_only = isinstance(leaf, Mapping) and not isinstance(leaf, MutableMapping)
        if is_read_only or (fields := fields_of(leaf)) is None:
            return _deep_copied(leaf)
        twin = twins[id(leaf)] = copy.copy(leaf)
        copies = {key: tree_map(copy_leaf, each) for key, each in fields.items()}
        if isinstance(twin, MutableMapping):
            twin.update(copies)
        else:
            for name, each in copies.items():
                object.__setattr__(twin, name, each)  # it may be frozen
        return twins.pop(id(leaf))

    return tree_map(copy_leaf, value)


def _deep_copied(value: Any) -> Any:
    """An object whose parts cannot be replaced; itself, if it holds no tensor or has no copy."""
    if not callable(value) and tensors_in(getattr(value, "__dict__", {})):
        with contextlib.suppress(TypeError, RuntimeError):  # it holds a lock, or a graph
            return copy.deepcopy(value)
    return value
