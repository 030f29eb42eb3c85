"""`distill`, which fine-tunes a pruned model to match the outputs of its dense teacher.

The *student* is the pruned model, whose *masks* mark the entries that pruning kept. Training
changes float32 copies of its weights. Afterwards, the real weights move some *fraction* of the way
to those copies: 0 keeps the starting values, and 1 takes the trained ones. A few batches are held
out of training to choose the fraction.
"""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from asp._progress import progress
from asp.calibration.batches import (
    Batch,
    Calibration,
    Padding,
    eval_mode,
    explain_out_of_memory,
    read_batches,
)
from asp.calibration.fast_matmuls import FastMatmuls
from asp.calibration.outputs import logits_of
from asp.distributed import fsdp
from asp.evaluation import holdout
from asp.evaluation.comparison import Metrics, output_of
from asp.evaluation.divergence import divergence, relative_squared_error
from asp.recovery.block_outputs import BlockOutputs
from asp.state import model_state, replicas
from asp.state.packed import refuse_packed
from asp.state.transaction import Transaction, overwrite
from asp.state.weights import Weight, substituted_weights, unwrap, weights_of

LossFn = Callable[[Any, Any], Tensor]
_EPOCHS, _MIN_STEPS = 2, 128  # For the default number of steps.
# With fewer batches, each is split up. For the same work, more and smaller steps learn more.
_MIN_BATCHES = 60
_RELATIVE_LR = 1.5e-3  # The default learning rate, as a fraction of a tensor's root mean square.
# A classifier's loss is the error of its blocks' (repeated layers') outputs, plus this factor times
# the relative squared error of its logits. The KL divergence of the logits is not used, because it
# is noisy and spiky when the classifier is confident.
_LOGIT_WEIGHT = 0.1
_WARMUP_FRACTION = 0.05
_FLOAT16_LOSS_SCALE = 256.0
# The fractions that are tried on the held-out batches. With little data, the fully trained weights
# overfit, and a smaller fraction does better.
_FRACTIONS = (1.0, 0.7, 0.5, 0.3, 0.1, 0.0)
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
) -> list[float]:
    """Fine-tune a pruned model to match its dense teacher's outputs, keeping its masks.

    It trains float32 copies of the masked weights, biases and norms with Adam, in eval mode. Then
    it interpolates between the starting and the trained weights, and keeps the point that does best
    on a few held-out batches. If every point is worse than the start, the model is left unchanged,
    with a warning. A call that raises or is interrupted leaves the model either unchanged or fully
    distilled.

    Args:
        model: The pruned model.
        teacher: A copy of the model from before pruning.
        calibration: Batches of inputs, as for `prune_model`, without labels. A generator's batches
            beyond 256 MB are stored in a temporary file. With `steps`, it may be endless.
        steps: The number of optimizer steps. The default is two epochs, and at least 128 steps.
        lr: The peak learning rate. By default, each tensor's is proportional to its magnitude.
        loss_fn: Called as `loss_fn(output, teacher_output)`. The default is the KL divergence of a
            language model's `logits`. For other models, it is the relative squared error of their
            final outputs and of the outputs of their repeated blocks, such as transformer layers.
        seed: Seeds the order of the batches.

    Returns:
        The loss of each step.
    """
    wrapped, model, teacher = model, unwrap(model), unwrap(teacher)
    _check_arguments(model, teacher, steps, lr)
    # With `steps`, read only one batch for each step, plus those that will be held out.
    batches = read_batches(model, calibration, limit=steps and holdout.batches_needed(steps))
    # Split the batches until there are about `MIN_BATCHES_TO_SPARE` (16), so that holding one out
    # costs little data. A single batch that cannot be split both trains and chooses the fraction.
    batches = held_out = holdout.split_batches(model, batches, holdout.MIN_BATCHES_TO_SPARE)
    if has_held_out := len(batches) > 1:
        batches, held_out = holdout.hold_out(batches)  # 1/32 of them, rounded up, and at most 32.
    batches = holdout.split_batches(model, batches, _MIN_BATCHES)
    steps = steps or max(_EPOCHS * len(batches), _MIN_STEPS)
    # If the block raises, each `Transaction` puts its model's parameters and attributes back.
    with Transaction(teacher), Transaction(model), eval_mode(model, teacher):
        with torch.inference_mode(False), torch.enable_grad(), explain_out_of_memory(_OOM_ADVICE):
            student = _Student(model, lr, steps)
            losses = _train(student, teacher, batches, loss_fn, seed)
            fraction = _best_fraction(*_evaluate(student, teacher, held_out, loss_fn))
        if fraction and not has_held_out:
            warnings.warn(
                "with only one batch, distill holds none out, so the model may have become worse "
                "on other inputs. Pass two or more batches.",
                stacklevel=2,
            )
        if fraction:
            student.write_back(fraction)
    replicas.share_first_ranks_result(wrapped)  # Under DDP, all ranks take rank 0's weights.
    return losses


def _train(
    student: _Student, teacher: nn.Module, data: Sequence[Batch], loss_fn: LossFn | None, seed: int
) -> list[float]:
    """Train the student's copies of the weights, and return each step's loss."""
    model, losses, generator = student.model, list[float](), torch.Generator().manual_seed(seed)
    order: list[int] = []
    while len(order) < student.steps:
        order += torch.randperm(len(data), generator=generator, device="cpu").tolist()
    with BlockOutputs(model, teacher) as blocks:
        for step, index in enumerate(progress(order[: student.steps], "Distilling", "step")):
            batch = data[index]
            # `padding` lets the losses leave out the batch's padding tokens.
            target, padding = output_of(teacher, batch), Padding(model, batch)
            # `substituted_weights` makes the model run with these trainable copies.
            values = student.values()
            # `FastMatmuls` sends dense CPU matmuls to faster kernels than torch's defaults.
            with substituted_weights(values), FastMatmuls():
                output = batch.run(model)
            if loss_fn is not None:
                loss = loss_fn(output, target)
            elif (block_loss := blocks.loss(output, padding)) is None:
                # The blocks' outputs cannot be compared, or the logits are at least as large as the
                # last block's output, as in a language model. `divergence` is the KL divergence of
                # the logits or, without logits, the relative squared error.
                loss = divergence(output, target, padding)
            else:
                scale = 1 if logits_of(output) is None else _LOGIT_WEIGHT
                loss = block_loss + scale * relative_squared_error(output, target, padding)
                if step == 0:
                    student.adapt_default_lr(block_loss.item())
            del output, target
            losses.append(loss.item())
            if not math.isfinite(losses[-1]):
                raise ValueError(
                    f"the loss is {losses[-1]} at step {step}, on calibration batch "
                    f"{batch.number}. The model is left as it was. Check the data, or lower lr."
                )
            # Activation checkpointing runs the layers again during the backward pass.
            with substituted_weights(values):
                student.step(loss)
            del values
    return losses


@torch.no_grad()
def _evaluate(
    student: _Student, teacher: nn.Module, held_out: Sequence[Batch], loss_fn: LossFn | None
) -> tuple[dict[float, float], dict[float, float]]:
    """Return the held-out loss by fraction, and the perplexity by fraction.

    The loss is the user's `loss_fn`, or else the divergence from the teacher that `asp.compare`
    reports. The perplexities are empty with a `loss_fn`, or if the model is no causal language
    model.
    """
    metrics = {fraction: Metrics(student.model) for fraction in _FRACTIONS}
    losses = dict.fromkeys(_FRACTIONS, 0.0)
    for batch in held_out:
        target = output_of(teacher, batch)
        for fraction in _FRACTIONS:
            output = output_of(student.model, batch, student.values(fraction) if fraction else [])
            if loss_fn is None:
                metrics[fraction].add(batch, output, target)
            else:
                losses[fraction] += float(loss_fn(output, target)) / len(held_out)
    if loss_fn is not None:
        return losses, {}
    results = {fraction: metrics[fraction].comparison() for fraction in _FRACTIONS}
    perplexities = {f: result.perplexity for f, result in results.items() if result.perplexity}
    return {fraction: result.divergence for fraction, result in results.items()}, perplexities


def _best_fraction(losses: dict[float, float], perplexities: dict[float, float]) -> float:
    """Return the fraction with the lowest perplexity or, without perplexities, the lowest loss.

    Only fractions that do not raise the loss count. If there are none, warn and return 0.
    """
    if no_worse := [fraction for fraction in losses if fraction and losses[fraction] <= losses[0]]:
        return min(no_worse, key=(perplexities or losses).__getitem__)
    warnings.warn(
        f"distilling raised the held-out loss from {losses[0]:.4g} to {losses[1]:.4g}, so the "
        "model is left as it was. Lower lr, or pass more batches that pruning has not seen.",
        stacklevel=3,
    )
    return 0.0


class _Student:
    """Float32 copies of a model's trainable weights, and their optimizer.

    The model's own weights do not change until `write_back`.
    """

    def __init__(self, model: nn.Module, lr: float | None, steps: int) -> None:
        self.model, self.steps, self._lr, self._weights = model, steps, lr, weights_of(model)
        self._masks = {weight.name: mask for weight, mask in model_state.masked_weights(model)}
        self._parameters = {weight.name: weight.tensor for weight in self._weights}
        for name, mask in self._masks.items():
            # Raise if the weight has become dense again despite its mask.
            mask.require_pattern(self._parameters[name], "distilling")
        # If the user froze all the masked weights, as for inference, `requires_grad` is ignored.
        is_frozen = not any(self._parameters[name].requires_grad for name in self._masks)
        self._trained: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            # Embeddings and heads are left out: pruning did not change them, and they overfit.
            is_bias_or_norm = parameter.dim() == 1 and parameter.is_floating_point()
            if (name in self._masks or is_bias_or_norm) and (parameter.requires_grad or is_frozen):
                dtype = torch.promote_types(parameter.dtype, torch.float32)
                self._trained[name] = parameter.detach().to(dtype, copy=True).requires_grad_()
        masked = {name: t.detach() for name, t in self._trained.items() if name in self._masks}
        rms = {name: tensor.square().mean().sqrt().item() for name, tensor in masked.items()}
        median_rms = torch.tensor(list(rms.values())).median().item()  # For biases and norms.
        groups = [
            {"params": [tensor], "lr": lr or _RELATIVE_LR * rms.get(name, median_rms)}
            for name, tensor in self._trained.items()
        ]
        can_fuse = all(tensor.device.type in ("cpu", "cuda") for tensor in self._trained.values())
        self._optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=can_fuse)
        warmup = math.ceil(_WARMUP_FRACTION * steps)  # Then the rate decays linearly to zero.
        self._scheduler = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda t: min((t + 1) / warmup, (steps - t) / max(1, steps - warmup))
        )
        has_float16 = any(tensor.dtype is torch.float16 for tensor in self._parameters.values())
        self._loss_scale = _FLOAT16_LOSS_SCALE if has_float16 else 1.0

    def values(self, fraction: float = 1.0) -> list[tuple[Weight, Tensor]]:
        """Pair each of the model's weights with the values to run it with, in the weight's dtype.

        The values lie `fraction` of the way from the weight's own values to the trained ones.
        """
        return [(w, self._interpolate(w.name, fraction).to(w.tensor.dtype)) for w in self._weights]

    def _interpolate(self, name: str, fraction: float) -> Tensor:
        start = self._parameters[name].detach()
        if (trained := self._trained.get(name)) is None:
            return start
        return trained if fraction == 1 else start.to(trained.dtype).lerp(trained, fraction)

    def adapt_default_lr(self, block_loss: float) -> None:
        """Lower the default learning rate, by up to 4×, if the first block loss is below 0.25."""
        factor = 1 if self._lr else min(max(2 * math.sqrt(block_loss), 0.25), 1)
        self._scheduler.base_lrs = [factor * rate for rate in self._scheduler.base_lrs]
        for group in self._optimizer.param_groups:
            group["lr"] *= factor

    def step(self, loss: Tensor) -> None:
        """Take one optimizer step. If float16 gradients overflow, lower the loss scale instead."""
        # Adam is invariant to the scale of its gradients, so they need no unscaling.
        (loss * self._loss_scale).backward(inputs=list(self._trained.values()))
        gradients = {name: t.grad for name, t in self._trained.items() if t.grad is not None}
        for name in gradients.keys() & self._masks.keys():
            self._masks[name].zero_pruned(gradients[name])  # Adam then keeps these entries at zero.
        if nn.utils.get_total_norm(gradients.values()).isfinite():
            self._optimizer.step()
            self._scheduler.step()
        elif self._loss_scale > 1:
            self._loss_scale /= 4
        else:
            name = max(gradients, key=lambda key: gradients[key].norm().nan_to_num(math.inf).item())
            raise ValueError(f"{name!r} has a NaN or inf gradient. The model is left as it was.")
        self._optimizer.zero_grad()

    def write_back(self, fraction: float) -> None:
        """Move the model's own weights `fraction` of the way to the trained ones."""
        with torch.no_grad():
            for name, trained in self._trained.items():
                trained.copy_(self._interpolate(name, fraction))
        with Transaction(self.model) as transaction:
            transaction.finish(self._overwrite_weights)  # If interrupted, it is run again.

    def _overwrite_weights(self) -> None:
        # A second run must give the same result, so this must not read the model's weights.
        for name, trained in self._trained.items():
            overwrite(self._parameters[name], trained)
            if name in self._masks:
                self._masks[name].zero_pruned(self._parameters[name])


def _check_arguments(model: nn.Module, teacher: nn.Module, steps: object, lr: object) -> None:
    refuse_packed(model, "distilled")  # Compressed inference weights cannot be trained.
    fsdp.refuse_sharded(model, "distilled")
    if not model_state.masked_weights(model):
        raise ValueError("the model has no masks. Prune it with asp.prune_model first.")
    if teacher is model:
        raise ValueError("the teacher is the model itself. Pass a deepcopy from before pruning.")
    if steps is not None and (not isinstance(steps, numbers.Integral) or steps < 1):
        raise ValueError(f"steps must be a positive integer, got {steps!r}.")
    if lr is not None and not (isinstance(lr, numbers.Real) and 0 < float(lr) < math.inf):
        raise ValueError(f"lr must be a positive number, got {lr!r}.")
