"""Communication among all the processes (*ranks*) of a job that `torchrun` has started.

Every function also works in a single process. One marked "collective" must be called on every rank.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def has_peers() -> bool:
    """Return whether this process is one of several ranks of a distributed job."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank_and_count() -> tuple[int, int]:
    """Return this process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if has_peers() else (0, 1)


def from_every_process(value: Value) -> list[Value]:
    """Return every rank's `value`, in the order of the ranks. Collective."""
    if not has_peers():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def from_first_process(value: Value) -> Value:
    """Return rank 0's `value`. Collective."""
    box = [value]
    if has_peers():
        dist.broadcast_object_list(box, src=0)
    return box[0]


def on_first_process(function: Callable[[], Value]) -> Value:
    """Call `function` on rank 0 only. Every rank returns its result or raises. Collective."""
    outcome: tuple[Any, Exception | None] = None, None
    if rank_and_count()[0] == 0:
        try:
            outcome = function(), None
        except Exception as error:
            from_first_process((None, RuntimeError(f"rank 0 failed: {error}")))
            raise
    result, failure = from_first_process(outcome)
    if failure is not None:
        raise failure
    return result  # type: ignore[no-any-return]
