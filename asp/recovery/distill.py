"""`distill`, which fine-tunes a pruned model to match the outputs of its dense teacher.

The *student* is the pruned model. Training changes copies of its weights. Afterwards, the real
weights move some *fraction* of the way to those copies: 0 keeps the starting values, and 1 takes
the trained ones. A few batches are held out of training. They choose the fraction, and they show at
regular *checks* whether training still helps.
"""

from __future__ import annotations

import functools
import math
import numbers
import os
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from asp._compat.language_models import is_causal
from asp._progress import time_left
from asp.calibration.algebra import mixed_precision
from asp.calibration.batches import (
    Batch,
    Calibration,
    eval_mode,
    explain_out_of_memory,
    input_device,
)
from asp.calibration.fast_matmuls import FastMatmuls
from asp.distributed import fsdp
from asp.distributed.processes import from_every_process, from_first_process
from asp.evaluation.comparison import Metrics, output_of
from asp.evaluation.precision import gains_from_bfloat16
from asp.recovery.objective import LossFn, Objective
from asp.recovery.resuming import Progress, RunFile
from asp.recovery.student import Student
from asp.recovery.training_data import TrainingData
from asp.state import model_state
from asp.state.packed import refuse_packed
from asp.state.transaction import Transaction
from asp.state.weights import unwrap

# The default learning rate is a fraction of each tensor's root mean square. If the loss includes
# hidden states, the fraction is `_LR_PER_ERROR` times their relative squared error before training.
_RELATIVE_LR, _LR_PER_ERROR = 1.5e-3, 0.015
_WARMUP_FRACTION = 0.05  # After that, the rate decays linearly to zero.
# The fractions that are tried at the end. With little data, the fully trained weights overfit, and
# a smaller fraction does better.
_FRACTIONS = (1.0, 0.7, 0.5, 0.3, 0.1, 0.0)
# The fractions that are tried at a check. While the learning rate is high, the trained weights are
# noisy, and the point halfway to them shows better what has been learned.
_CHECKED_FRACTIONS = (1.0, 0.5)
# Training stops once `_PATIENCE` checks in a row have not lowered the held-out loss by `_MIN_GAIN`.
_CHECKS, _MIN_STEPS_BETWEEN_CHECKS, _PATIENCE, _MIN_GAIN = 8, 16, 3, 0.005
_SECONDS_BETWEEN_SAVES = 300
_OOM_ADVICE = "Use smaller batches or shorter sequences. Training takes 16 bytes per weight."


def distill(
    model: nn.Module,
    teacher: nn.Module,
    calibration: Calibration,
    *,
    steps: int | None = None,
    lr: float | None = None,
    loss_fn: LossFn | None = None,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
) -> list[float]:
    """Fine-tune a pruned model to match its dense teacher's outputs, keeping its masks.

    It trains float32 copies of the masked weights, biases and norms with Adam, in eval mode, and
    stops early if that does not help on a few held-out batches. Then it interpolates between the
    starting and the trained weights, and keeps the point that does best on those batches. If every
    point is worse than the start, the model is left unchanged, with a warning. A call that raises
    or is interrupted leaves the model either unchanged or fully distilled.

    In a distributed job, call it on every rank. The ranks divide the batches and train together.

    Args:
        model: The pruned model. It may be wrapped in DDP, or sharded by FSDP2.
        teacher: A copy of the model from before pruning.
        calibration: Batches of inputs, as for `prune_model`, without labels. Batches that pruning
            has not seen help most. With `steps` they are streamed, and may be endless.
        steps: The number of optimizer steps, each of which takes one batch on every rank. The
            default is two epochs, and at least 128 steps.
        lr: The peak learning rate. By default, each tensor's is proportional to its magnitude.
        loss_fn: Called as `loss_fn(output, teacher_output)`. The default is the KL divergence of a
            language model's `logits`. For other models, it is the relative squared error of their
            outputs, of their repeated blocks' hidden states, and of an embedder's similarities.
        seed: Seeds the order of the batches.
        checkpoint: A file to save the run in as it goes. If it exists, the run resumes from it.
        save_every: The number of steps between saves. By default, five minutes pass between them.

    Returns:
        The loss of each step, including the steps before a restart.
    """
    model, teacher = unwrap(model), unwrap(teacher)
    _check_arguments(model, teacher, lr, steps=steps, save_every=save_every)
    if save_every is not None and checkpoint is None:
        raise ValueError("save_every needs checkpoint=, the file to save in.")
    data = TrainingData(model, calibration, steps, seed)
    # If the block raises, each `Transaction` puts its model's parameters and attributes back.
    with (
        Transaction(teacher),
        Transaction(model) as transaction,
        torch.inference_mode(False),
        torch.enable_grad(),
        explain_out_of_memory(_OOM_ADVICE),
    ):
        student, file = Student(model, transaction), None
        if checkpoint is not None:
            settings = {"steps": steps and int(steps), "lr": lr and float(lr), "seed": seed}
            file = RunFile(Path(checkpoint), student, teacher, settings)
        with eval_mode(model, teacher), Objective(model, teacher, data.examples, loss_fn) as loss:
            weights = list(student.parameters.values())
            use_bfloat16 = from_first_process(gains_from_bfloat16(model, weights, data.held_out[0]))
            run = _Run(student, teacher, loss, data, use_bfloat16)
            start = run.evaluate([0.0])[0.0]
            rate = lr or _LR_PER_ERROR * start.block_loss or _RELATIVE_LR
            progress = (file and file.restore(start.loss)) or Progress(
                int(steps or data.default_steps), rate, held_out_losses=[start.loss]
            )
            run.train(progress, file, save_every, has_relative_rate=lr is None)
            fraction = _best_fraction(run.evaluate(_FRACTIONS, with_perplexity=not loss_fn))
        fsdp.reshard(teacher)
        if fraction and not data.has_held_out:
            warnings.warn(
                "with only one batch, distill holds none out, so the model may have become worse "
                "on other inputs. Pass two or more batches.",
                stacklevel=2,
            )
        student.write_back(fraction, transaction)
    return progress.losses


class _Score(NamedTuple):
    """The means over the held-out batches, for one fraction."""

    loss: float
    block_loss: float  # The part of the loss that comes from hidden states.
    perplexity: float | None  # Only for a causal language model.

    @property
    def output_loss(self) -> float:
        return self.loss - self.block_loss


@dataclass
class _Run:
    student: Student
    teacher: nn.Module
    objective: Objective
    data: TrainingData
    use_bfloat16: bool

    def train(
        self,
        progress: Progress,
        file: RunFile | None,
        save_every: int | None,
        has_relative_rate: bool,
    ) -> None:
        """Take the steps that are left, and save in `file` as they go and at the end."""
        steps, first_step = progress.steps, len(progress.losses)
        warmup = math.ceil(_WARMUP_FRACTION * steps)
        interval = max(steps // _CHECKS, 2 * len(self.data.held_out), _MIN_STEPS_BETWEEN_CHECKS)
        batches, saved_at = self.data.batches(skip=progress.batches_used), time.monotonic()
        with time_left("Distilling", steps - first_step) as advance:
            while (step := len(progress.losses)) < steps and not _has_stalled(progress):
                batch = next(batches, None)
                is_due = time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
                if save_every:
                    is_due = step % save_every == 0
                # All ranks must stop together, and save together.
                flags = from_every_process((batch is None, is_due))
                has_ended, is_due = map(any, zip(*flags, strict=True))
                if has_ended or batch is None:
                    warnings.warn(f"the data ended after {step} of {steps} steps.", stacklevel=3)
                    break
                if file and is_due and step > first_step:
                    file.save(progress)
                    saved_at = time.monotonic()
                share = min((step + 1) / warmup, (steps - step) / max(1, steps - warmup))
                rate = share * progress.learning_rate
                self.student.set_learning_rate(rate, has_relative_rate)
                compute_loss = functools.partial(self._loss, batch)
                check = functools.partial(_require_finite, step, batch)
                progress.losses.append(self.student.step(compute_loss, check))
                progress.batches_used += self.data.stride
                if (step + 1) % interval == 0 and step + 1 < steps:
                    scores = self.evaluate(_CHECKED_FRACTIONS).values()
                    progress.held_out_losses.append(min(score.loss for score in scores))
                advance(1)
        if file and len(progress.losses) > first_step:
            file.save(progress)

    def _loss(self, batch: Batch) -> Tensor:
        # `FastMatmuls` sends dense CPU matmuls to faster kernels than torch's defaults.
        with mixed_precision(input_device(self.student.model), self.use_bfloat16):
            target = output_of(self.teacher, batch)
            with FastMatmuls():
                output = batch.run(self.student.model)
        return self.objective.loss(output, target, batch).total

    @torch.no_grad()
    def evaluate(
        self, fractions: Sequence[float], with_perplexity: bool = False
    ) -> dict[float, _Score]:
        """Return rank 0's score for each fraction."""
        model, held_out = self.student.model, self.data.held_out
        sums = {fraction: [0.0, 0.0] for fraction in fractions}
        metrics = {f: Metrics(model) for f in fractions if with_perplexity and is_causal(model)}
        autocast = functools.partial(mixed_precision, input_device(model), self.use_bfloat16)
        for batch in held_out:
            with autocast():
                target = output_of(self.teacher, batch)
            for fraction in fractions:
                with self.student.at(fraction), autocast():
                    output = output_of(model, batch)
                loss = self.objective.loss(output, target, batch)
                sums[fraction][0] += float(loss.total) / len(held_out)
                sums[fraction][1] += loss.blocks / len(held_out)
                if fraction in metrics:
                    metrics[fraction].add(batch, output, target)
        perplexities = {fraction: x.comparison().perplexity for fraction, x in metrics.items()}
        scores = {
            f: _Score(loss, blocks, perplexities.get(f)) for f, (loss, blocks) in sums.items()
        }
        if 0 in scores and not math.isfinite(scores[0].loss):
            raise ValueError("the loss is not finite on the held-out batches. Check the data.")
        return from_first_process(scores)


def _has_stalled(progress: Progress) -> bool:
    earlier, latest = progress.held_out_losses[:-_PATIENCE], progress.held_out_losses[-_PATIENCE:]
    return bool(earlier) and not min(latest) < min(earlier) - _MIN_GAIN * abs(min(earlier))


def _require_finite(step: int, batch: Batch, loss: float) -> None:
    if not math.isfinite(loss):
        raise ValueError(
            f"the loss is {loss} at step {step}, on calibration {batch.name}. The model is left as "
            "it was. Check the data, or lower lr."
        )


def _best_fraction(scores: dict[float, _Score]) -> float:
    """Return the fraction with the lowest perplexity or, without perplexities, the lowest loss.

    Only fractions that raise neither the loss nor its part that comes from the model's outputs
    count. If there are none, warn and return 0.
    """
    start = scores.pop(0)
    if no_worse := {
        fraction: score.perplexity or score.loss
        for fraction, score in scores.items()
        if score.loss <= start.loss and score.output_loss <= start.output_loss
    }:
        return min(no_worse, key=no_worse.__getitem__)
    warnings.warn(
        f"distilling raised the held-out loss from {start.output_loss:.4g} to "
        f"{scores[1].output_loss:.4g}, so the model is left as it was. Lower lr, or pass more "
        "batches that pruning has not seen.",
        stacklevel=3,
    )
    return 0.0


def _check_arguments(model: nn.Module, teacher: nn.Module, lr: object, **counts: object) -> None:
    refuse_packed(model, "distilled")  # Compressed inference weights cannot be trained.
    fsdp.refuse_tensor_parallel(model, "distilled")
    if not model_state.masked_weights(model):
        raise ValueError("the model has no masks. Prune it with asp.prune_model first.")
    if teacher is model:
        raise ValueError("the teacher is the model itself. Pass a deepcopy from before pruning.")
    for name, count in counts.items():
        if count is not None and (not isinstance(count, numbers.Integral) or count < 1):
            raise ValueError(f"{name} must be a positive integer, got {count!r}.")
    if lr is not None and not (isinstance(lr, numbers.Real) and 0 < float(lr) < math.inf):
        raise ValueError(f"lr must be a positive number, got {lr!r}.")
