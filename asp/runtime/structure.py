"""How a model's inputs and outputs nest, as JSON, so that serving needs none of its classes.

A description is {"tensor": its place among the flat tensors}, {"constant": value},
{"tuple" or "list": [descriptions]}, or {"dict", "record" or "namedtuple": [[key, description]]}.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

Description = dict[str, Any]
_PLAIN = (type(None), bool, int, float, str)


class Record(dict[str, Any]):
    """Stands for a dataclass or a transformers output: read it by attribute, key or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the output has no {name!r}, only {', '.join(self)}.")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def describe(value: Any, leaf: Callable[[Any], Description]) -> Description:
    """`leaf` meets the leaves in the order in which torch flattens them."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        kind, items = "namedtuple", list(zip(value._fields, value, strict=True))
    elif isinstance(value, (tuple, list)):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return {kind: [describe(each, leaf) for each in value]}
    elif (fields := _fields(value)) is not None:
        kind, items = "record" if dataclasses.is_dataclass(value) else "dict", list(fields.items())
    elif isinstance(value, (Tensor, *_PLAIN)):
        return leaf(value)
    else:
        raise TypeError(
            f"an exported model takes and gives tensors, numbers and strings, in tuples, lists, "
            f"dicts and dataclasses, but this one has a {type(value).__name__}."
        )
    if odd := [key for key, _ in items if not isinstance(key, _PLAIN)]:
        raise TypeError(f"an exported model's dicts have strings or numbers as keys, not {odd[0]}.")
    return {
        kind: [[key, describe(each, leaf)] for key, each in items],
        "name": type(value).__name__,
    }


def build(description: Description, tensors: Sequence[Tensor]) -> Any:
    kind, content = next(iter(description.items()))
    if kind in ("tensor", "number"):
        return tensors[content] if kind == "tensor" else tensors[content].item()
    if kind == "constant":
        return content
    if kind in ("tuple", "list"):
        parts = [build(each, tensors) for each in content]
        return parts if kind == "list" else tuple(parts)
    fields = {key: build(each, tensors) for key, each in content}
    if kind == "namedtuple":
        return _namedtuple(description["name"], tuple(fields))(*fields.values())
    return Record(fields) if kind == "record" else fields


def tensors_in(value: Any, description: Description, name: str) -> Iterator[tuple[str, Tensor]]:
    """Each with its name. Raises where `value` nests otherwise, or has another constant."""
    kind, content = next(iter(description.items()))
    if kind == "tensor":
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}.")
        yield name, value
    elif kind == "constant":
        if not isinstance(value, _PLAIN) or value != content:
            shown = repr(value) if isinstance(value, _PLAIN) else f"a {type(value).__name__}"
            raise ValueError(f"{name} was fixed to {content!r} by the export, got {shown}.")
    elif kind in ("tuple", "list", "namedtuple"):
        if not isinstance(value, (tuple, list)) or len(value) != len(content):
            raise TypeError(f"{name} must be a sequence of {len(content)}, as in the export.")
        for at, (part, each) in enumerate(zip(value, content, strict=True)):
            yield from tensors_in(part, each[1] if kind == "namedtuple" else each, f"{name}[{at}]")
    else:
        fields, keys = _fields(value), [key for key, _ in content]
        if fields is None or fields.keys() != set(keys):
            raise TypeError(f"{name} must have the keys {keys}, as in the export.")
        for key, each in content:
            yield from tensors_in(fields[key], each, f"{name}[{key!r}]")


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Only what `torch.export` flattens, so no namespace, and no attribute that is not a field."""
    if isinstance(value, Mapping):
        return value
    if not dataclasses.is_dataclass(value):
        return None
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}


@functools.cache
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)
