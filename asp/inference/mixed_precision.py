"""Quantizes a model to a coarse number format, such as int4, except where that costs too much.

A weight that does not get the coarse format gets the *precise* one, `table.PRECISE`. A *plan* gives
each weight its quantized form. A *trial* puts a plan into the model, measures the model on the real
kernels, and takes the plan out again. The *divergence* is the distance of the model's outputs from
the float model's, as `asp.compare` reports it. A *budget* limits the loss of accuracy, and a
model's *usage* is the fraction of it that the model takes.
"""

from __future__ import annotations

import bisect
import collections
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from torch import nn

from asp._progress import progress
from asp.calibration.batches import Batch, eval_mode
from asp.calibration.fisher import fisher_factors
from asp.calibration.rebatching import group_by_length
from asp.evaluation.comparison import Metrics, output_of
from asp.formats import table
from asp.graph.shallow_clone import shallow_clone
from asp.inference.calibrated_rounding import RoundingJob, round_calibrated
from asp.inference.packer import Packer
from asp.inference.weight_quantizer import Quantized, WeightQuantizer, format_for
from asp.layers.skips import DefaultSkips
from asp.pruning.budget import Budget, BudgetCheck
from asp.state.transaction import Transaction
from asp.state.weights import Weight

Plan = Mapping[Weight, Quantized]
Result = TypeVar("Result")
# A sensitive layer stays coarse if that costs at most this many times what it does in other layers.
_MAX_COST_RATIO = 2
_TRIAL_BATCHES = 8  # The cost of a sensitive layer is measured on at most this many batches.


def plan_mixed_precision(
    root: nn.Module,
    weights: Sequence[Weight],
    number_format: str,
    batches: Sequence[Batch],
    budget: Budget | None,
) -> Plan:
    """Return the quantized form of each weight. The model is left as it is."""
    reference = shallow_clone(root, keep_hooks=True)  # It shares the float weights.
    check = None
    if budget is not None:
        batches, held_out = budget.split(root, batches)
        check = BudgetCheck(reference, group_by_length(root, held_out, tokens=0), budget)
    planner = _Planner(root, weights, number_format, batches)
    if check is not None:
        planner.require_feasible(check)
    planner.round(measures_errors=check is not None)
    planner.protect_sensitive_layers(reference)
    if check is not None:
        planner.fit(check)
    return planner.plan


class _Planner:
    """Builds `plan`, in the steps that `plan_mixed_precision` takes."""

    def __init__(
        self,
        root: nn.Module,
        weights: Sequence[Weight],
        number_format: str,
        batches: Sequence[Batch],
    ) -> None:
        self._root, self._weights, self._batches = root, weights, batches
        self._number_format = number_format
        self._quantizer = WeightQuantizer(root, weights, batches)
        self.plan: dict[Weight, Quantized] = {}
        self._precise: dict[Weight, Quantized] = {}  # The precise forms that were needed so far.
        self._coarse: dict[Weight, RoundingJob] = {}  # The weights that are still to be coarse.

    def require_feasible(self, check: BudgetCheck) -> None:
        """Raise if the model is over the budget even with every weight in the precise format."""
        verdict = self._trial(self._weights, check.measure)
        if verdict.usage > 1:
            raise ValueError(
                f"even {table.PRECISE} in every layer gives {verdict.figure}, which does not fit "
                f"{check.name} with a margin for new data. Loosen the budget."
            )

    def round(self, measures_errors: bool) -> None:
        """Give every weight the coarse format, if that is smaller and can be calibrated."""
        jobs = []
        for weight in self._weights:
            format = format_for(weight, self._number_format)
            if format.number_format == self._number_format:
                jobs.append(RoundingJob(weight, format, self._quantizer.coarse_smoothing(weight)))
            else:
                reason = f"{format.name} is smaller than any {self._number_format} format"
                self._keep_precise([weight], reason)
        if jobs:
            round_calibrated(self._root, self._batches, jobs, measures_errors)
        for job in jobs:
            if job.was_reached:
                self.plan[job.weight], self._coarse[job.weight] = job.result(), job
            else:
                self._keep_precise([job.weight], "calibration saw no inputs for it")

    def protect_sensitive_layers(self, reference: nn.Module) -> None:
        """Measure each kind of layer that is often fragile, such as a language model's head.

        Its cost is the divergence that the coarse format adds, for each byte that it saves.
        """
        skips, by_role = DefaultSkips(self._root), collections.defaultdict(list)
        for weight in self._coarse:
            if role := skips.sensitive_role(weight):
                by_role[role].append(weight)
        sensitive = {weight for weights in by_role.values() for weight in weights}
        if not sensitive or not (saving := self._saving(set(self._coarse) - sensitive)):
            return
        measure = functools.partial(_divergence, reference=reference, batches=self._batches)
        try:
            divergence = self._trial(sensitive, measure)
        except ValueError:  # The model's outputs are not finite floats.
            return self._keep_precise(
                sensitive, "the model's outputs cannot show the cost of fewer bits"
            )
        for weights in by_role.values():
            increase = self._trial(sensitive - set(weights), measure) - divergence
            if increase * saving > _MAX_COST_RATIO * divergence * self._saving(weights):
                reason = f"{self._number_format} costs far more here than in other layers"
                self._keep_precise(weights, reason)

    def fit(self, check: BudgetCheck) -> None:
        """Make the most fragile weights precise, and as few of them as the budget allows."""
        if self._trial((), check.measure).usage <= 1:
            return
        tensors = [weight.tensor.data for weight in self._coarse]
        batches = group_by_length(self._root, self._batches)
        factors = fisher_factors(self._root, batches, tensors, with_blocks=False)
        # This estimates the divergence that each weight causes, for each bit that it saves.
        costs = {
            weight: factor.mean_square * job.squared_error / self._saving([weight])
            for (weight, job), factor in zip(self._coarse.items(), factors, strict=True)
        }
        ranked = sorted(costs, key=costs.__getitem__, reverse=True)

        def fits(count: int) -> bool:
            return self._trial(ranked[:count], check.measure).usage <= 1

        # `require_feasible` has shown that the budget is met once all the weights are precise.
        count = bisect.bisect_left(range(len(ranked)), True, lo=1, key=fits)
        self._keep_precise(ranked[:count], f"it is too fragile for {check.name}")

    def _saving(self, weights: Iterable[Weight]) -> float:
        """Return how many bits these weights save in the coarse format."""
        return sum(
            weight.tensor.numel()
            * (
                format_for(weight, table.PRECISE).bits_per_weight
                - table.QUANTIZED[self.plan[weight].packed.format].bits_per_weight
            )
            for weight in weights
        )

    def _precise_form(self, weight: Weight) -> Quantized:
        if weight not in self._precise:
            self._precise[weight] = self._quantizer.quantized(weight, table.PRECISE)
        return self._precise[weight]

    def _keep_precise(self, weights: Iterable[Weight], reason: str) -> None:
        for weight in weights:
            self.plan[weight] = self._precise_form(weight).because(reason)
            self._coarse.pop(weight, None)

    def _trial(self, precise: Iterable[Weight], measure: Callable[[nn.Module], Result]) -> Result:
        """Measure the model as the plan quantizes it, but with these weights precise."""
        plan = self.plan | {weight: self._precise_form(weight) for weight in precise}
        with Transaction(self._root) as transaction:
            packer = Packer(self._root, "quantize")
            for weight, quantized in plan.items():
                packer.add(weight, *quantized)
            packer.apply()
            result = measure(self._root)
            transaction.roll_back()
        return result


def _divergence(model: nn.Module, reference: nn.Module, batches: Sequence[Batch]) -> float:
    """Return the model's divergence on a few evenly spread batches."""
    metrics = Metrics(reference)
    indices = range(0, len(batches), math.ceil(len(batches) / _TRIAL_BATCHES))
    with eval_mode(model, reference):
        for index in progress(indices, "Measuring sensitive layers", "batch"):
            batch = batches[index]
            metrics.add(batch, output_of(model, batch), output_of(reference, batch))
    return metrics.divergence()
