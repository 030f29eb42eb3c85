"""Saves the contents of containers and tensors, and later restores them in place.

Calibration, which runs sample data through a model, uses a snapshot to undo what those forward
passes leave on the model, such as cached outputs and counters. Running them on a copy of the model
would not work: a user's hook or closure still writes to the original module, and the forward pass
may need to read that value back.

`Transaction`, which rolls back a failed change to a model, uses a snapshot to restore the modules'
attributes.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from asp._compat.modules import buffers_in
from asp._compat.tensors import write_count

# A larger buffer is assumed to be a constant table, not a counter or a statistic, and is not saved.
_MAX_SAVED_ENTRIES = 1 << 14


class Snapshot:
    """Shallow copies of some dicts, lists and sets, and the values of some tensors."""

    def __init__(self, containers: Iterable[Any], tensors: Iterable[Tensor] = ()) -> None:
        self._containers = [(container, copy.copy(container)) for container in containers]
        self._tensors = [(tensor, tensor.clone()) for tensor in tensors]
        # autograd's version counters, which show whether a tensor was written to in place.
        self._write_counts = [write_count(tensor) for tensor, _ in self._tensors]

    def restore(self) -> None:
        """Put back whatever has changed, including the order of items. It may be called again."""
        try:
            self._restore()
        except KeyboardInterrupt:
            self._restore()  # The interrupt may have left a container empty.
            raise

    def _restore(self) -> None:
        for container, contents in self._containers:
            # Unchanged containers are left alone, as some reject all writes (diffusers' configs).
            if not _have_same_objects(container, contents):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)
        for index, (tensor, values) in enumerate(self._tensors):
            if write_count(tensor) != self._write_counts[index]:
                with torch.no_grad():
                    tensor.resize_(values.shape).copy_(values)
                self._write_counts[index] = write_count(tensor)


def snapshot_modules(modules: Iterable[nn.Module]) -> Snapshot:
    """Save the modules' attributes and small buffers.

    A small buffer is any tensor attribute or buffer without a gradient that has at most
    `_MAX_SAVED_ENTRIES` entries. The contents of dict, list and set attributes are saved too.
    """
    containers, tensors = list[Any](), list[Tensor]()
    for module in modules:
        attributes = vars(module).values()
        containers += [vars(module), *(v for v in attributes if isinstance(v, (dict, list, set)))]
        tensors += filter(_is_small_buffer, (*attributes, *buffers_in(module).values()))
    return Snapshot(containers, tensors)


def _is_small_buffer(value: object) -> bool:
    return type(value) is Tensor and not value.requires_grad and value.numel() <= _MAX_SAVED_ENTRIES


def _have_same_objects(first: Any, second: Any) -> bool:
    """Compare two containers' items by identity, because `==` on tensors is elementwise."""
    if isinstance(first, dict) and not all(map(operator.is_, first.values(), second.values())):
        return False
    return len(first) == len(second) and all(map(operator.is_, first, second))
