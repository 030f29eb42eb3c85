"""Which kernel last ran each weight, and why, for the summary.

A compiled graph enters its weights once. After that it only updates its one `Call`, however many
weights it has.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from asp._compat.dynamo import recompile_limit_hits
from asp.state.versions import REPACKED, is_unwatchable

DENSE = "dense"
OUTPUT, INPUT_GRADIENT, WEIGHT_GRADIENT = "output", "input gradient", "weight gradient"
STACKED_EXPERTS = "stacked experts run sparse only after asp.pack or asp.quantize"
FOREIGN = "another library has quantized it. For sparse int8, use asp.quantize instead"
LIMIT = "torch's recompile limit is exceeded"
Decision = TypeVar("Decision")
clock = itertools.count(1)


class Run(NamedTuple):
    kernel: str
    reason: str


NOT_SPARSE = Run(DENSE, "the weight is not sparse")


@dataclass(slots=True)
class Caller:
    """A model or function that went through `asp.compile`."""

    started_at: int = 0  # its last call


@dataclass(slots=True)
class Call:
    """The last time that one graph ran with one set of weights."""

    at: int = 0
    sizes: Sequence[int] = ()  # of the graph's dynamic dimensions
    caller: Caller | None = None
    limit_hits: int | None = None  # when the graph was compiled; None outside a graph


class Entry(NamedTuple):
    call: Call
    runs: Sequence[Run]  # by token bucket
    count_tokens: Callable[[Sequence[int]], int] = lambda sizes: 1


current_caller: Caller | None = None
_callers: weakref.WeakKeyDictionary[Any, Caller] = weakref.WeakKeyDictionary()
_entries = WeakIdKeyDictionary()  # weight -> (role, source) -> Entry


def bucket_of(tokens: int) -> int:
    """Token counts share a decision up to the next power of two, which bounds the timings."""
    return max(tokens - 1, 0).bit_length()


def decision_for(tokens: int, by_bucket: Sequence[Decision]) -> Decision:
    """The last one serves all larger counts, so a graph with static shapes has only one."""
    return by_bucket[min(bucket_of(tokens), len(by_bucket) - 1)]


def enter(weight: Tensor, role: str, source: Hashable, entry: Entry) -> None:
    _entries.setdefault(weight, {})[role, source] = entry


def note(weight: Tensor, role: str, run: Run) -> None:
    enter(weight, role, None, Entry(Call(next(clock)), [run]))


def forget(weight: Tensor) -> None:
    _entries.pop(weight, None)


def last_run(weight: Tensor, role: str = OUTPUT) -> Run | None:
    own = [
        each for key, each in _entries.get(weight, {}).items() if key[0] == role and each.call.at
    ]
    if not own:
        return None
    call, by_bucket, count_tokens = max(own, key=lambda entry: entry.call.at)
    run = decision_for(count_tokens(call.sizes), by_bucket)
    if run.kernel != DENSE and call.limit_hits is not None and is_unwatchable(weight):
        run = run._replace(reason=f"{run.reason}; {REPACKED}")
    if call.limit_hits is None or call.limit_hits >= recompile_limit_hits():
        return run
    if call.caller is None:
        return run._replace(reason=f"{run.reason}; {LIMIT} since, so calls may run uncompiled")
    if call.caller.started_at > call.at:
        return Run(DENSE, f"its last call was not compiled: {LIMIT}")
    return run


def timed(function: Callable[..., Any], owner: object) -> Callable[..., Any]:
    """`function`, noting when it starts: past its limit, Dynamo runs code without telling asp."""
    try:
        caller = _callers.setdefault(owner, Caller())
    except TypeError:  # it cannot be hashed, or weakly referred to
        caller = Caller()

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        global current_caller
        caller.started_at, outer, current_caller = next(clock), current_caller, caller
        try:
            return function(*args, **kwargs)
        finally:
            current_caller = outer

    return call


def has_run_compiled(model: nn.Module) -> bool:
    """Or a part of it."""
    calls = (call for each in model.parameters() for call, *_ in _entries.get(each, {}).values())
    return any(call.at and call.limit_hits is not None for call in calls) or any(
        _callers.get(module, Caller()).started_at for module in model.modules()
    )
