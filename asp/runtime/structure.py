"""Converts between a model's nested arguments or output and the flat tensors of its compiled code.

An *export* is the file in which `asp.export` saves a compiled model. It stores a JSON *description*
of each nested value, so that running it needs none of the model's own classes.
`asp.exporting.signature` writes the descriptions. Each has one of these forms:

    {"tensor": i}       the i-th of the flat tensors
    {"number": i}       a Python number, which the code returns as the i-th of the flat tensors
    {"constant": value} a value that was fixed when the model was exported
    {"tuple" or "list": [description, ...]}
    {"dict", "record" or "namedtuple": [[key, description], ...], "name": the name of its class}

A "record" was a dataclass in the original model, and `unflatten` turns it into a `Record`.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from asp._compat.pickles import keep_pickle_path

Description = dict[str, Any]
CONSTANT_TYPES = (type(None), bool, int, float, str)


@keep_pickle_path  # Users' pickles name this class, so its name and module must stay valid.
class Record(dict[str, Any]):
    """Stands in for a dataclass or a transformers output. Read it by attribute, key or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the output has no {name!r}, only {', '.join(self)}.")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def unflatten(description: Description, tensors: Sequence[Tensor]) -> Any:
    """Build the described value from the flat tensors."""
    kind, content = next(iter(description.items()))
    if kind in ("tensor", "number"):
        return tensors[content] if kind == "tensor" else tensors[content].item()
    if kind == "constant":
        return content
    if kind in ("tuple", "list"):
        items = [unflatten(item, tensors) for item in content]
        return items if kind == "list" else tuple(items)
    fields = {key: unflatten(field, tensors) for key, field in content}
    if kind == "namedtuple":
        return _namedtuple_class(description["name"], tuple(fields))(*fields.values())
    return Record(fields) if kind == "record" else fields


def flatten_argument(value: Any, description: Description, name: str) -> Iterator[Tensor]:
    """Yield the tensors in the argument called `name`, each with its values in contiguous memory.

    Raises if the argument's nesting or one of its constants differs from the description.
    """
    kind, content = next(iter(description.items()))
    if kind == "tensor":
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}.")
        if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
            raise ValueError(f"{name} must be a dense tensor on the CPU, not sparse or nested.")
        yield value.detach().resolve_neg().resolve_conj().contiguous()
    elif kind == "constant":
        if not isinstance(value, CONSTANT_TYPES) or value != content:
            got = repr(value) if isinstance(value, CONSTANT_TYPES) else f"a {type(value).__name__}"
            raise ValueError(f"{name} was fixed to {content!r} by the export, got {got}.")
    elif kind in ("tuple", "list", "namedtuple"):
        if not isinstance(value, (tuple, list)) or len(value) != len(content):
            raise TypeError(f"{name} must be a sequence of {len(content)} items, as when exported.")
        for index, entry in enumerate(content):
            item = entry[1] if kind == "namedtuple" else entry  # Skip the field's name.
            yield from flatten_argument(value[index], item, f"{name}[{index}]")
    else:  # A "dict" or a "record".
        fields, keys = exported_fields(value), [key for key, _ in content]
        if fields is None or fields.keys() != set(keys):
            raise TypeError(f"{name} must have the keys {keys}, as when exported.")
        for key, field in content:
            yield from flatten_argument(fields[key], field, f"{name}[{key!r}]")


def exported_fields(value: Any) -> Mapping[Any, Any] | None:
    """Return the items of a mapping or the fields of a dataclass, and None for any other value.

    This follows `torch.export`, which ignores a dataclass's attributes that are not fields.
    """
    if isinstance(value, Mapping):
        return value
    if not dataclasses.is_dataclass(value):
        return None
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


@functools.cache
def _namedtuple_class(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)
