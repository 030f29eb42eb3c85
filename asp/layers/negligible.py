"""Skips layers where pruning would gain no speed but could do much damage.

There are two kinds: output heads with very few outputs, and frozen weights that hold a fixed
formula, such as a cosine transform, instead of learned values.

A `Candidate` is a weight that might be pruned. Its `skipped` is the reason to leave it dense, and
its `input_dim` is the dimension that its matmul sums over.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from asp.distributed.sharding import is_sharded
from asp.layers.candidates import Candidate
from asp.state import model_state

_SMALL_FRACTION = 0.01  # A layer is small if it has less than this share of all prunable entries.
# Any layer with at most `_MAX_HEAD_OUTPUTS` outputs counts as a tiny output head. If the layer is
# also small, as defined above, the limit is `_MAX_SMALL_HEAD_OUTPUTS` instead.
_MAX_HEAD_OUTPUTS, _MAX_SMALL_HEAD_OUTPUTS = 2, 7
# A frozen small layer counts as a formula if it has fewer entries than this, provided that over
# half of the model's prunable entries are trainable.
_MAX_FROZEN_ENTRIES = 1 << 12
_MAX_INSPECTED_ENTRIES = 1 << 16  # A weight with more entries never counts as a formula.
_MAX_DISTINCT_MAGNITUDES = 256  # Learned weights have more, even in bfloat16.
_INT8_MAX = 127


def skip_negligible(candidates: Sequence[Candidate]) -> None:
    """Set `skipped` on the negligible candidates, unless that would leave nothing to prune.

    A weight that already has a mask from earlier pruning is never skipped.
    """
    tensors = [candidate.weight.tensor for candidate in candidates]
    if any(map(nn.parameter.is_lazy, tensors)):
        return
    total = sum(tensor.numel() for tensor in tensors)
    is_trainable = 2 * sum(tensor.numel() for tensor in tensors if tensor.requires_grad) > total
    reasons = [_skip_reason(candidate, total, is_trainable) for candidate in candidates]
    if not all(reasons):
        for candidate, reason in zip(candidates, reasons, strict=True):
            candidate.skipped = reason


def _skip_reason(candidate: Candidate, total_entries: int, model_is_trainable: bool) -> str | None:
    if model_state.mask_of(candidate.weight) is not None:
        return None
    # `slots[0].module` is the first module that holds the weight.
    tensor, module = candidate.weight.tensor, candidate.weight.slots[0].module
    is_small = tensor.numel() < _SMALL_FRACTION * total_entries
    # A small frozen weight in a model that is otherwise trained was probably never learned.
    is_tiny_in_trained = model_is_trainable and is_small and tensor.numel() < _MAX_FROZEN_ENTRIES
    if not tensor.requires_grad and (is_tiny_in_trained or _looks_like_formula(tensor)):
        return "a fixed formula: it is frozen, and small or made of a few values"
    outputs = getattr(module, "out_channels", None)
    if tensor.dim() == 2:
        outputs = tensor.shape[1 - candidate.input_dim]
    max_outputs = _MAX_SMALL_HEAD_OUTPUTS if is_small else _MAX_HEAD_OUTPUTS
    if isinstance(outputs, int) and outputs <= max_outputs:
        noun = "outputs" if outputs > 1 else "output"
        return f"a tiny head: with {outputs} {noun}, pruning gains nothing"
    return None


def _looks_like_formula(tensor: Tensor) -> bool:
    """Return whether the tensor holds only integers, or only a few distinct magnitudes.

    That is typical of a cosine transform, a wavelet or a weighted sum of bins.
    """
    if tensor.numel() > _MAX_INSPECTED_ENTRIES or tensor.is_meta or is_sharded(tensor):
        return False
    values = tensor.detach().float()
    if (values == values.round()).all():
        return True
    magnitudes = (values.abs() / values.abs().amax()).round(decimals=5).unique()
    # A learned weight that was dequantized from int8 has few magnitudes too, at even spacing.
    levels = magnitudes * _INT8_MAX
    was_int8 = len(magnitudes) > 2 and (levels - levels.round()).abs().max() < 0.01
    # A transform of size k has at most about k distinct magnitudes, plus zero.
    max_magnitudes = min(*tensor.shape[:2], _MAX_DISTINCT_MAGNITUDES) + 1
    return not was_int8 and len(magnitudes) <= max_magnitudes < values.numel()
