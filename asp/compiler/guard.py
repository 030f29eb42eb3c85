"""Keeps a compiled graph consistent with the values of its weights.

asp's compiler *lowers* a matmul by replacing it with an op that reads a *packed* (compact) copy of
the weight. Each matmul (a `Match`) has a `Plan`, which holds the chosen kernels and the conditions
under which they stay valid. A `Requirement` is what the graph needs from one weight on each call:
its packed tensors, its pruning mask, or only that it still cannot be packed.

Dynamo checks only a weight's shape and dtype, but a lowered graph also depends on its values. So
before each call, an extra Dynamo guard fetches each weight's packed tensors, and repacks the weight
if it was modified. If a weight no longer fits its plan, for example because it has lost its
sparsity pattern, the guard fails and Dynamo compiles again. Otherwise the tensors are passed to the
graph.

Each call is also recorded in a `runs.GraphCall`, from which `asp.summary` tells which kernels ran.
The *generation* is a global counter that rises whenever a mask, or the set of layers that the user
has excluded from sparsity, changes.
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
from asp.compiler.rewrite import AddedTensors
from asp.state import model_state, runs
from asp.state.versions import rearm_write_mark

_MAX_BINDINGS = 1024
# Models of one class share a graph, so the guard keeps a *binding* for each model's weights. A
# binding holds the record of the latest call, and a list of (weight index, function that fetches
# that weight's packed tensors).
Binding = tuple[runs.GraphCall, list[tuple[int, Fetch]]]


class WeightGuard:
    """Checks the weights of one graph before each call, and passes in their packed tensors.

    It refers to the graph's arguments by position. Holding a node or a tensor would keep the trace
    or the model alive for as long as Dynamo caches the graph.

    `added` has a key (weight, requirement) for each set of inputs that lowering added to the graph.
    """

    def __init__(self, graph: fx.Graph, plans: Mapping[Match, Plan], added: AddedTensors) -> None:
        position_of = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder"))}
        fakes = {position: dynamo.example_value(node) for node, position in position_of.items()}
        sizes = {i: fake for i, fake in fakes.items() if isinstance(fake, torch.SymInt)}
        matches = [match for match in plans if match.weight.node in position_of]
        # If a weight has several matmuls, `asp.summary` shows the last, so lowered ones go last.
        matches.sort(key=lambda match: plans[match].is_lowered)
        weight_nodes = list(dict.fromkeys(match.weight.node for match in matches))
        index_of = {node: index for index, node in enumerate(weight_nodes)}

        self._weight_positions = [position_of[node] for node in weight_nodes]
        self._size_positions, symbols = list(sizes), list(sizes.values())
        # In the next two lists, each item starts with the index of a weight in `weight_nodes`.
        # `size_formula` returns a function from the graph's dynamic sizes to the matmul's rows.
        self._plans = [
            (index_of[match.weight.node], plans[match], dynamo.size_formula(match.tokens, symbols))
            for match in matches
        ]
        # `plan.stays_dense` is a `Requirement` that is set if the weight's values ruled out a
        # sparse kernel. It adds no inputs, and checks that they still do.
        self._requirements = [
            (index_of[weight.node], needed) for weight, needed in added if weight.node in index_of
        ] + [(index, plan.stays_dense) for index, plan, _ in self._plans if plan.stays_dense]
        # asp detects writes to a weight by a mark on its storage, which any call of `data_ptr()`
        # clears. Inductor's loops and CUDA graphs make that call just to read a dense weight. The
        # mark is therefore set again after each call, or the weight would be repacked every time.
        read = (weight.node for weight, _ in added if weight.node.users or weight.parameter.is_cuda)
        self._positions_to_rearm = {position_of[node] for node in read if node in position_of}
        # The `model_state.generation()` for which the bindings are valid, and the bindings by the
        # ids of the weights. None stands for weights that do not fit this graph.
        self._bindings: tuple[int, dict[tuple[int, ...], Binding | None]] = (-1, {})
        self._fetched = threading.local()  # Carries the guard's result to the call that follows.
        # Dynamo runs code uncompiled once it hits its recompile limit. `asp.summary` compares this
        # count of such hits with the later one, to tell whether calls may have skipped the graph.
        self._limit_hits = dynamo.recompile_limit_hits()
        # `plan.still_holds(weight)` tells whether the plan is valid for that weight. It is None if
        # the matmul runs dense whatever the weight holds.
        self._is_guarded = any(plan.still_holds for _, plan, _ in self._plans)
        if self._is_guarded:
            dynamo.add_guard(weight_nodes, self._check, "asp: the sparsity of a weight has changed")

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function of the graph's original arguments, which appends the packed tensors."""
        if not self._weight_positions:
            return compiled
        first_weight = self._weight_positions[0]
        # For `run_dense`: the first weight's id, the generation, and the call record for those two.
        cached = (0, 0, runs.GraphCall())

        def run(*args: Any) -> Any:
            fetched = vars(self._fetched).pop("result", None)  # None if Dynamo skipped the guard.
            fetched = fetched or self._fetch([args[i] for i in self._weight_positions])
            if fetched is None:
                raise RuntimeError(
                    "the sparsity of a weight has changed, and the graph cannot be compiled again "
                    "because its guards were skipped."
                )
            call, packed_tensors = fetched
            # `runs.clock` is a counter that orders calls. `runs.current_caller` stands for the
            # model or function, passed to `asp.compile`, whose call is under way.
            call.ran_at, call.caller = next(runs.clock), runs.current_caller
            if self._size_positions:
                call.sizes = [args[i] for i in self._size_positions]
            result = compiled(*args, *packed_tensors)
            for position in self._positions_to_rearm:
                rearm_write_mark(args[position])
            return result

        def run_dense(*args: Any) -> Any:
            """Run a graph that needs no guard. It is kept cheap, as the model may be tiny."""
            nonlocal cached
            if cached[0] != id(args[first_weight]) or cached[1] != model_state.generation():
                fetched: Any = self._fetch([args[i] for i in self._weight_positions])
                cached = id(args[first_weight]), model_state.generation(), fetched[0]
            cached[2].ran_at, cached[2].caller = next(runs.clock), runs.current_caller
            return compiled(*args)

        return run if self._is_guarded else run_dense

    def _check(self, *weights: Tensor) -> bool:
        """Return whether the weights fit the graph. Dynamo calls this as a guard."""
        self._fetched.result = None  # Free the old packed tensors before new ones are allocated.
        self._fetched.result = fetched = self._fetch(weights)
        return fetched is not None

    def _fetch(self, weights: Sequence[Tensor]) -> tuple[runs.GraphCall, list[Tensor]] | None:
        """Return the call record and the graph's added inputs. None if a weight does not fit."""
        key, (generation, bindings) = tuple(map(id, weights)), self._bindings
        if generation != model_state.generation() or key not in bindings:
            # This adds the weights to the cache of packed copies. A weight that is new to the cache
            # may have replaced a masked one, so it raises the generation.
            track(weights)
            if generation != model_state.generation() or len(bindings) >= _MAX_BINDINGS:
                self._bindings = _, bindings = model_state.generation(), {}
            bindings[key] = self._bind(weights)
        if (binding := bindings[key]) is None:
            return None
        packed_tensors: list[Tensor] = []
        for index, fetch in binding[1]:
            if (tensors := fetch(weights[index])) is None:
                return None
            packed_tensors += tensors
        return binding[0], packed_tensors

    def _bind(self, weights: Sequence[Tensor]) -> Binding | None:
        """Return the binding for these weights, or None if they do not fit the graph's plans.

        This does the slow checks and look-ups. Their result holds until the generation changes.
        """
        for index, plan, _ in self._plans:
            if plan.still_holds and not plan.still_holds(weights[index]):
                return None
        call = runs.GraphCall(limit_hits=self._limit_hits)
        for index, plan, count_tokens in self._plans:
            # Tell `asp.summary` the planned kernels. There is a list for each role (the forward
            # pass or a gradient), with one kernel for each range of row counts.
            for role, by_bucket in plan.runs.items():
                planned = runs.PlannedRuns(call, by_bucket, count_tokens)
                runs.register_plan(weights[index], role, id(self), planned)
        return call, [(i, needed.fetcher(weights[i])) for i, needed in self._requirements]
