"""Measures the range of each input channel of some layers: its largest magnitude.

Quantization uses the ranges to find outlier channels, which would coarsen the rounding of all other
channels. It scales an outlier channel down, and the weight's matching column up. That is called
smoothing, as in SmoothQuant.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asp._compat.rescaled_weights import rescaled_linears
from asp.calibration.batches import Calibration, Padding, eval_mode, read_batches
from asp.calibration.fast_matmuls import FastMatmuls
from asp.calibration.random_inputs import random_inputs
from asp.graph.capture import preserving_rng
from asp.graph.shallow_clone import shallow_clone

_RANDOM_TOKENS = 128  # The length of the random text that stands in for calibration data.
_SCALE_GROUP = 128  # asp's quantized kernels round this many channels of a token with one scale.


def input_ranges(
    model: nn.Module,
    layers: Iterable[nn.Module],
    calibration: Calibration,
    measure: Callable[[Tensor], Tensor] = lambda magnitudes: magnitudes.amax(dim=0),
) -> dict[nn.Module, Tensor]:
    """Return the channels' ranges for each of these linears and convolutions that a batch reaches.

    `calibration` is an iterable of input batches for the model. `measure` reduces one call's
    magnitudes, of shape [tokens, channels], to one per channel.
    """
    ranges: dict[nn.Module, Tensor] = {}

    def record(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        (x,) = (*args, *kwargs.values())
        for part in x.unbind() if x.is_nested else [x]:
            if isinstance(layer, (nn.Conv1d, nn.Conv2d)):
                part = part.movedim(-1 - len(layer.kernel_size), -1)
            if len(rows := padding.rows(part)):  # [tokens, channels], without padding tokens.
                largest = measure(rows.abs()).float()
                ranges[layer] = largest.maximum(ranges.get(layer, largest))

    batches = read_batches(model, calibration)
    with contextlib.ExitStack() as stack, eval_mode(model), torch.no_grad():
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        for batch in batches:
            padding = Padding(model, batch)  # `record` reads this variable.
            batch.run(model)
            if not all(largest.isfinite().all() for largest in ranges.values()):
                raise ValueError(f"calibration batch {batch.number} gives a layer NaN or inf.")
    return ranges


def input_ranges_without_data(
    model: nn.Module, layers: Collection[nn.Module]
) -> dict[nn.Module, Tensor]:
    """Estimate `input_ranges` from one forward pass on random tokens, pixels or audio.

    The channels that hold outliers are a property of the weights, so random inputs reveal them
    about as well as real ones do. If the whole model takes no such input, the transformers models
    inside it are run. Layers that no pass reaches are left out of the result.
    """
    # Some models, such as RWKV, divide their weights in place on the first inference pass. Running
    # such a model here would change it. `rescaled_linears` lists those layers.
    if rescaled_linears(model):
        return {}
    clone = shallow_clone(model)  # It shares the weights, and protects the model's other state.
    clones = dict(zip(model.modules(), clone.modules(), strict=True))
    wanted = {clones[layer] for layer in layers}
    ranges: dict[nn.Module, Tensor] = {}
    for part in clone.modules():
        # Only transformers models have `main_input_name`, which says what input they take.
        if part is not clone and not hasattr(part, "main_input_name"):
            continue
        inside = wanted.intersection(part.modules())
        if inside and inside.isdisjoint(ranges):
            # A model may lack the usual config fields, or reject the random inputs.
            with contextlib.suppress(ValueError, AttributeError):
                batch = random_inputs(part, batch=1, tokens=_RANDOM_TOKENS)
                # `FastMatmuls` replaces torch's slow CPU matmuls by faster equivalents.
                with preserving_rng(part), FastMatmuls():
                    ranges |= input_ranges(part, inside, [batch], _persistent_ranges)
    return {layer: ranges[clones[layer]] for layer in layers if clones[layer] in ranges}


def _persistent_ranges(magnitudes: Tensor) -> Tensor:
    """Return each channel's range, capped at the median range unless it is large on most tokens.

    A spike on one random token says little about real data, and smoothing that channel would
    coarsen the rounding of the weights for no gain. A channel counts as large if its mean magnitude
    exceeds half the median, over all tokens and groups of `_SCALE_GROUP` channels, of a group's
    maximum.
    """
    largest = magnitudes.amax(dim=0).float()
    groups = F.pad(magnitudes, (0, -len(largest) % _SCALE_GROUP)).unflatten(1, (-1, _SCALE_GROUP))
    usual_group_range = groups.amax(dim=2).median()
    is_persistent = magnitudes.mean(dim=0, dtype=torch.float32) > usual_group_range / 2
    median_range = largest[largest > 0].median().nan_to_num()
    return largest.where(is_persistent, largest.clamp(max=median_range))
