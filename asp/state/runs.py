"""Records which kernel last ran each weight, and why. `asp.summary` reports it.

For each compiled graph, asp's `torch.compile` backend makes a *plan*: the kernel to use for each
weight at each token count (the number of rows of the matmul's input). Token counts are grouped into
*buckets*, one for each power of two. A weight takes part in up to three matmuls, called its
*roles*: the forward pass (OUTPUT), the gradient of the input, and the gradient of the weight.

A plan alone does not show which kernel ran. A model may have several graphs, such as one for the
prompt and one for decoding. A graph with dynamic shapes picks its kernel by each call's token
count. And once torch's recompile limit is reached, a call silently runs without any graph.

To keep calls cheap, a graph registers its plan for each weight only once. After that, a call only
updates one `GraphCall`, and `last_run` works out the kernel when the summary asks for it.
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

DENSE = "dense"  # The kernel name for torch's own dense ops.
OUTPUT, INPUT_GRADIENT, WEIGHT_GRADIENT = "output", "input gradient", "weight gradient"
# Reasons that the summary shows for a weight that ran dense. "Stacked experts" are the matrices of
# a mixture-of-experts layer, held in one parameter.
STACKED_EXPERTS = "stacked experts run sparse only after asp.pack or asp.quantize"
QUANTIZED_ELSEWHERE = (
    "another library has quantized it. To get sparse kernels, use asp.quantize instead"
)
LIMIT_REACHED = "torch's recompile limit was reached"
Decision = TypeVar("Decision")
# A logical clock that orders calls. Every `..._at` field below holds one of its values, or 0 for
# "never".
clock = itertools.count(1)


class Run(NamedTuple):
    """The name of the kernel that runs a matmul, and the reason why it was chosen."""

    kernel: str
    reason: str


NOT_SPARSE = Run(DENSE, "the weight is not sparse")


@dataclass(slots=True)
class Caller:
    """A model or a function that was passed to `asp.compile`."""

    started_at: int = 0  # When its latest call began.


@dataclass(slots=True)
class GraphCall:
    """The latest call of one compiled graph with one model's weights."""

    ran_at: int = 0
    sizes: Sequence[int] = ()  # The values of the graph's dynamic dimensions.
    caller: Caller | None = None  # None if the user called `torch.compile` and not `asp.compile`.
    # How often Dynamo had reached its recompile limit when this graph was compiled. None if this
    # record comes from `record_run`, and so belongs to no graph.
    limit_hits: int | None = None


class PlannedRuns(NamedTuple):
    """The kernels that one graph uses for one role of a weight."""

    call: GraphCall
    by_bucket: Sequence[Run]  # Indexed by `bucket_of(tokens)`.
    # Computes the matmul's token count from `call.sizes`.
    count_tokens: Callable[[Sequence[int]], int] = lambda sizes: 1


# The `Caller` whose call is under way. A graph that runs copies it into its `GraphCall`.
current_caller: Caller | None = None
_callers: weakref.WeakKeyDictionary[Any, Caller] = weakref.WeakKeyDictionary()
_records = WeakIdKeyDictionary()  # {weight: {(role, graph key): PlannedRuns}}


def bucket_of(tokens: int) -> int:
    """Return ceil(log2(tokens)). All token counts in one such bucket share an autotuning result."""
    return max(tokens - 1, 0).bit_length()


def decision_for(tokens: int, by_bucket: Sequence[Decision]) -> Decision:
    """Return the item for the bucket of `tokens`. The last item serves all larger counts too."""
    return by_bucket[min(bucket_of(tokens), len(by_bucket) - 1)]


def register_plan(weight: Tensor, role: str, graph_key: Hashable, planned: PlannedRuns) -> None:
    """Store what a graph will run. This replaces the record with the same role and `graph_key`.

    `graph_key` is any value that tells the weight's graphs apart.
    """
    _records.setdefault(weight, {})[role, graph_key] = planned


def record_run(weight: Tensor, role: str, run: Run) -> None:
    """Record that `run` is the weight's latest kernel, for a choice made outside any plan."""
    register_plan(weight, role, None, PlannedRuns(GraphCall(next(clock)), [run]))


def forget(weight: Tensor) -> None:
    """Drop all records of the weight."""
    _records.pop(weight, None)


def last_run(weight: Tensor, role: str = OUTPUT) -> Run | None:
    """Return the kernel that last ran the weight in this role, or None if there is no record."""
    records = [planned for key, planned in _records.get(weight, {}).items() if key[0] == role]
    if not any(planned.call.ran_at for planned in records):
        return None
    call, by_bucket, count_tokens = max(records, key=lambda planned: planned.call.ran_at)
    run = decision_for(count_tokens(call.sizes), by_bucket)
    if call.limit_hits is None:  # The record is from `record_run`, so no graph is involved.
        return run
    # A sparse kernel reads a cached, compact copy of the weight. If asp cannot detect writes to the
    # weight, as when NumPy shares its memory, it rebuilds that copy for every call. That is slow,
    # so the reason gets the clause `REPACKED`, which says so.
    if run.kernel != DENSE and is_unwatchable(weight):
        run = Run(run.kernel, f"{run.reason}; {REPACKED}")
    if recompile_limit_hits() <= call.limit_hits:
        return run
    # Since this graph was compiled, some function has reached the recompile limit, and Dynamo now
    # runs it uncompiled. It may be this model: if the model's latest call began after the graph
    # last ran, that call used no graph.
    if call.caller is None:  # Only `asp.compile` tracks when calls begin, so this is unknown.
        return Run(run.kernel, f"{run.reason}; {LIMIT_REACHED} later, so calls may run uncompiled")
    if call.caller.started_at > call.ran_at:
        return Run(DENSE, f"its last call was not compiled, because {LIMIT_REACHED}")
    return run


def track_calls(function: Callable[..., Any], owner: object) -> Callable[..., Any]:
    """Wrap a compiled `function` to record when it is called, even if no graph then runs.

    `owner` is the model or the function that was compiled. All its wrappers share one `Caller`.
    """
    try:
        caller = _callers.setdefault(owner, Caller())
    except TypeError:  # The owner is unhashable, or does not support weak references.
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
    """Return whether the model or any part of it has been called in its compiled form."""
    calls = (call for p in model.parameters() for call, *_ in _records.get(p, {}).values())
    return any(call.ran_at and call.limit_hits is not None for call in calls) or any(
        _callers.get(module, Caller()).started_at for module in model.modules()
    )
