"""A budget, which limits the accuracy that pruning or quantizing may cost, and its check.

A budget is a limit on one of the figures that `asp.compare` reports. *Agreement* is how often an
application would get the dense model's answer. The *divergence* is the mean KL divergence from the
dense model's logits, or the relative squared error of other outputs. A model's *usage* is the
fraction of the budget that it takes on held-out batches, so the model fits if its usage is at most
1.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from asp._progress import progress
from asp.calibration.batches import Batch, Calibration, eval_mode, read_batches
from asp.calibration.rebatching import split_batches
from asp.evaluation.agreement import Agreement
from asp.evaluation.comparison import Metrics, output_of
from asp.evaluation.holdout import MIN_BATCHES_TO_SPARE, hold_out
from asp.graph.nested import tensors_in
from asp.state.weights import Weight

# The default `min_agreement` for each task. docs/accuracy.md says what they cost in task scores.
DEFAULT_AGREEMENTS = {
    "classifier": 0.97,
    "tagger": 0.97,
    "question answering model": 0.97,
    "reranker": 0.98,
    "embedder": 0.85,
    "language model": 0.9,
}
# The default `max_divergence` where agreement cannot be measured, and the samples that it needs.
DEFAULT_DIVERGENCE, _MIN_SAMPLES_FOR_DIVERGENCE = 0.02, 16
# The measured loss must be within the budget. To allow for new data, the loss plus two standard
# errors must also be within this many times the budget.
_NEW_DATA_MARGIN = 1.2
# There must be enough held-out answers for the budget to allow this many wrong ones. With fewer, a
# model far over the budget could show none by luck.
_MIN_ALLOWED_MISSES = 3
_MIN_EMBEDDINGS = 64  # Among fewer samples, neighbours stay much more easily than among many.
# Batches are split up until there are about `_MIN_BATCHES`. A quarter of them are then held out, up
# to `_MAX_HELD_OUT`.
_MIN_BATCHES, _MAX_HELD_OUT = 16, 256
_MAX_CACHED_BYTES = 256 << 20  # Of the dense model's outputs. The rest are computed again.


@dataclass(frozen=True)
class Budget:
    """A limit on the agreement or on the divergence. With neither, it is the task's default.

    The other fields are for `asp prune`, which checks its final model against the budget.
    """

    min_agreement: float | None = None
    max_divergence: float | None = None
    held_out: Calibration | None = None  # By default, some calibration batches are held out.
    # Fine-tunes a pruned copy of the model in place. All ranks of a distributed job call it.
    recover: Callable[[nn.Module], object] | None = None
    # Quantizes a copy of the model. The result is measured, but not kept.
    quantize: Callable[[nn.Module], nn.Module] | None = None
    notify: Callable[[str], None] = lambda sentence: None  # Tells the user how the search is going.

    def __post_init__(self) -> None:
        agreement, divergence = self.min_agreement, self.max_divergence
        if agreement is not None and divergence is not None:
            raise ValueError("min_agreement and max_divergence are both budgets. Give only one.")
        if agreement is not None and not _is_within(agreement, 1):
            raise ValueError(f"min_agreement must be a number from 0 to 1, got {agreement!r}.")
        if divergence is not None and not _is_within(divergence, math.inf):
            raise ValueError(f"max_divergence must be a non-negative number, got {divergence!r}.")

    def split(
        self, model: nn.Module, batches: Sequence[Batch]
    ) -> tuple[Sequence[Batch], Sequence[Batch]]:
        """Return the calibration batches to fit on, and the batches to check the budget on."""
        if self.held_out:
            # As without a budget, the batches that `distill` validates on stay unseen.
            batches = hold_out(batches)[0] if len(batches) >= MIN_BATCHES_TO_SPARE else batches
            return batches, read_batches(model, self.held_out)
        if len(batches := split_batches(model, batches, _MIN_BATCHES)) < 2:
            raise ValueError(
                "a budget holds some calibration batches out, so it needs two or more."
            )
        return hold_out(batches, min(max(len(batches) // 4, 1), _MAX_HELD_OUT))


def _is_within(value: Any, highest: float) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and bool(0 <= value <= highest)


class Verdict(NamedTuple):
    """How one model does against the budget."""

    usage: float  # It allows for the sampling error.
    figure: str  # Such as "an agreement of 96.2% (standard error 0.4%)".


class BudgetCheck:
    """Measures models on held-out batches. The constructor raises if those cannot judge them."""

    def __init__(self, dense: nn.Module, held_out: Sequence[Batch], budget: Budget) -> None:
        self._dense, self._held_out = dense, held_out
        self._targets: list[object] = []  # The dense model's outputs for the first batches.
        self._min_agreement, self._max_divergence = budget.min_agreement, budget.max_divergence
        if budget.max_divergence is not None:
            return
        metrics, size = Metrics(dense), 0
        with eval_mode(dense):
            for batch in progress(held_out, "Running held-out data", "batch"):
                metrics.add(batch, target := output_of(dense, batch), target)
                size += sum(tensor.nbytes for tensor in tensors_in(target))
                if size <= _MAX_CACHED_BYTES:
                    self._targets.append(target)
        if budget.min_agreement is None:
            self._choose_default(metrics, budget.notify)
        elif problem := _why_not_measurable(metrics, budget.min_agreement):
            raise ValueError(f"{self.name} cannot be checked, because {problem}")

    @property
    def name(self) -> str:
        """Return the budget as its argument is written, such as "min_agreement=0.95"."""
        if self._min_agreement is None:
            return f"max_divergence={self._max_divergence:g}"
        return f"min_agreement={self._min_agreement:g}"

    @property
    def exponent(self) -> int:
        """Return the power of the usage that grows in proportion to the layers' squared errors.

        An answer changes if the error exceeds its margin, so misses grow with the error's size.
        """
        return 1 if self._min_agreement is None else 2

    def measure(self, model: nn.Module, swaps: Sequence[tuple[Weight, Tensor]] = ()) -> Verdict:
        """Judge a model, which runs with each tensor in `swaps` in place of its paired weight."""
        metrics = Metrics(self._dense)
        with eval_mode(model, self._dense):
            for index, batch in enumerate(self._held_out):
                is_cached = index < len(self._targets)
                target = self._targets[index] if is_cached else output_of(self._dense, batch)
                metrics.add(batch, output_of(model, batch, swaps), target)
        if self._min_agreement is None:
            loss, error = metrics.divergence(), metrics.standard_error()
            allowed = self._max_divergence or 0
            figure = f"a divergence of {loss:.3g} (standard error {error:.2g})"
        else:
            found = metrics.agreement()
            assert found is not None  # The constructor has checked that.
            loss, error = 1 - found.value, found.standard_error
            allowed = 1 - self._min_agreement
            figure = f"an agreement of {found.value:.1%} (standard error {error:.1%})"
        on_new_data = (loss + 2 * error) / _NEW_DATA_MARGIN
        # Any model meets min_agreement=0, whatever the sampling error.
        worst = max(loss, on_new_data if self._min_agreement is None else min(on_new_data, 1))
        return Verdict(worst / max(allowed, 1e-30), figure)

    def _choose_default(self, metrics: Metrics, notify: Callable[[str], None]) -> None:
        """Take the task's default agreement if it can be measured, and else a divergence."""
        task = metrics.measure.task if metrics.measure else ""
        problem = _why_not_measurable(metrics, DEFAULT_AGREEMENTS.get(task, 0))
        count = found.size if (found := metrics.agreement()) else 0
        if problem is None:
            self._min_agreement = DEFAULT_AGREEMENTS[task]
            notify(f"Pruning within {self.name}, the default budget for this {task}.")
        # Most of a tagger's tokens are in no entity, so its divergence would hide any damage.
        elif task == "tagger" or (task and count < _MIN_SAMPLES_FOR_DIVERGENCE):
            raise ValueError(
                f"the default budget cannot be checked, because {problem} To prune without a "
                "budget, name a pattern, as in --pattern 2:4."
            )
        else:
            self._max_divergence = DEFAULT_DIVERGENCE
            cause = problem.partition(". ")[0]
            notify(f"Pruning within {self.name}, the default budget here, because {cause}.")


def _why_not_measurable(metrics: Metrics, min_agreement: float) -> str | None:
    """Given the dense model's metrics, return a cause and a remedy as two sentences, or None."""
    if metrics.measure is None:
        return (
            "asp has no agreement measure for this model's outputs. Use max_divergence, or have "
            'the model return {"logits": ...} or {"sentence_embedding": ...}.'
        )
    if min_agreement == 1:
        return "no amount of held-out data can show that every answer stays. Allow some to change."
    found: Agreement | None = metrics.agreement()
    if found is None and metrics.measure.task == "tagger":
        return "the model finds no entities in the held-out data. Give it more text that has some."
    needed = math.ceil(round(_MIN_ALLOWED_MISSES / (1 - min_agreement), 6))
    needed = max(needed, _MIN_EMBEDDINGS if metrics.measure.task == "embedder" else 0)
    if (count := found.size if found else 0) < needed:
        return (
            f"the held-out data has too few {metrics.measure.unit} to judge by: {count:,} of the "
            f"{needed:,} that are needed. Give more calibration data, and in the command raise "
            "--samples."
        )
    return None
