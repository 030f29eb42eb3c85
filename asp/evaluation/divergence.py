"""The divergence of a model's outputs from those of a reference model. It needs no labels.

For an output with `logits`, it is the mean KL divergence per token or sample. For any other output,
it is the squared error divided by the reference's squared norm, averaged over the output's tensors.

In this file, `output` is what the model returns and `target` is what the reference returns.
`padding` flattens a tensor to one row per token or sample, and drops the batch's padding tokens.
The errors mention `asp.distill`, which fine-tunes a pruned model to match the reference. Its loss
is this divergence, unless the user passes a `loss_fn`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from asp.calibration.batches import Padding
from asp.calibration.outputs import field_of, float_tensors_of, logits_of

# A numerator and a denominator. They are kept apart so that each can be summed over batches.
Ratio = tuple[Tensor, Tensor | int]
_LOGITS_PER_CHUNK = 1 << 19


class _KLDivergence(torch.autograd.Function):
    """KL(target ‖ logits), averaged over the rows and computed a chunk of rows at a time.

    The gradient is computed in the forward pass. Plain autograd would instead keep a dozen tensors
    as large as the logits.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        rows, ctx.count = max(1, _LOGITS_PER_CHUNK // logits.shape[1]), max(1, len(logits))
        total, gradient = logits.new_zeros((), dtype=torch.float32), torch.empty_like(logits)
        for *pair, out in zip(*(t.split(rows) for t in (logits, target, gradient)), strict=True):
            # A masked logit is -inf in both tensors. Without the clamp, -inf minus -inf is NaN.
            log_q, log_p = (chunk.float().log_softmax(dim=1).clamp_(min=-80) for chunk in pair)
            p = log_p.exp()
            total += log_p.sub_(log_q).mul_(p).sum()
            out.copy_(log_q.exp_().sub_(p))
        ctx.save_for_backward(gradient)
        return total / ctx.count  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * (grad / ctx.count), None


def divergence(output: object, target: object, padding: Padding) -> Tensor:
    """Return one batch's divergence, without its padding tokens. It is differentiable."""
    return mean_ratio(divergence_ratios(output, target, padding))


def relative_squared_error(output: object, target: object, padding: Padding) -> Tensor:
    """Return the relative squared error of the output's tensors, even if it has logits."""
    return mean_ratio(_squared_error_ratios(output, target, padding))


def divergence_ratios(output: object, target: object, padding: Padding) -> list[Ratio]:
    """Return the ratios whose mean is the divergence."""
    if (logits := logits_of(output)) is None:
        return _squared_error_ratios(output, target, padding)
    rows, target_rows = map(padding.logit_rows, _checked_pair(logits, field_of(target, "logits")))
    return [(_KLDivergence.apply(rows, target_rows) * len(rows), len(rows))]


def _squared_error_ratios(output: object, target: object, padding: Padding) -> list[Ratio]:
    """Return the squared error and the target's squared norm, for each floating-point tensor."""
    tensors, targets, ratios = float_tensors_of(output), float_tensors_of(target), list[Ratio]()
    if not tensors or len(tensors) != len(targets):
        raise ValueError(
            f"the model returns {len(tensors)} floating-point tensors and the reference returns "
            f"{len(targets)}, so asp cannot compare them. For distill, pass a loss_fn."
        )
    for pair in zip(tensors, targets, strict=True):
        rows, target_rows = (padding.output_rows(t).float() for t in _checked_pair(*pair))
        ratios.append(((rows - target_rows).square().sum(), target_rows.square().sum()))
    return ratios


def mean_ratio(ratios: Iterable[Ratio | Tensor]) -> Tensor:
    """Divide each numerator by its denominator, and return the mean of the results."""
    values = [top / torch.as_tensor(bottom).clamp(min=1e-12).to(top) for top, bottom in ratios]
    return torch.stack([value.to(values[0].device) for value in values]).mean()


def _checked_pair(output: Tensor, target: object) -> tuple[Tensor, Tensor]:
    """Return both tensors on the output's device, or raise if their shapes differ."""
    if not isinstance(target, Tensor) or target.shape != output.shape:
        found = list(target.shape) if isinstance(target, Tensor) else "no such output"
        raise ValueError(
            f"the model's output has shape {list(output.shape)} but the reference has {found}, so "
            "asp cannot compare them. For distill, pass a loss_fn."
        )
    return output, target.to(output.device)
