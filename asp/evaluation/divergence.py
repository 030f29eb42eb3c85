"""How far a model's outputs lie from its teacher's, with no labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from asp.calibration.batches import Padding
from asp.calibration.outputs import field_of, floats_of, logits_of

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


Term = tuple[Tensor, Tensor | int]  # a numerator and a denominator, which add up over batches


def divergence(output: Any, target: Any, padding: Padding) -> Tensor:
    """KL per token for `logits`; otherwise the squared error, relative to the target's size."""
    return mean_ratio(divergence_terms(output, target, padding))


def divergence_terms(output: Any, target: Any, padding: Padding) -> list[Term]:
    if (logits := logits_of(output)) is None:
        return _error_terms(output, target, padding)
    ours, theirs = map(padding.logit_rows, _paired(logits, field_of(target, "logits")))
    return [(_KL.apply(ours, theirs) * len(ours), len(ours))]


def mean_ratio(terms: Sequence[Term]) -> Tensor:
    ratios = [above / torch.as_tensor(below).clamp(min=1e-12).to(above) for above, below in terms]
    return torch.stack([each.to(ratios[0].device) for each in ratios]).mean()


def output_error(output: Any, target: Any, padding: Padding) -> Tensor:
    return mean_ratio(_error_terms(output, target, padding))


def _error_terms(output: Any, target: Any, padding: Padding) -> list[Term]:
    ours, theirs = floats_of(output), floats_of(target)
    if not ours or len(ours) != len(theirs):
        raise ValueError(
            f"the model returns {len(ours)} floating-point tensors and its reference "
            f"{len(theirs)}, so asp cannot compare them. distill takes a loss_fn."
        )
    return [error_term(*pair, padding) for pair in zip(ours, theirs, strict=True)]


def error_term(output: Tensor, target: Tensor, padding: Padding) -> Term:
    ours, theirs = (padding.output_rows(each).float() for each in _paired(output, target))
    return (ours - theirs).square().sum(), theirs.square().sum()


def _paired(output: Tensor, target: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(target, Tensor) or target.shape != output.shape:
        theirs = list(target.shape) if isinstance(target, Tensor) else "no such output"
        raise ValueError(
            f"the model's output has shape {list(output.shape)} and its reference's {theirs}, so "
            "asp cannot compare them. distill takes a loss_fn."
        )
    return output, target.to(output.device)
