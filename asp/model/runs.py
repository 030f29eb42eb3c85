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
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from asp._compat.dynamo import recompile_limit_hits

DENSE = "dense"
OUTPUT, INPUT_GRADIENT, WEIGHT_GRADIENT = "output", "input gradient", "weight gradient"
STACKED_EXPERTS = "no sparse kernel for stacked experts"
_LIMIT = "torch's recompile limit is exceeded"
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


current_caller: Caller | None = None
_callers: weakref.WeakKeyDictionary[Any, Caller] = weakref.WeakKeyDictionary()
_entries = WeakIdKeyDictionary()  # weight -> (role, source) -> (Call, its sizes -> Run)


def enter(
    weight: Tensor, role: str, source: Hashable, call: Call, run: Callable[[Sequence[int]], Run]
) -> None:
    _entries.setdefault(weight, {})[role, source] = (call, run)


def note(weight: Tensor, role: str, run: Run) -> None:
    enter(weight, role, None, Call(next(clock)), lambda sizes: run)


def forget(weight: Tensor) -> None:
    _entries.pop(weight, None)


def last_run(weight: Tensor, role: str = OUTPUT) -> Run | None:
    own = [entry for key, entry in _entries.get(weight, {}).items() if key[0] == role]
    call, run_for = max(own, key=lambda entry: entry[0].at, default=(Call(), None))
    if run_for is None or not call.at:
        return None
    run = run_for(call.sizes)
    if call.limit_hits is None or call.limit_hits >= recompile_limit_hits():
        return run
    if call.caller is None:
        return run._replace(reason=f"{run.reason}; {_LIMIT} since, so calls may run uncompiled")
    if call.caller.started_at > call.at:
        return Run(DENSE, f"its last call was not compiled: {_LIMIT}")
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
    calls = (call for each in model.parameters() for call, _ in _entries.get(each, {}).values())
    return any(call.at and call.limit_hits is not None for call in calls) or any(
        _callers.get(module, Caller()).started_at for module in model.modules()
    )


def unseen_run(module: nn.Module, weight: Tensor) -> Run:
    """For a masked weight of a compiled model that no graph has multiplied by."""
    if isinstance(module, nn.RNNBase):
        return Run(DENSE, "no sparse kernel for recurrent layers, which torch.compile skips")
    if weight.dim() == 3 and not isinstance(module, (nn.Conv1d, nn.ConvTranspose1d)):
        return Run(DENSE, STACKED_EXPERTS)
    reason = "in no compiled graph: it was not called, or torch.compile skipped the code around it"
    return Run(DENSE, f"{reason}; {_LIMIT}" if recompile_limit_hits() else reason)
