"""Finds and copies the tensors in a model's nested inputs and outputs.

torch's pytree functions open only the container types that are registered with them. The functions
here also open any mapping, dataclass or `SimpleNamespace`, and tolerate reference cycles.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from asp._compat.tensors import tree_leaves, tree_map

Nested = TypeVar("Nested")


def tensors_in(value: object) -> list[Tensor]:
    """Return all the tensors in `value`, at any depth, in order."""
    return [tensor for _, tensor in named_tensors(value)]


def named_tensors(
    value: object, name: Any = None, _parent_ids: tuple[int, ...] = ()
) -> Iterator[tuple[Any, Tensor]]:
    """Yield each tensor in `value` with the key or field name that directly holds it, or None.

    `name` is the name of `value` itself, and is used if `value` is a tensor.
    """
    if isinstance(value, Tensor):
        yield name, value
    elif id(value) not in _parent_ids:
        for key, child in _children(value):
            yield from named_tensors(child, key, (*_parent_ids, id(value)))


def _children(value: object) -> Iterable[tuple[Any, object]]:
    """Return the (name, item) pairs directly inside `value`. An unnamed item has the name None."""
    if (fields := _fields_of(value)) is not None:
        return fields.items()
    if isinstance(value, (tuple, list)):
        return itertools.zip_longest(getattr(value, "_fields", ()), value)
    # This opens the types registered with pytree. Any other value is its own only leaf.
    return [(None, leaf) for leaf in tree_leaves(value) if leaf is not value]


def _fields_of(value: object) -> Mapping[Any, Any] | None:
    """Return the contents of a mapping, dataclass or namespace by name; None for other values."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if isinstance(value, type) or not dataclasses.is_dataclass(value):
        return None
    # A dataclass with `__slots__` has no `__dict__`. Any other dataclass may have attributes that
    # are not fields, so both sources are read.
    names = [*(field.name for field in dataclasses.fields(value)), *getattr(value, "__dict__", ())]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def copy_nested(value: Nested, device: torch.device | None = None) -> Nested:
    """Return a copy of `value` whose tensors are detached copies, on `device` if one is given.

    The containers are copied too, because some models write results into their input mapping.
    """
    in_progress: dict[int, Any] = {}  # Unfinished copies by the original's id, to close cycles.

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device or leaf.device, copy=True)
        if id(leaf) in in_progress:
            return in_progress[id(leaf)]
        is_read_only = isinstance(leaf, Mapping) and not isinstance(leaf, MutableMapping)
        if is_read_only or (fields := _fields_of(leaf)) is None:
            return _copy_opaque(leaf)
        duplicate = in_progress[id(leaf)] = copy.copy(leaf)
        copies = {key: tree_map(copy_leaf, child) for key, child in fields.items()}
        if isinstance(duplicate, MutableMapping):
            duplicate.update(copies)
        else:
            for name, child in copies.items():
                object.__setattr__(duplicate, name, child)  # The dataclass may be frozen.
        return in_progress.pop(id(leaf))

    return tree_map(copy_leaf, value)  # type: ignore[no-any-return]


def _copy_opaque(value: object) -> object:
    """Deep-copy an object of unknown structure if it holds tensors and can be copied."""
    if not callable(value) and tensors_in(getattr(value, "__dict__", {})):
        # Locks, and tensors that are part of an autograd graph, cannot be deep-copied.
        with contextlib.suppress(TypeError, RuntimeError):
            return copy.deepcopy(value)
    return value
