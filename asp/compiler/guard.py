"""Keeps a compiled graph true to its weights, which Dynamo checks only by shape and dtype.

Before each call the guard fetches what the graph needs of them. If one no longer fits its plan the
guard fails, and Dynamo compiles again. Otherwise it leaves the tensors for the call to pass on.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from asp._compat import dynamo
from asp.compiler.match import Match
from asp.compiler.packed_copies import track
from asp.compiler.packed_inputs import Fetch
from asp.compiler.plan import Plan
from asp.compiler.rewrite import Supplies
from asp.state import model_state, runs
from asp.state.runs import Call
from asp.state.versions import rearm_write_mark

_MOST_BINDINGS = 1024
Binding = tuple[Call, list[tuple[int, Fetch]]]  # the graph with one model's weights


class Guard:
    """It holds no tensor and no node: they must not outlive the compilation."""

    def __init__(self, graph: fx.Graph, plans: Mapping[Match, Plan], supplies: Supplies) -> None:
        inputs = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
        fakes = {at: dynamo.example_value(node) for node, at in inputs.items()}
        sizes = {at: fake for at, fake in fakes.items() if isinstance(fake, torch.SymInt)}
        # Lowered products last, so that they speak for a weight that has several.
        own = sorted(
            (m for m in plans if m.weight.node in inputs), key=lambda m: plans[m].is_lowered
        )
        index = {node: at for at, node in enumerate(dict.fromkeys(m.weight.node for m in own))}

        self._weights, self._sizes = [inputs[node] for node in index], list(sizes)
        self._plans = [
            (index[m.weight.node], plans[m], dynamo.size_formula(m.tokens, list(sizes.values())))
            for m in own
        ]
        self._needs = [
            (index[weight.node], need) for weight, need in supplies if weight.node in index
        ]
        self._needs += [(at, plan.dense_need) for at, plan, _ in self._plans if plan.dense_need]
        # Inductor's own loops and CUDA graphs read through `data_ptr()`, which passes for a write.
        read = (each.node for each, _ in supplies if each.node.users or each.parameter.is_cuda)
        self._read = {inputs[node] for node in read if node in inputs}
        self._bindings: tuple[int, dict[tuple[int, ...], Binding | None]] = (-1, {})
        self._ready, self._limit_hits = threading.local(), dynamo.recompile_limit_hits()
        self._is_guarded = any(plan.still_holds for _, plan, _ in self._plans)
        if self._is_guarded:
            dynamo.add_guard(list(index), self._check, "asp: which weights are sparse has changed")

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """`compiled` takes the supplies after the graph's own inputs, and the result does not."""
        if not self._weights:
            return compiled
        first, last = self._weights[0], (0, 0, Call())

        def run(*args: Any) -> Any:
            ready = vars(self._ready).pop("inputs", None)
            ready = ready or self._prepare([args[at] for at in self._weights])
            if ready is None:
                raise RuntimeError("the weights no longer fit a graph whose guards were skipped.")
            call, supplied = ready
            call.at, call.caller = next(runs.clock), runs.current_caller
            if self._sizes:
                call.sizes = [args[at] for at in self._sizes]
            result = compiled(*args, *supplied)
            for at in self._read:
                rearm_write_mark(args[at])
            return result

        def run_dense(*args: Any) -> Any:
            """With nothing to check or supply, as for a model that is too small, speed counts."""
            nonlocal last
            if last[0] != id(args[first]) or last[1] != model_state.generation():
                ready: Any = self._prepare([args[at] for at in self._weights])
                last = id(args[first]), model_state.generation(), ready[0]
            last[2].at, last[2].caller = next(runs.clock), runs.current_caller
            return compiled(*args)

        return run if self._is_guarded else run_dense

    def _check(self, *weights: Tensor) -> bool:
        self._ready.inputs = None  # so that new copies can take the memory of old ones
        self._ready.inputs = ready = self._prepare(weights)
        return ready is not None

    def _prepare(self, weights: Sequence[Tensor]) -> tuple[Call, list[Tensor]] | None:
        key, (generation, bindings) = tuple(map(id, weights)), self._bindings
        if generation != model_state.generation() or key not in bindings:
            track(weights)
            if generation != model_state.generation() or len(bindings) >= _MOST_BINDINGS:
                self._bindings = _, bindings = model_state.generation(), {}
            bindings[key] = self._bind(weights)
        if (binding := bindings[key]) is None:
            return None
        supplied: list[Tensor] = []
        for at, fetch in binding[1]:
            if (tensors := fetch(weights[at])) is None:
                return None
            supplied += tensors
        return binding[0], supplied

    def _bind(self, weights: Sequence[Tensor]) -> Binding | None:
        """The checks and look-ups that only a new mask, exclusion or model can change."""
        if not all(
            plan.still_holds(weights[at]) for at, plan, _ in self._plans if plan.still_holds
        ):
            return None
        call = Call(limit_hits=self._limit_hits)
        for at, plan, count_tokens in self._plans:
            for role, by_bucket in plan.runs.items():
                runs.enter(weights[at], role, id(self), runs.Entry(call, by_bucket, count_tokens))
        return call, [(at, need.fetcher(weights[at])) for at, need in self._needs]
