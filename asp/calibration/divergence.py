"""How far a model's outputs lie from its teacher's, with no labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from asp.calibration.batches import Padding
from asp.graph.capture import tensors_in

_LOGITS_AT_ONCE = 1 << 19


class _KL(torch.autograd.Function):
    """A few rows at a time: autograd would hold a dozen tensors of tokens × vocabulary."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, wanted: Tensor) -> Tensor:
        rows, count = max(1, _LOGITS_AT_ONCE // logits.shape[1]), max(1, len(logits))
        total, slopes = logits.new_zeros((), dtype=torch.float32), torch.empty_like(logits)
        for *pair, slope in zip(
            *(each.split(rows) for each in (logits, wanted, slopes)), strict=True
        ):
            # A masked logit is -inf in both.
            ours, theirs = (each.float().log_softmax(dim=1).clamp_(min=-80) for each in pair)
            chances = theirs.exp()
            total += theirs.sub_(ours).mul_(chances).sum()
            slope.copy_(ours.exp_().sub_(chances))
        ctx.save_for_backward(slopes)
        ctx.count = count
        return total / count

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * (grad / ctx.count), None


def divergence(output: Any, target: Any, padding: Padding) -> Tensor:
    """KL per token for `logits`; otherwise the squared error, relative to the target's size."""
    logits, wanted = (_field(each, "logits") for each in (output, target))
    if isinstance(logits, Tensor) and logits.dim() in (2, 3) and logits.shape[-1] > 1:
        return _KL.apply(*map(padding.rows, _paired(logits, wanted)))  # type: ignore[no-any-return]
    return output_error(output, target, padding)


def output_error(output: Any, target: Any, padding: Padding) -> Tensor:
    ours_all, theirs_all = floats_of(output), floats_of(target)
    if not ours_all or len(ours_all) != len(theirs_all):
        raise ValueError(
            f"the model returns {len(ours_all)} floating-point tensors and the teacher "
            f"{len(theirs_all)}, so asp cannot compare them. distill takes a loss_fn."
        )
    errors = [relative_error(*pair, padding) for pair in zip(ours_all, theirs_all, strict=True)]
    return torch.stack([each.to(errors[0].device) for each in errors]).mean()


def relative_error(output: Tensor, target: Tensor, padding: Padding) -> Tensor:
    ours, theirs = (
        padding.rows(torch.atleast_1d(each)).float() for each in _paired(output, target)
    )
    return (ours - theirs).square().sum() / theirs.square().sum().clamp(min=1e-12)


def floats_of(output: Any) -> list[Tensor]:
    if isinstance(output, Mapping):
        output = [value for key, value in output.items() if key != "loss"]
    return [each for each in tensors_in(output) if each.is_floating_point()]


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _paired(output: Tensor, target: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(target, Tensor) or target.shape != output.shape:
        theirs = list(target.shape) if isinstance(target, Tensor) else "no such output"
        raise ValueError(
            f"the model's output has shape {list(output.shape)} and the teacher's {theirs}, so "
            "asp cannot compare them. distill takes a loss_fn."
        )
    return output, target.to(output.device)
