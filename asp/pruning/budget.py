"""`prune_model(max_divergence=)`: prunes as much as it can within a limit on the divergence.

The *divergence* is how far the pruned model's outputs are from the dense model's: the mean KL
divergence for logits, and the relative squared error otherwise. The *budget* is the user's limit on
it. The *plan*, `task.plan`, lists each weight to prune (a `Candidate`) with its requested pattern.
A *layer* is an index into the plan. `solve` prunes weights in place using the calibration batches,
and keeps each weight's state and statistics in a `Job`.

A *trial* prunes some of the layers, measures the divergence on held-out batches, and restores the
weights. Its *usage* is the fraction of the budget that it takes. The first trial prunes every
layer, and the Fisher matrix turns each layer's error into an estimated *loss increase*: the layer's
contribution to the divergence.

A *step* takes one layer from dense to 8:16, or on to the requested pattern. The steps are ranked by
the time that they save per loss increase, and further trials search for how many of them fit. The
number of trials does not depend on the model's depth.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from asp.calibration.batches import eval_mode
from asp.calibration.fisher import fisher_factors
from asp.evaluation.comparison import Metrics, output_of
from asp.evaluation.holdout import hold_out, split_batches
from asp.layers.skips import impossible_reason
from asp.masks.pattern import NM, Pattern
from asp.pruning.calibrated import Job, PruningTask, solve, warn_of_problems
from asp.state import model_state
from asp.state.mask import Mask
from asp.state.offloaded import stored_like
from asp.state.transaction import Transaction, overwrite

_MILDER = NM(8, 16)  # It is as sparse as 2:4, but constrains the mask less and so loses less.
# The saving and the loss increase of 8:16, as fractions of those of 2:4. The saving is estimated
# from the storage of a weight that is quantized to eight bits an entry: with their indices, 8:16
# saves two of those bits and 2:4 saves three. On the SmolLM2 language model, 8:16 adds about 0.6
# times as much to the log of the perplexity as 2:4 does.
_MILDER_SAVING, _MILDER_LOSS = 2 / 3, 0.6
# The search aims to use 95% of the budget. It settles for 85%, or for the best of four trials.
_TARGET_USAGE, _GOOD_USAGE, _MAX_TRIALS = 0.95, 0.85, 4
# If a trial's usage gets less than this fraction of the way to the target, the estimated loss
# increases are misleading. That happens, for example, where attention saturates. The search then
# assumes that usage grows with the steps' savings instead.
_MIN_PROGRESS = 1 / 3
# The measured divergence must be within the budget. To allow for new data, the divergence plus two
# standard errors must also be within this many times the budget.
_NEW_DATA_MARGIN = 1.2
# Batches are split up until there are about `_MIN_BATCHES`. A quarter of them are then held out, up
# to `_MAX_HELD_OUT`.
_MIN_BATCHES, _MAX_HELD_OUT = 16, 64


class _PruningStep(NamedTuple):
    layer: int  # An index into the plan.
    pattern: Pattern
    loss_increase: float
    saving: float  # Proportional to the multiplies that the step saves.


class _Trial(NamedTuple):
    jobs: dict[int, Job]  # By the layer's index in the plan.
    masks: list[Mask]
    weights: list[Tensor]  # The pruned values, on the CPU.
    divergence: float
    usage: float  # The fraction of the budget that it uses, allowing for sampling error.


def prune_within_budget(task: PruningTask, budget: float) -> list[Mask | None]:
    """Update the weights in place, and return a mask for each layer, or None if it is not pruned.

    It also records its reasons for `asp.summary` on each candidate: `choice` says why the layer got
    its pattern, and `skipped` says why it was not pruned.
    """
    search = _Search(task, budget)
    best = search.trial({layer: pattern for layer, (_, pattern) in enumerate(task.plan)})
    # `job.kept` is None if calibration failed for a layer and it was pruned by magnitude instead.
    # Such a layer has no estimate.
    increases = [
        math.inf if job.kept is None else max(job.loss_increase or 0, 0)
        for job in best.jobs.values()
    ]
    if best.usage > 1:
        steps = _ranked_steps(list(best.jobs.values()), increases)
        usage, divergence = best.usage, best.divergence
        del best  # It holds a copy of every weight.
        best = search.largest_fitting_trial(steps, usage, divergence)
    warn_of_problems(list(best.jobs.values()), stacklevel=4)
    total = sum(filter(math.isfinite, increases)) or 1
    for layer, (candidate, requested) in enumerate(task.plan):
        # `job` is None if the chosen trial did not prune this layer.
        job, increase = best.jobs.get(layer), increases[layer]
        share = f"about {increase / total:.1%} of the" if math.isfinite(increase) else "an unknown"
        reason = f"max_divergence={budget:g}: at {requested} it causes {share} divergence"
        candidate.fallback = job.candidate.fallback if job else None
        if job is None:
            candidate.skipped = f"dense for {reason}"
            if (earlier := model_state.mask_of(candidate.weight)) is not None:
                candidate.choice = f"stays {earlier.pattern} for {reason}"
        elif job.pattern != requested:
            candidate.choice = f"{job.pattern} for {reason}"
        else:
            candidate.choice = f"fits {reason}"
    for job, values in zip(best.jobs.values(), best.weights, strict=True):
        task.transaction.save_values(job.weight)  # So that a later failure can restore them.
        job.weight.copy_(values)
    masks = dict(zip(best.jobs, best.masks, strict=True))
    return [masks.get(layer) for layer in range(len(task.plan))]


class _Search:
    """Runs trials. It fits each one on most of the batches, and measures it on the others."""

    def __init__(self, task: PruningTask, budget: float) -> None:
        if len(batches := split_batches(task.model, task.batches, _MIN_BATCHES)) < 2:
            raise ValueError("max_divergence holds some batches out, so it needs two or more.")
        batches, self._held_out = hold_out(batches, min(max(len(batches) // 4, 1), _MAX_HELD_OUT))
        self._task, self._budget = task._replace(batches=batches), budget
        weights = [candidate.weight.tensor.data for candidate, _ in task.plan]
        # A weight's factor says how much the model's output depends on each of the layer's outputs.
        self._factors = fisher_factors(task.model, batches, weights)

    def trial(self, patterns: dict[int, Pattern]) -> _Trial:
        """Prune these layers to these patterns, measure the result, and restore the weights."""
        model, jobs, weights = self._task.model, {}, []
        for layer, pattern in sorted(patterns.items()):
            # Copy the candidate, because `solve` writes to its `fallback` field, which says why a
            # weight had to be pruned by magnitude instead.
            candidate = dataclasses.replace(self._task.plan[layer][0])
            jobs[layer] = Job(candidate, pattern, self._factors[layer], loss_increase=0)
        with Transaction(model) as transaction:
            masks = solve(self._task._replace(transaction=transaction), list(jobs.values()))
            # Keep the pruned values. `stored_like` puts them on disk if the weight is on disk.
            for job, mask in zip(jobs.values(), masks, strict=True):
                weights.append(stored_like(job.weight, job.weight.masked_fill(~mask.kept, 0).cpu()))
            for job in jobs.values():
                # `original` is the copy of the weight that `solve` made before changing it.
                if job.original is not None:
                    overwrite(job.weight, job.original)
                # Free this copy of the dense weight, as the returned trial keeps the job alive.
                job.original = None
        pairs = zip(jobs.values(), weights, strict=True)
        swaps = [(job.candidate.weight, values.to(job.weight.device)) for job, values in pairs]
        metrics = Metrics(model)
        with eval_mode(model):
            for batch in self._held_out:
                # The first run uses the pruned values in `swaps`, and the second the dense ones.
                metrics.add(batch, output_of(model, batch, swaps), output_of(model, batch))
        divergence = metrics.divergence()
        on_new_data = (divergence + 2 * metrics.standard_error()) / _NEW_DATA_MARGIN
        usage = max(divergence, on_new_data) / max(self._budget, 1e-30)
        return _Trial(jobs, masks, weights, divergence, usage)

    def largest_fitting_trial(
        self, steps: list[_PruningStep], usage: float, divergence: float
    ) -> _Trial:
        """Search for how many of the steps fit, given the first trial's usage and divergence.

        Each guess interpolates between the most steps known to fit, `low`, and the fewest known not
        to, `high`. It assumes that usage is linear in `costs`, where `costs[k]` is the summed loss
        increase of the first k steps.
        """
        # The first trial also pruned the layers without an estimate, which have no steps. Taking
        # all the steps may therefore still fit, so that trial counts as one step beyond the last.
        costs = [0.0, *itertools.accumulate([*(step.loss_increase for step in steps), 0])]
        low, low_usage, high, high_usage, best = 0, 0.0, len(steps) + 1, usage, None
        for tried in itertools.count():
            is_good = best is not None and (tried >= _MAX_TRIALS or best.usage >= _GOOD_USAGE)
            if is_good or high - low <= 1:
                break
            share = (_TARGET_USAGE - low_usage) / (high_usage - low_usage)
            count = bisect.bisect_right(costs, costs[low] + share * (costs[high] - costs[low])) - 1
            if best is None and tried > 2:  # Very little may fit, so shrink ever faster.
                count = min(count, high >> tried - 2)
            count = min(max(count, low + 1), high - 1)
            trial = self.trial({step.layer: step.pattern for step in steps[:count]})
            divergence = min(divergence, trial.divergence)
            previous = low_usage if trial.usage <= 1 else high_usage
            if abs(trial.usage - previous) < _MIN_PROGRESS * abs(_TARGET_USAGE - previous):
                costs = [0.0, *itertools.accumulate([*(step.saving for step in steps), 0])]
            if trial.usage <= 1:
                low, low_usage, best = count, trial.usage, trial
            else:
                high, high_usage = count, trial.usage
            del trial
        if best is None:
            raise ValueError(
                f"no pruning fits max_divergence={self._budget:g} with a margin for new data. The "
                f"smallest divergence found is {divergence:.3g}. Raise the budget, or quantize "
                "without pruning."
            )
        return best


def _ranked_steps(jobs: Sequence[Job], increases: Sequence[float]) -> list[_PruningStep]:
    """Return the steps in descending order of saving per loss increase.

    A layer's step to 8:16 always ranks before its step to the requested pattern.
    """
    steps = []
    for layer, (job, increase) in enumerate(zip(jobs, increases, strict=True)):
        if math.isfinite(increase):
            loss, saving = increase + 1e-30, float(job.multiplies)
            if _can_be_milder(job):
                steps.append(
                    _PruningStep(layer, _MILDER, _MILDER_LOSS * loss, _MILDER_SAVING * saving)
                )
                loss, saving = (1 - _MILDER_LOSS) * loss, (1 - _MILDER_SAVING) * saving
            steps.append(_PruningStep(layer, job.pattern, loss, saving))
    return sorted(steps, key=lambda step: -step.saving / step.loss_increase)


def _can_be_milder(job: Job) -> bool:
    """Return whether 8:16 is milder than the job's pattern, and is possible for its weight.

    It is milder than an n:m pattern with m < 16 that keeps at most half, and is not transposable.
    """
    pattern, candidate = job.pattern, job.candidate
    if not isinstance(pattern, NM) or pattern.is_2d or pattern.m >= 16 or 2 * pattern.n > pattern.m:
        return False
    why_not = impossible_reason(candidate.weight, candidate.input_dim, _MILDER)
    # A user's own mask function (`mask_fn`) is called only for the requested pattern.
    return candidate.mask_fn is None and why_not is None
