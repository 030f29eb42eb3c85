"""How far a model's outputs lie from its teacher's, with no labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asp.calibration.batches import Padding
from asp.graph.capture import tensors_in


def divergence(output: Any, target: Any, padding: Padding) -> Tensor:
    """KL per token for `logits`; otherwise the squared error, relative to the target's size."""
    logits, wanted = (_field(each, "logits") for each in (output, target))
    if isinstance(logits, Tensor) and logits.dim() in (2, 3) and logits.shape[-1] > 1:
        ours, theirs = (
            padding.rows(each).float().log_softmax(dim=1) for each in _paired(logits, wanted)
        )
        theirs = theirs.clamp(min=-1e4)  # a masked logit is -inf in both
        return F.kl_div(ours.clamp(min=-1e4), theirs, reduction="sum", log_target=True) / max(
            1, len(ours)
        )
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
