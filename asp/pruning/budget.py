"""`prune_model(max_divergence=)`: the sparsest plan whose result stays within a budget.

A trial prunes the model by a plan and measures it on held-out batches. The first one prunes every
layer, and the Fisher matrix turns its errors into each layer's harm. That ranks the steps from
dense to the milder pattern and on to the asked one, by time saved for harm. Further trials search
for how many of those steps fit. Their number does not depend on the model's depth.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from asp.calibration.batches import Batch, evaluating, memory_advice
from asp.calibration.fisher import output_factors
from asp.evaluation.comparison import Totals, output_of
from asp.evaluation.holdout import hold_out, split
from asp.layers.skips import impossible
from asp.masks.pattern import NM, Pattern
from asp.pruning.calibrated import ADVICE, Job, Plan, solve, undo, warn_of_shortfalls
from asp.pruning.method import Solver
from asp.state import model_state
from asp.state.mask import Mask
from asp.state.offloaded import stored_like
from asp.state.transaction import Transaction
from asp.state.weights import holding

_MILDER = NM(8, 16)
# Of 2:4's. In int8 it saves two bits of a weight's eight where 2:4 saves three, and on SmolLM2 it
# adds about this share to the log of the perplexity.
_MILDER_SAVING, _MILDER_HARM = 2 / 3, 0.6
_TRIALS, _CLOSE_ENOUGH, _AIM = 4, 0.85, 0.95  # shares of the budget
# Of the way to the aim. With less the estimates mislead, as where attention saturates, and a
# step's size is the better guide.
_LEAST_PROGRESS = 1 / 3
_MOST_ON_NEW_DATA = 1.2  # times the budget, two standard errors out
_FEWEST_BATCHES, _MOST_HELD_OUT = 16, 64


class _Step(NamedTuple):
    layer: int
    pattern: Pattern
    harm: float  # that it adds
    saving: float


class _Trial(NamedTuple):
    jobs: dict[int, Job]  # by the layer's place in the whole plan
    masks: list[Mask]
    values: list[Tensor]  # on the CPU
    divergence: float
    load: float  # 1 at the budget


def prune_within(
    model: nn.Module,
    plan: Plan,
    batches: Sequence[Batch],
    method: Solver,
    budget: float,
    change: Transaction,
) -> list[Mask | None]:
    """As `prune_calibrated`. Each candidate gets its `choice`, or else `skipped`."""
    with memory_advice(ADVICE):
        search = _Search(model, plan, batches, method, budget)
        change.on_failure(lambda: undo(search.under_way))
        best = search.trial({at: pattern for at, (_, pattern) in enumerate(plan)})
        harms = [
            max(job.harm or 0, 0) if job.kept is not None else math.inf
            for job in best.jobs.values()
        ]
        if best.load > 1:
            steps, full = (
                _steps(plan, harms, list(best.jobs.values())),
                (best.load, best.divergence),
            )
            del best
            best = search.narrow(steps, *full)
        for at, (candidate, _) in enumerate(plan):
            candidate.fallback = best.jobs[at].candidate.fallback if at in best.jobs else None
        warn_of_shortfalls(list(best.jobs.values()))
    total = sum(filter(math.isfinite, harms)) or 1
    for at, ((candidate, asked), harm) in enumerate(zip(plan, harms, strict=True)):
        share = f"about {harm / total:.1%} of the" if math.isfinite(harm) else "an unknown"
        reason = f"at {asked} it causes {share} divergence"
        if at not in best.jobs:
            candidate.skipped = f"dense for max_divergence={budget:g}: {reason}"
            if (earlier := model_state.mask_of(candidate.weight)) is not None:
                candidate.choice = (
                    f"stays {earlier.pattern} for max_divergence={budget:g}: {reason}"
                )
        elif (pattern := best.jobs[at].pattern) != asked:
            candidate.choice = f"{pattern} for max_divergence={budget:g}: {reason}"
        else:
            candidate.choice = f"fits max_divergence={budget:g}: {reason}"
    for job, values in zip(best.jobs.values(), best.values, strict=True):
        change.keep(job.weight)
        job.weight.copy_(values)
    masks = dict(zip(best.jobs, best.masks, strict=True))
    return [masks.get(at) for at in range(len(plan))]


class _Search:
    def __init__(
        self, model: nn.Module, plan: Plan, batches: Sequence[Batch], method: Solver, budget: float
    ) -> None:
        self._model, self._plan, self._method, self._budget = model, plan, method, budget
        self.under_way: list[Job] = []
        if len(batches := split(model, batches, _FEWEST_BATCHES)) < 2:
            raise ValueError(
                "max_divergence checks its result on batches that it holds out, so it needs two "
                "or more."
            )
        count = min(max(len(batches) // 4, 1), _MOST_HELD_OUT)
        self._batches, self._held_out = hold_out(batches, count)
        weights = [candidate.weight.tensor.data for candidate, _ in plan]
        self._factors = output_factors(model, self._batches, weights)

    def trial(self, patterns: dict[int, Pattern]) -> _Trial:
        """Unless it raises, it leaves the model as it was."""
        jobs = {
            at: Job(dataclasses.replace(self._plan[at][0]), pattern, self._factors[at], harm=0)
            for at, pattern in sorted(patterns.items())
        }
        self.under_way = list(jobs.values())
        masks = solve(self._model, self.under_way, self._batches, self._method)
        values = [
            stored_like(job.weight, job.weight.masked_fill(~mask.kept, 0).cpu())
            for job, mask in zip(jobs.values(), masks, strict=True)
        ]
        undo(self.under_way)
        self.under_way = []
        for job in jobs.values():
            job.original = None
        swaps = [
            (job.candidate.weight, own.to(job.weight.device))
            for job, own in zip(jobs.values(), values, strict=True)
        ]
        totals = Totals(self._model)
        with evaluating(self._model):
            for batch in self._held_out:
                with holding(swaps):
                    output = output_of(self._model, batch)
                totals.add(batch, output, output_of(self._model, batch))
        divergence = totals.divergence()
        on_new_data = (divergence + 2 * totals.standard_error()) / _MOST_ON_NEW_DATA
        load = max(divergence, on_new_data) / max(self._budget, 1e-30)
        return _Trial(jobs, masks, values, divergence, load)

    def narrow(self, steps: list[_Step], full_load: float, smallest: float) -> _Trial:
        """Interpolates between the most steps that fit and the fewest that do not."""
        harms = [0.0, *itertools.accumulate(step.harm for step in steps)]
        savings = [0.0, *itertools.accumulate(step.saving for step in steps)]
        # One place more stands for the first trial, which also pruned what has no estimate.
        low, high, best, scale = (0, 0.0), (len(steps) + 1, full_load), None, [*harms, harms[-1]]
        for tried in itertools.count():
            is_settled = best is not None and (tried >= _TRIALS or best.load >= _CLOSE_ENOUGH)
            if is_settled or high[0] - low[0] <= 1:
                break
            share = (_AIM - low[1]) / (high[1] - low[1])
            aimed = scale[low[0]] + share * (scale[high[0]] - scale[low[0]])
            count = bisect.bisect_right(scale, aimed) - 1
            if best is None and tried > 2:  # little may fit, so close in faster
                count = min(count, high[0] >> tried - 2)
            count = min(max(count, low[0] + 1), high[0] - 1)
            trial = self.trial({step.layer: step.pattern for step in steps[:count]})
            smallest = min(smallest, trial.divergence)
            passed = low[1] if trial.load <= 1 else high[1]
            if abs(trial.load - passed) < _LEAST_PROGRESS * abs(_AIM - passed):
                scale = [*savings, savings[-1]]
            if trial.load <= 1:
                low, best = (count, trial.load), trial
            else:
                high = count, trial.load
            del trial
        if best is None:
            raise ValueError(
                f"no pruning fits max_divergence={self._budget:g} with room for unseen data. The "
                f"smallest divergence found is {smallest:.3g}. Raise the budget, or quantize alone."
            )
        return best


def _steps(plan: Plan, harms: Sequence[float], jobs: Sequence[Job]) -> list[_Step]:
    """The best bargains first. A layer's milder step comes before its other."""
    steps = []
    for at, ((candidate, asked), harm, job) in enumerate(zip(plan, harms, jobs, strict=True)):
        if not math.isfinite(harm):
            continue
        is_stricter = (
            isinstance(asked, NM) and not asked.is_2d and asked.m < 16 and 2 * asked.n <= asked.m
        )
        harm, saving = harm + 1e-30, float(job.multiplies)
        if (
            is_stricter
            and not candidate.mask_fn
            and not impossible(candidate.weight, candidate.input_dim, _MILDER)
        ):
            steps.append(_Step(at, _MILDER, _MILDER_HARM * harm, _MILDER_SAVING * saving))
            harm, saving = (1 - _MILDER_HARM) * harm, (1 - _MILDER_SAVING) * saving
        steps.append(_Step(at, asked, harm, saving))
    return sorted(steps, key=lambda step: -step.saving / step.harm)
