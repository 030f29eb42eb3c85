"""Keeps a compiled graph true to its weights, which Dynamo checks only by shape and dtype.

Before each call the guard brings the packed copies up to date. If one no longer fits the plan it
fails, and Dynamo compiles again. Otherwise it leaves their tensors for the call to pass on.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from asp._compat import dynamo
from asp.backends.backend import Layout
from asp.compiler import standing
from asp.compiler.packed_copies import PackedCopy, copy_of, track
from asp.compiler.plan import Plan
from asp.compiler.rewrite import Supply
from asp.compiler.weights import View
from asp.model import runs, state
from asp.model.runs import DENSE, OUTPUT, Call, Run
from asp.model.versions import UNWATCHABLE, forgive_reads
from asp.ops.products import decision_for

_DENSITY_DRIFT = 0.15  # that a weight may have before its kernel is chosen again
_MOST_BINDINGS = 1024


class _Assumption(NamedTuple):
    """A `Plan` without its tensors and nodes, which must not outlive the compilation."""

    at: int  # among the weights
    runs: dict[str, list[Run]]
    count_tokens: Callable[[Sequence[int]], int] | None  # from the graph's dynamic sizes
    is_guarded: bool
    is_trained: bool
    keeps_gradient: bool
    standing_reason: str | None
    copy: tuple[View, torch.dtype] | None  # None if the plan did not look at the values
    dense_reason: str | None
    unused_layout: Layout | None  # of a sparse weight that runs faster dense


class _Binding(NamedTuple):
    """The graph with one model's weights: what is left to check on every call."""

    call: Call
    supplied: list[tuple[int, PackedCopy | View, Layout | None]]  # a View stands for its mask
    dense: list[tuple[int, PackedCopy, str]]


class Guard:
    def __init__(self, graph: fx.Graph, plans: Sequence[Plan], supplies: Sequence[Supply]) -> None:
        plans = [each for each in plans if each.match.weight.node.op == "placeholder"]
        position = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
        nodes = list(dict.fromkeys(each.match.weight.node for each in plans))
        at = {node: index for index, node in enumerate(nodes)}
        fakes = [(position[node], dynamo.example_value(node)) for node in position]
        sizes = {place: fake for place, fake in fakes if isinstance(fake, torch.SymInt)}

        self._weights, self._sizes = [position[node] for node in nodes], list(sizes)
        # Lowered uses last, so that they speak for a weight that has several.
        self._assumptions = [
            _assumption(each, at[each.match.weight.node], list(sizes.values()))
            for each in sorted(plans, key=lambda plan: plan.is_lowered)
        ]
        self._supplies = [
            (at[each.weight.node], each.view, each.format, each.layout) for each in supplies
        ]
        # Inductor's own loops and CUDA graphs read through `data_ptr()`, which passes for a write.
        still_read = (each.weight for each in supplies if each.layout is not None)
        self._read = {position[w.node] for w in still_read if w.node.users or w.parameter.is_cuda}
        self._limit_hits = dynamo.recompile_limit_hits()
        self._bindings: tuple[int, dict[tuple[int, ...], _Binding | None]] = (-1, {})
        self._ready, self._key = threading.local(), object()
        if any(each.is_guarded for each in plans):
            dynamo.add_guard(nodes, self._check, "asp: which weights are sparse has changed")

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """`compiled` takes the supplies after the graph's own inputs, and the result does not."""
        if not self._weights:
            return compiled

        def run(*args: Any) -> Any:
            ready = vars(self._ready).pop("inputs", None)
            ready = ready or self._prepare([args[at] for at in self._weights])
            if ready is None:
                raise RuntimeError(
                    "the weights no longer fit the graph, whose guards were skipped."
                )
            call, supplied = ready
            call.at, call.caller = next(runs.clock), runs.current_caller
            if self._sizes:
                call.sizes = [args[at] for at in self._sizes]
            result = compiled(*args, *supplied)
            for at in self._read:
                forgive_reads(args[at])
            return result

        return run

    def _check(self, *weights: Tensor) -> bool:
        self._ready.inputs = None  # so that new copies can take the memory of old ones
        self._ready.inputs = ready = self._prepare(weights)
        return ready is not None

    def _prepare(self, weights: Sequence[Tensor]) -> tuple[Call, list[Tensor]] | None:
        key, (generation, bindings) = tuple(map(id, weights)), self._bindings
        if generation != state.generation() or key not in bindings:
            track(weights)
            if generation != state.generation() or len(bindings) >= _MOST_BINDINGS:
                self._bindings = _, bindings = state.generation(), {}
            bindings[key] = self._bind(weights)
        if (binding := bindings[key]) is None:
            return None
        for at, copy, reason in binding.dense:
            if copy.current(weights[at]).reason != reason:
                return None
        tensors: list[Tensor] = []
        for at, source, layout in binding.supplied:
            if isinstance(source, PackedCopy):
                contents = source.current(weights[at])
                if contents.weight is None or not _fits(contents.layout, layout):
                    return None
                tensors += contents.weight.tensors
            elif (mask := standing.mask_of(weights[at])) and mask.follow_writes(weights[at]):
                tensors.append(source.of(mask.kept_with_strides(weights[at])))
            else:
                return None
        return binding.call, tensors

    def _bind(self, weights: Sequence[Tensor]) -> _Binding | None:
        """Checks what only changes with a mask, an exclusion, or another model."""
        binding = _Binding(Call(limit_hits=self._limit_hits), [], [])
        for each in filter(lambda assumption: assumption.is_guarded, self._assumptions):
            weight = weights[each.at]
            if each.keeps_gradient and standing.policy_refusal(weight):
                return None
            if standing.dense_reason(weight, each.is_trained) != each.standing_reason:
                return None
            if each.copy is not None:
                copy = copy_of(weight, *each.copy)
                if each.dense_reason is not None:
                    binding.dense.append((each.at, copy, each.dense_reason))
                elif each.unused_layout and not _fits(each.unused_layout, copy.layout(weight)):
                    return None
        copies = {}
        for at, view, format, layout in self._supplies:
            if layout is not None:
                copies[at] = copy_of(weights[at], view, layout.dtype, format)
                copies[at].is_needed = True
            binding.supplied.append((at, view if layout is None else copies[at], layout))
        for each in self._assumptions:
            for role in each.runs:
                run_for = functools.partial(_run_for, each, role, copies.get(each.at))
                runs.enter(weights[each.at], role, self._key, binding.call, run_for)
        return binding


def _assumption(plan: Plan, at: int, sizes: Sequence[torch.SymInt]) -> _Assumption:
    match, contents = plan.match, plan.contents
    is_dynamic = any(len(each) > 1 for each in plan.runs.values())
    return _Assumption(
        at,
        plan.runs,
        dynamo.size_formula(match.tokens, sizes) if is_dynamic else None,
        plan.is_guarded,
        plan.is_guarded and match.is_trained,
        plan.keeps_gradient,
        plan.standing_reason,
        None if contents is None or match.view is None else (match.view, match.output.dtype),
        contents.reason if contents else None,
        contents.layout if contents and not any(plan.is_sparse(OUTPUT)) else None,
    )


def _fits(layout: Layout | None, other: Layout | None) -> bool:
    """Whether a sparse kernel is about as fast for `layout` as for `other`, or faster."""
    if layout is None or other is None:
        return False
    return layout.format == other.format and layout.density <= other.density + _DENSITY_DRIFT


def _run_for(
    assumption: _Assumption, role: str, copy: PackedCopy | None, sizes: Sequence[int]
) -> Run:
    tokens = assumption.count_tokens(sizes) if assumption.count_tokens else 1
    run = decision_for(tokens, assumption.runs[role])
    if run.kernel != DENSE and copy is not None and not copy.is_watched:
        return run._replace(reason=f"{run.reason}; packed anew for every call, as {UNWATCHABLE}")
    return run
