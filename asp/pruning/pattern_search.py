"""Chooses each layer's pattern, to save as much time as possible within a budget.

The *budget* limits the accuracy loss, and a model's *usage* is the fraction of it that the model
takes on held-out batches; see budget.py. The *plan*, `task.plan`, lists each weight to prune (a
`Candidate`) with its requested pattern. A *layer* is an index into the plan. `solve` prunes weights
in place using the calibration batches, and keeps each weight's state and statistics in a `Job`.

An *attempt* prunes some of the layers, measures the usage, and restores the weights. The first
attempt prunes every layer, and the Fisher matrix turns each layer's error into an estimated *loss
increase*. If that attempt is over the budget, the *steps* from dense towards the requested patterns
are ranked by the time that they save per loss increase. Further attempts search for how many of the
steps fit. The number of attempts does not depend on the model's depth.
"""

from __future__ import annotations

import bisect
import copy
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from asp._progress import time_left
from asp.calibration.rebatching import group_by_length
from asp.distributed.processes import from_first_process
from asp.masks.pattern import Pattern
from asp.pruning.budget import Budget, BudgetCheck, Verdict
from asp.pruning.calibrated import (
    FISHER_WORK,
    Job,
    PruningTask,
    fisher_factors_of,
    prepared_for_speed,
    solve,
    warn_of_problems,
)
from asp.pruning.pattern_steps import Step, ranked_steps, relative_time
from asp.state import model_state
from asp.state.mask import Mask
from asp.state.offloaded import stored_like
from asp.state.transaction import Transaction, overwrite
from asp.state.weights import Weight, weights_of

Value = TypeVar("Value")
# The usage to aim for. It is lowered for each further attempt as long as none has fitted, because
# the measurements are noisy and every attempt takes minutes.
_TARGET_USAGES = (0.95, 0.9, 0.75)
_GOOD_USAGE = 0.85  # The search settles for this.
# Once an attempt has fitted, no other starts if it would take the total work above `_MAX_WORK`. The
# first attempt's work is 1. Another's is its share of the multiplies, and at least `_MIN_WORK`.
_MAX_WORK, _MIN_WORK = 2.6, 0.4
# If an attempt's usage gets less than this fraction of the way to the target, the estimated loss
# increases are misleading. That happens, for example, where attention saturates. The search then
# assumes that usage grows with the steps' savings instead.
_MIN_PROGRESS = 1 / 3
_MIN_USEFUL_SAVING = 0.05  # Below this share of the layers' time, pruning is hardly worth it.


class _Attempt(NamedTuple):
    jobs: dict[int, Job]  # By the layer's index in the plan.
    masks: list[Mask]
    values: list[tuple[Weight, Tensor]]  # Each weight that it changed, with its values on the CPU.
    verdict: Verdict


def prune_within_budget(task: PruningTask, budget: Budget) -> list[Mask | None]:
    """Update the weights in place, and return a mask for each layer, or None if it is not pruned.

    It also records its reasons for `asp.summary` on each candidate: `choice` says why the layer got
    its pattern, and `skipped` says why it was not pruned.
    """
    batches, held_out = budget.split(task.model, task.batches)
    task = task._replace(batches=batches)
    check = BudgetCheck(task.model, group_by_length(task.model, held_out, tokens=0), budget)
    with time_left("Pruning within the budget", FISHER_WORK + _MAX_WORK) as advance:
        search = _Search(task._replace(advance=advance), budget, check)
        best = search.attempt({layer: pattern for layer, (_, pattern) in enumerate(task.plan)})
        all_jobs = list(best.jobs.values())
        # `job.kept` is None if calibration failed for a layer and it was pruned by magnitude
        # instead. Such a layer has no estimate.
        increases = search.shared(
            [math.inf if job.kept is None else max(job.loss_increase or 0, 0) for job in all_jobs]
        )
        multiplies = [job.multiplies for job in all_jobs]
        if best.verdict.usage > 1:
            steps, verdict = ranked_steps(all_jobs, increases), best.verdict
            del best, all_jobs  # They hold a copy of every weight.
            best = search.largest_fitting_attempt(steps, multiplies, verdict)
    warn_of_problems(list(best.jobs.values()), stacklevel=4)
    _record_reasons(task, best.jobs, increases, check.name)
    saved = sum(job.multiplies * (1 - relative_time(job.pattern)) for job in best.jobs.values())
    if (share := saved / max(1, sum(multiplies))) < _MIN_USEFUL_SAVING:
        budget.notify(
            f"Pruning saves only about {share:.0%} of these layers' time. `asp quantize` gives a "
            "dense model that is nearly as fast, and more accurate."
        )
    for weight, values in best.values:
        task.transaction.save_values(weight.tensor.data)  # So that a later failure restores them.
        overwrite(weight.tensor.data, values)
    masks = dict(zip(best.jobs, best.masks, strict=True))
    return [masks.get(layer) for layer in range(len(task.plan))]


def _record_reasons(
    task: PruningTask, jobs: dict[int, Job], increases: Sequence[float], budget_name: str
) -> None:
    total = sum(filter(math.isfinite, increases)) or 1
    for layer, (candidate, requested) in enumerate(task.plan):
        # `job` is None if the chosen attempt did not prune this layer.
        job, increase = jobs.get(layer), increases[layer]
        share = f"about {increase / total:.1%} of the" if math.isfinite(increase) else "an unknown"
        reason = f"{budget_name}: at {requested} it causes {share} divergence"
        candidate.fallback = job.candidate.fallback if job else None
        if job is None:
            candidate.skipped = f"dense for {reason}"
            if (earlier := model_state.mask_of(candidate.weight)) is not None:
                candidate.choice = f"stays {earlier.pattern} for {reason}"
        elif job.pattern != requested:
            candidate.choice = f"{job.pattern} for {reason}"
        else:
            candidate.choice = f"fits {reason}"


class _Search:
    """Runs attempts."""

    def __init__(self, task: PruningTask, budget: Budget, check: BudgetCheck) -> None:
        self._budget, self._check, self._count = budget, check, itertools.count(1)
        self._unpruned_usage = 0.0
        if budget.quantize is not None:
            verdict = self.shared(check.measure(budget.quantize(copy.deepcopy(task.model))))
            if verdict.usage > 1:
                raise ValueError(
                    f"quantizing alone gives {verdict.figure}, which does not fit {check.name} "
                    "with a margin for new data. That leaves nothing for pruning. Loosen the "
                    "budget, name a --pattern without one, or leave --quantize out. Or run `asp "
                    "quantize` with the budget, which gives fragile layers more bits."
                )
            budget.notify(f"Quantizing alone gives {verdict.figure}.")
            self._unpruned_usage = verdict.usage
        self._task = prepared_for_speed(task)
        # A weight's factor says how much the model's output depends on each of the layer's outputs.
        self._factors = fisher_factors_of(self._task)

    def shared(self, value: Value) -> Value:
        """Return the first rank's value if the ranks train together, so that they decide alike."""
        return value if self._budget.recover is None else from_first_process(value)

    def attempt(self, patterns: dict[int, Pattern]) -> _Attempt:
        """Prune these layers to these patterns, measure the result, and restore the weights."""
        model, jobs, values = self._task.model, {}, []
        for layer, pattern in sorted(patterns.items()):
            # Copy the candidate, because `solve` writes to its `fallback` field, which says why a
            # weight had to be pruned by magnitude instead.
            candidate = dataclasses.replace(self._task.plan[layer][0])
            jobs[layer] = Job(candidate, pattern, self._factors[layer], loss_increase=0)
        with Transaction(model) as transaction:
            masks = solve(self._task._replace(transaction=transaction), list(jobs.values()))
            # Keep the pruned values. `stored_like` puts them on disk if the weight is on disk.
            for job, mask in zip(jobs.values(), masks, strict=True):
                pruned = job.weight.masked_fill(~mask.kept, 0).cpu()
                values.append((job.candidate.weight, stored_like(job.weight, pruned)))
            for job in jobs.values():
                # `original` is the copy of the weight that `solve` made before changing it.
                if job.original is not None:
                    overwrite(job.weight, job.original)
                # Free this copy of the dense weight, as the returned attempt keeps the job alive.
                job.original = None
        if self._budget.recover is None and self._budget.quantize is None:
            verdict = self._check.measure(model, [(w, x.to(w.tensor.device)) for w, x in values])
        else:
            verdict = self._measure_finished(values, masks)
        outcome = "fits" if verdict.usage <= 1 else "does not fit with a margin for new data"
        self._budget.notify(
            f"Attempt {next(self._count)} prunes {len(jobs)} of {len(self._task.plan)} layers, and "
            f"gives {verdict.figure}. It {outcome}."
        )
        return _Attempt(jobs, masks, values, verdict)

    def _measure_finished(self, values: list[tuple[Weight, Tensor]], masks: list[Mask]) -> Verdict:
        """Fine-tune and quantize a pruned copy of the model, and measure it.

        The fine-tuned values and masks replace those in the two lists.
        """
        model: nn.Module = copy.deepcopy(self._task.model)
        copies = {weight.name: weight for weight in weights_of(model)}
        for (weight, pruned), mask in zip(values, masks, strict=True):
            overwrite(copies[weight.name].tensor, pruned)
            model_state.set_mask(copies[weight.name], mask)
        if self._budget.recover is not None:
            self._budget.recover(model)
            # A run that resumes from a checkpoint continues with that checkpoint's masks.
            for index, (weight, _) in enumerate(values):
                masks[index] = model_state.mask_of(copies[weight.name]) or masks[index]
            pairs = [(w, copies[w.name].tensor.detach()) for w in weights_of(self._task.model)]
            values[:] = [(w, new.cpu()) for w, new in pairs if not torch.equal(w.tensor, new)]
        if self._budget.quantize is not None:
            model = self._budget.quantize(model)
        return self.shared(self._check.measure(model))

    def largest_fitting_attempt(
        self, steps: list[Step], multiplies: Sequence[int], first: Verdict
    ) -> _Attempt:
        """Search for how many of the steps fit, given the verdict on the first attempt.

        Each guess interpolates between the most steps known to fit, `low`, and the fewest known not
        to, `high`. It assumes that the *load*, a power of the usage, is linear in `costs`, where
        `costs[k]` is the summed loss increase of the first k steps.
        """
        exponent, closest, best, work = self._check.exponent, first, None, 1.0
        # The first attempt also pruned the layers without an estimate, which have no steps. Taking
        # all the steps may therefore still fit, so that attempt counts as one step beyond the last.
        costs = [0.0, *itertools.accumulate([*(step.loss_increase for step in steps), 0])]
        low, low_load = 0, self._unpruned_usage**exponent
        high, high_load = len(steps) + 1, first.usage**exponent
        for tried in itertools.count():
            if high - low <= 1 or (best is not None and best.verdict.usage >= _GOOD_USAGE):
                break
            target = _TARGET_USAGES[0 if best else min(tried, len(_TARGET_USAGES) - 1)] ** exponent
            share = (target - low_load) / (high_load - low_load)
            count = bisect.bisect_right(costs, costs[low] + share * (costs[high] - costs[low])) - 1
            if best is None and tried > 2:  # Very little may fit, so shrink ever faster.
                count = min(count, high >> tried - 2)
            count = min(max(count, low + 1), high - 1)
            patterns = {step.layer: step.pattern for step in steps[:count]}
            work += max(_MIN_WORK, sum(multiplies[i] for i in patterns) / max(1, sum(multiplies)))
            if best is not None and work > _MAX_WORK:
                break
            attempt = self.attempt(patterns)
            fits, load = attempt.verdict.usage <= 1, attempt.verdict.usage**exponent
            closest, previous = min(closest, attempt.verdict), low_load if fits else high_load
            if abs(load - previous) < _MIN_PROGRESS * abs(target - previous):
                costs = [0.0, *itertools.accumulate([*(step.saving for step in steps), 0])]
            if fits:
                low, low_load, best = count, load, attempt
            else:
                high, high_load = count, load
            del attempt
        if best is None:
            raise ValueError(
                f"no pruning fits {self._check.name} with a margin for new data. The mildest "
                f"attempt gives {closest.figure}. Loosen the budget, or quantize without pruning: "
                "run `asp quantize`, or call asp.quantize."
            )
        return best
