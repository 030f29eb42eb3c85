"""Which parameters need the gradient of their pruned entries, because a policy reads it."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from asp.state import model_state

# For each decorated optimizer, oldest first: the name of its policy while that has such a need.
_readers: weakref.WeakKeyDictionary[Optimizer, Callable[[], str | None]] = (
    weakref.WeakKeyDictionary()
)


def register(optimizer: Optimizer, name: Callable[[], str | None]) -> None:
    _readers.pop(optimizer, None)
    _readers[optimizer] = name
    model_state.note_change()


def reader_of(parameter: Tensor) -> str | None:
    """The newest optimizer speaks, since one that was replaced may not be collected yet."""
    for optimizer, name in reversed(list(_readers.items())):
        if any(each is parameter for group in optimizer.param_groups for each in group["params"]):
            return name()
    return None
