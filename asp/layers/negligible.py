"""Layers that are too small for pruning to gain anything, and lose much by it."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from asp.distributed.sharding import is_sharded
from asp.layers.candidates import Candidate
from asp.state import model_state

_SMALL_SHARE = 0.01  # of all the entries that could be pruned
_ALWAYS_TINY, _TINY_IF_SMALL = 2, 7  # outputs
_SMALL_FORMULA, _LARGEST_FORMULA = 1 << 12, 1 << 16  # entries
_MOST_MAGNITUDES = 256  # learned weights have more, also in bfloat16
_INT8_STEPS = 127


def skip_negligible(chosen: Sequence[Candidate]) -> None:
    """Unless the model has no other layers. One that has a mask stays chosen."""
    tensors = [each.weight.tensor for each in chosen]
    if any(map(nn.parameter.is_lazy, tensors)):
        return
    total = sum(each.numel() for each in tensors)
    is_trained = 2 * sum(each.numel() for each in tensors if each.requires_grad) > total
    reasons = [
        None if model_state.mask_of(c.weight) else _reason(c, total, is_trained) for c in chosen
    ]
    if not all(reasons):
        for candidate, reason in zip(chosen, reasons, strict=True):
            candidate.skipped = reason


def _reason(candidate: Candidate, total: int, is_trained: bool) -> str | None:
    tensor, module = candidate.weight.tensor, candidate.weight.places[0].module
    is_small = tensor.numel() < _SMALL_SHARE * total
    is_set_apart = is_trained and is_small and tensor.numel() < _SMALL_FORMULA
    if not tensor.requires_grad and (is_set_apart or _repeats_values(candidate)):
        return "a fixed formula: it is frozen, and small or made of a few values"
    outputs = getattr(module, "out_channels", None)
    if tensor.dim() == 2:
        outputs = tensor.shape[1 - candidate.input_dim]
    if isinstance(outputs, int) and outputs <= (_TINY_IF_SMALL if is_small else _ALWAYS_TINY):
        return f"a tiny head: with {outputs} output{'s' * (outputs > 1)}, pruning gains nothing"
    return None


def _repeats_values(candidate: Candidate) -> bool:
    """As a cosine transform, a wavelet or a weighted sum of bins does."""
    tensor = candidate.weight.tensor
    if tensor.numel() > _LARGEST_FORMULA or tensor.is_meta or is_sharded(tensor):
        return False
    values = tensor.detach().float()
    magnitudes = (values.abs() / values.abs().amax()).round(decimals=5).unique()
    if (values == values.round()).all():
        return True
    codes = magnitudes * _INT8_STEPS
    was_int8 = len(magnitudes) > 2 and (codes - codes.round()).abs().max() < 0.01
    most = min(*tensor.shape[:2], _MOST_MAGNITUDES) + 1
    return not was_int8 and len(magnitudes) <= most < values.numel()
