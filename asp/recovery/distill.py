"""`distill`."""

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
    evaluating,
    memory_advice,
    read_batches,
    with_batch_context,
)
from asp.calibration.fast_matmuls import FastProducts
from asp.distributed import fsdp
from asp.evaluation.comparison import Totals, output_of
from asp.evaluation.divergence import divergence, logits_of, output_error
from asp.evaluation.holdout import FEWEST_TO_SPARE, set_aside, split, with_set_aside
from asp.recovery.block_outputs import Blocks
from asp.state import model_state, replicas
from asp.state.packed import refuse_packed
from asp.state.transaction import Transaction, overwrite
from asp.state.weights import Weight, holding, unwrap, weights_of

_EPOCHS, _FEWEST_STEPS = 2, 128
_FEWEST_PIECES = 60  # of the data: for the same work, more and smaller steps learn more
_RELATIVE_RATE = 1.5e-3  # of a tensor's root mean square
_OUTPUT_SHARE = 0.1  # beside the blocks: a confident classifier's KL is all noise and spikes
_WARM_UP = 0.05
_FLOAT16_SCALE = 256.0
# Of the way from the start to the trained weights. With little data, the last of it only learns
# that data by heart.
_SHARES = (1.0, 0.7, 0.5, 0.3, 0.1, 0.0)
_ADVICE = "Use smaller batches or shorter sequences. Each trained weight also takes 16 bytes."


def distill(
    model: nn.Module,
    teacher: nn.Module,
    calibration: Calibration,
    *,
    steps: int | None = None,
    lr: float | None = None,
    loss_fn: Callable[[Any, Any], Tensor] | None = None,
    seed: int = 0,
) -> list[float]:
    """Fine-tune a pruned model towards its dense teacher's outputs, under its masks.

    It trains float32 copies of the masked weights, biases and norms with Adam, in eval mode, and
    writes them back at the end. So a call that raises or is interrupted leaves the model as it
    was, or else wholly distilled. The model goes as far towards the copies as is best on a few
    batches that it held out. If every step is for the worse, it stays as it was, with a warning.

    Args:
        model: The pruned model.
        teacher: A copy of it from before pruning.
        calibration: Batches of inputs, as for `prune_model`. They need no labels, and what a
            generator gives past 256 MB waits on disk. With `steps`, it may be endless.
        steps: By default two passes over the data, and at least 128 steps.
        lr: The peak learning rate. By default each tensor's is relative to its own size.
        loss_fn: `loss_fn(output, teacher_output)`. By default the KL divergence of a language
            model's `logits`, and the relative squared error of any other's blocks and
            outputs.
        seed: For the order of the batches.

    Returns:
        Each step's loss.
    """
    wrapped, model, teacher = model, unwrap(model), unwrap(teacher)
    _check(model, teacher, steps, lr)
    batches = read_batches(model, calibration, most=steps and with_set_aside(steps))
    batches = held_out = split(model, batches, FEWEST_TO_SPARE)
    if is_checked := len(batches) > 1:
        batches, held_out = set_aside(batches)
    batches = split(model, batches, _FEWEST_PIECES)
    steps = steps or max(_EPOCHS * len(batches), _FEWEST_STEPS)
    with Transaction(teacher), Transaction(model):
        student, losses, share = _train(model, teacher, batches, held_out, steps, lr, loss_fn, seed)
        if share:
            if not is_checked:
                warnings.warn(
                    "with one batch, distilling holds none out, and may have made the model worse "
                    "on other inputs. Give it two or more.",
                    stacklevel=2,
                )
            student.write_back(share)
    for wrapper in replicas.wrappers_in(wrapped):
        replicas.share(wrapper)
    return losses


def _train(
    model: nn.Module,
    teacher: nn.Module,
    batches: Sequence[Batch],
    held_out: Sequence[Batch],
    steps: int,
    lr: float | None,
    loss_fn: Callable[[Any, Any], Tensor] | None,
    seed: int,
) -> tuple[_Student, list[float], float]:
    """The trained copies, each step's loss, and the best share of the way towards the copies."""
    blocks = Blocks(model, teacher)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        evaluating(model, teacher),
        blocks.watched(),
        memory_advice(_ADVICE),
    ):
        student = _Student(model, lr, steps)
        losses: list[float] = []
        order = torch.Generator().manual_seed(seed)
        epochs = (
            torch.randperm(len(batches), generator=order, device="cpu")
            for _ in range(math.ceil(steps / len(batches)))
        )
        for number in progress(torch.cat(list(epochs))[:steps].tolist(), "Distilling", "step"):
            batch = batches[number]
            target = output_of(teacher, batch)
            args, kwargs = batch.fresh(model)
            padding = Padding(model, args, kwargs)
            values = student.values()
            with holding(values), with_batch_context(batch, model), FastProducts():
                output = model(*args, **kwargs)
            if loss_fn is not None:
                loss = loss_fn(output, target)
            elif (inner := blocks.error(output, padding)) is None:
                loss = divergence(output, target, padding)
            else:
                share = 1 if logits_of(output) is None else _OUTPUT_SHARE
                loss = inner + share * output_error(output, target, padding)
                if lr is None and not losses:  # little is left to mend after calibrated pruning
                    student.scale_rate(min(max(2 * math.sqrt(inner.item()), 0.25), 1))
            del output, target
            losses.append(loss.item())
            if not math.isfinite(losses[-1]):
                raise ValueError(
                    f"the loss is {losses[-1]} at step {len(losses) - 1}, on calibration batch "
                    f"{batch.number}, so the model is left as it was. Check the data, or lower lr."
                )
            with holding(values):  # activation checkpointing runs the layers again
                student.learn(loss)
            del values
        losses_by_share, perplexities = _held_out(model, teacher, student, held_out, loss_fn)
    before, after = losses_by_share.pop(0.0), losses_by_share[1.0]
    if no_worse := [share for share, loss in losses_by_share.items() if loss <= before]:
        return student, losses, min(no_worse, key=(perplexities or losses_by_share).__getitem__)
    warnings.warn(
        f"distilling raised the held-out loss from {before:.4g} to {after:.4g}, so the model is "
        "left as it was. Lower lr, or give it more data, with batches that pruning has not seen.",
        stacklevel=3,
    )
    return student, losses, 0.0


@torch.no_grad()
def _held_out(
    model: nn.Module,
    teacher: nn.Module,
    student: _Student,
    batches: Sequence[Batch],
    loss_fn: Callable[[Any, Any], Tensor] | None,
) -> tuple[dict[float, float], dict[float, float]]:
    """By share of the way: `compare`'s divergence and any perplexity, or the user's own loss."""
    totals, losses = {each: Totals(model) for each in _SHARES}, dict.fromkeys(_SHARES, 0.0)
    for batch in batches:
        target = output_of(teacher, batch)
        for share in _SHARES:
            with holding(student.values(share) if share else []):
                output = output_of(model, batch)
            if loss_fn is None:
                totals[share].add(batch, output, target)
            else:
                losses[share] += float(loss_fn(output, target)) / len(batches)
    if loss_fn is not None:
        return losses, {}
    found = {share: each.comparison() for share, each in totals.items()}
    return (
        {share: each.divergence for share, each in found.items()},
        {share: each.perplexity for share, each in found.items() if each.perplexity},
    )


class _Student:
    def __init__(self, model: nn.Module, lr: float | None, steps: int) -> None:
        self._model, self._weights = model, weights_of(model)
        self._parameters = {weight.name: weight.tensor for weight in self._weights}
        self._masks = {weight.name: mask for weight, mask in model_state.masked_weights(model)}
        for name, mask in self._masks.items():
            if not mask.follow(self._parameters[name]):
                raise ValueError(
                    f"{name!r} has lost its pattern. Call asp.apply_masks(model) first."
                )
        # Embeddings and heads are not what pruning harmed, and would only learn the data by heart.
        is_frozen = not any(self._parameters[name].requires_grad for name in self._masks)
        self._trained = {
            name: each.detach()
            .to(torch.promote_types(each.dtype, torch.float32), copy=True)
            .requires_grad_()
            for name, each in self._parameters.items()
            if (name in self._masks or (each.dim() == 1 and each.is_floating_point()))
            and (each.requires_grad or is_frozen)
        }
        sizes = {
            name: each.detach().square().mean().sqrt().item()
            for name, each in self._trained.items()
        }
        usual = torch.tensor([sizes[name] for name in sizes if name in self._masks]).median().item()
        groups = [
            {
                "params": [each],
                "lr": lr or _RELATIVE_RATE * (sizes[name] if name in self._masks else usual),
            }
            for name, each in self._trained.items()
        ]
        is_fusable = all(each.device.type in ("cpu", "cuda") for each in self._trained.values())
        self._optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=is_fusable)
        rise = math.ceil(_WARM_UP * steps)
        self._scheduler = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda t: min((t + 1) / rise, (steps - t) / max(1, steps - rise))
        )
        has_float16 = any(each.dtype is torch.float16 for each in self._parameters.values())
        self._scale = _FLOAT16_SCALE if has_float16 else 1.0

    def values(self, share: float = 1.0) -> list[tuple[Weight, Tensor]]:
        return [
            (each, self._value(each.name, share).to(each.tensor.dtype)) for each in self._weights
        ]

    def _value(self, name: str, share: float) -> Tensor:
        start = self._parameters[name].detach()
        if (trained := self._trained.get(name)) is None:
            return start
        return trained if share == 1 else start.to(trained.dtype).lerp(trained, share)

    def scale_rate(self, factor: float) -> None:
        self._scheduler.base_lrs = [factor * rate for rate in self._scheduler.base_lrs]
        for group in self._optimizer.param_groups:
            group["lr"] *= factor

    def learn(self, loss: Tensor) -> None:
        (loss * self._scale).backward(inputs=list(self._trained.values()))
        for name, mask in self._masks.items():  # Adam then leaves the pruned entries at zero
            if name in self._trained and (gradient := self._trained[name].grad) is not None:
                mask.zero_pruned(gradient)
        norm = nn.utils.get_total_norm(
            [e.grad for e in self._trained.values() if e.grad is not None]
        )
        if norm.isfinite():
            self._optimizer.step()
            self._scheduler.step()
        elif self._scale > 1:
            self._scale /= 4
        else:
            name = next(
                name
                for name, each in self._trained.items()
                if each.grad is not None and not each.grad.norm().isfinite()
            )
            raise ValueError(
                f"the gradient of {name!r} is not finite, so the model is left as it was."
            )
        self._optimizer.zero_grad()

    def write_back(self, share: float) -> None:
        with torch.no_grad():
            for name, trained in self._trained.items():
                trained.copy_(self._value(name, share))
        with Transaction(self._model) as change:
            change.finish(self._overwrite_weights)

    def _overwrite_weights(self) -> None:
        """It may run again after an interrupt, so it does not read the model's weights."""
        for name, trained in self._trained.items():
            overwrite(self._parameters[name], trained)
            if name in self._masks:
                self._masks[name].zero_pruned(self._parameters[name])


def _check(model: nn.Module, teacher: nn.Module, steps: int | None, lr: float | None) -> None:
    refuse_packed(model, "distilled")
    fsdp.refuse_sharded(model, "distilled")
    if not model_state.masked_weights(model):
        raise ValueError("the model has no masks. Prune it with asp.prune_model first.")
    if teacher is model:
        raise ValueError(
            "the teacher is the model itself. Keep a copy.deepcopy from before pruning."
        )
    if steps is not None and (not isinstance(steps, numbers.Integral) or steps < 1):
        raise ValueError(f"steps must be a whole number from 1, got {steps!r}.")
    if lr is not None and not (isinstance(lr, numbers.Real) and 0 < lr < math.inf):
        raise ValueError(f"lr must be a number above 0, got {lr!r}.")
