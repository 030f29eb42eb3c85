"""Decides whether calibration and training may run a model under bfloat16 autocast."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from asp.calibration.algebra import has_bfloat16, mixed_precision
from asp.calibration.batches import Batch, Padding, input_device, try_batch
from asp.calibration.outputs import float_tensors_of
from asp.evaluation.divergence import divergence

_MIN_WEIGHTS = 1 << 20  # A model with fewer weights does not spend its time in matmuls.
# The largest divergence (KL, or relative squared error) that rounding to bfloat16 may cause.
_MAX_DIVERGENCE = 5e-3


def gains_from_bfloat16(model: nn.Module, weights: Sequence[Tensor], batch: Batch) -> bool:
    """Return whether autocast is faster for these weights, and hardly changes a batch's outputs.

    Some models fail under autocast. Others, such as Pythia, have attention scores so large that
    bfloat16 changes their predictions.
    """
    device, floats = input_device(model), (w for w in weights if w.dtype is torch.float32)
    if not has_bfloat16(device) or sum(weight.numel() for weight in floats) < _MIN_WEIGHTS:
        return False
    with mixed_precision(device, enabled=True):
        rounded = try_batch(model, batch)
    if rounded is None or not float_tensors_of(exact := try_batch(model, batch)):
        return False
    return bool(divergence(rounded, exact, Padding(model, batch)) <= _MAX_DIVERGENCE)
