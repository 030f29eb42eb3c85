"""Undo what a forward pass leaves on its modules, so that each pass starts alike.

A stand-in would not do: a hook or a closure writes to the module that it was made for.
"""

from __future__ import annotations

import copy
import operator
from typing import Any

import torch
from torch import Tensor, nn

from asp._compat.modules import buffers_in
from asp._compat.tensors import write_count

_LARGEST_COPIED = 1 << 14  # entries; larger tensors are tables, and not counters or statistics


class ModuleState:
    def __init__(self, module: nn.Module) -> None:
        values = vars(module).values()
        containers = [vars(module), *(v for v in values if isinstance(v, (dict, list, set)))]
        self._containers: list[tuple[Any, Any]] = [(each, copy.copy(each)) for each in containers]
        self._tensors = [
            [each, each.clone(), write_count(each)]
            for each in (*values, *buffers_in(module).values())
            if type(each) is Tensor and not each.requires_grad and each.numel() <= _LARGEST_COPIED
        ]

    def restore(self) -> None:
        try:
            self._restore()
        except KeyboardInterrupt:
            self._restore()  # the interrupt may have left a container empty
            raise

    def _restore(self) -> None:
        for container, contents in self._containers:
            # Some refuse every write, such as diffusers' configs.
            if not _hold_the_same(container, contents):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)
        saved: Any
        for saved in self._tensors:
            tensor, values, count = saved
            if write_count(tensor) != count:
                with torch.no_grad():
                    tensor.resize_(values.shape).copy_(values)
                saved[2] = write_count(tensor)


def _hold_the_same(one: Any, other: Any) -> bool:
    """The same objects, as `==` on tensors gives no answer."""
    if len(one) != len(other):
        return False
    if isinstance(one, dict) and not all(map(operator.is_, one.values(), other.values())):
        return False
    return all(map(operator.is_, one, other))
