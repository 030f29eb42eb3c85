"""`asp.quantize`, which replaces float weights with quantized ones.

A `Weight` is a parameter with its *slots*, the module attributes that hold it; a tied weight has
several. A *packed* layer is one whose weight `asp.pack` or `asp.quantize` has already stored in
compact form. The `Packer` collects the new weights, and its `apply` puts them into the model. A
*mask* records which entries of a weight are pruned.
"""

from __future__ import annotations

import collections
import functools
import math
import warnings

import torch
from torch import Tensor, nn

from asp import _native
from asp.calibration.batches import Calibration
from asp.calibration.input_statistics import (
    InputStatistics,
    input_statistics,
    input_statistics_without_data,
)
from asp.formats import table
from asp.formats.format import PackedWeight
from asp.formats.panels import BLOCK, PANEL, count_tiles
from asp.inference.packed_layers import PackedLayer, packed_weights
from asp.inference.packer import Packer, experts_of, input_dim_and_experts
from asp.inference.packing import Packing, kernel_view
from asp.inference.smoothing import smoothing_exponents
from asp.layers.candidates import find_candidates
from asp.layers.exclusions import excluded_parameters
from asp.layers.prunable import NOT_SELECTED
from asp.layers.selection import Entries, Selector
from asp.masks.checks import require_finite, require_values
from asp.state import model_state
from asp.state.transaction import Transaction
from asp.state.weights import Model, Weight, unwrap_unsharded

# With fewer input channels, gathering a convolution's inputs costs more than quantizing saves.
_MIN_CHANNELS = 8


def quantize(
    model: Model,
    weights: str = "int8",
    *,
    calibration: Calibration | None = None,
    layers: Entries | None = None,
) -> Model:
    """Quantize the weights of linears and convolutions in place, for inference on a CPU.

    Weights that keep at most 8 of every 16 entries, such as 2:4 and 4:16, run on sparse int8
    kernels, and all others on a dense one. The layers take and return floats. `summary` says why
    a layer was not quantized, and `unpack` restores float weights and masks.

    Args:
        model: A pruned, packed or dense model.
        weights: The number format. Only "int8" is supported.
        calibration: Sample batches of the model's inputs, as for `prune_model`. They show which
            input channels hold outliers, which are then smoothed as in SmoothQuant, and each
            channel's mean, for which the weights' rounding errors are made to cancel. Without any
            batches, a text, image or audio model is calibrated on one random input.
        layers: Names, globs or module types to quantize; all by default.

    Returns:
        `model`. A call that fails or is interrupted never leaves the model partly quantized.

    >>> import asp
    >>> layer = nn.Linear(64, 16)
    >>> _ = asp.prune_model(layer)
    >>> asp.summary(quantize(layer)).to_dict()["layers"][0]["dtype"]
    'int8'
    """
    table.quantized_formats(weights)  # This raises for an unknown number format.
    # This strips wrappers such as DDP and torch.compile, and raises if FSDP shards the model.
    root = unwrap_unsharded(model, "quantized")
    with Transaction(root):  # This restores the model if the block raises.
        _quantize(root, weights, calibration, layers)
    _native.return_freed_memory()  # The C allocator would hold on to the float weights' memory.
    return model


def _quantize(
    root: nn.Module, number_format: str, calibration: Calibration | None, layers: Entries | None
) -> None:
    packer = Packer(root, "quantize")
    chosen, skipped = _choose(root, packer, layers)
    statistics = _input_statistics(root, chosen, calibration) if chosen else {}
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        smoothing = _smoothing(statistics)
        for weight in chosen:
            moments = statistics[weight].moments() if weight in statistics else None
            packer.add(weight, *_quantized(weight, number_format, smoothing.get(weight), moments))
    for weight, reason in skipped.items():
        packer.skip(weight, reason)
    # `apply` returns whether it replaced any weight.
    if not packer.apply() and not any(map(_is_quantized, root.modules())):
        warnings.warn(packer.skipped_message("it has no linear or convolution."), stacklevel=3)


def _choose(
    root: nn.Module, packer: Packer, layers: Entries | None
) -> tuple[list[Weight], dict[Weight, str]]:
    """Return the weights to quantize, and for each other weight the reason why it is skipped."""
    # The candidates are the weights of the layer types that asp can prune. `trace=False` skips
    # tracing the model for more. `unprunable` is set if one is packed, or is not a parameter.
    candidates = find_candidates(root, trace=False)
    weights = [candidate.weight for candidate in candidates if candidate.unprunable is None]
    weights += packed_weights(root)
    selected = set(weights)
    if layers is not None:
        selected = Selector(root).select(layers, weights, "linear or convolution")
    # `excluded` maps the `id` of each parameter that the user has excluded to the reason.
    # NOT_SELECTED is the reason for a weight that `layers` leaves out.
    excluded, chosen, skipped = excluded_parameters(), [], {}
    for weight in weights:
        reason = excluded.get(id(weight.tensor)) or (None if weight in selected else NOT_SELECTED)
        if reason is None:
            _require_on_cpu(weight)
        if _is_quantized(weight.slots[0].module):
            continue
        # This is None if the weight's layer, which may be an embedding, can hold a quantized
        # weight.
        reason = reason or packer.unsupported_reason(weight, allow_embedding=True)
        if reason := reason or _too_small(weight):
            skipped[weight] = reason
        else:
            chosen.append(weight)
    return chosen, skipped


def _is_quantized(module: nn.Module) -> bool:
    return isinstance(module, PackedLayer) and module.is_quantized


def _require_on_cpu(weight: Weight) -> None:
    if not weight.tensor.is_cpu:
        raise ValueError(
            f"{weight.name!r} is on the device {weight.tensor.device}, but quantized layers run "
            "on the CPU. Move the model there, with all its weights loaded, before quantizing it."
        )
    # This raises for a lazy layer that has not run yet.
    require_values(weight.tensor, repr(weight.name))


def _too_small(weight: Weight) -> str | None:
    """Return why the weight is too small to gain from quantizing, or None if it is not."""
    layer, tensor = weight.slots[0].module, weight.tensor
    if isinstance(layer, PackedLayer):
        shape = layer.packing.shape
    else:
        shape = kernel_view(tensor.to("meta"), *input_dim_and_experts(weight)).shape
    if len(shape) > 2 and shape[1] < _MIN_CHANNELS:
        return f"too small to gain: it has {shape[1]} input channels"
    # A quantized weight takes one byte per entry, padded to tiles of PANEL rows by BLOCK inputs.
    if count_tiles(shape, BLOCK) * BLOCK * PANEL >= math.prod(shape) * tensor.element_size():
        return "too small to gain: padded for the kernels, it would be no smaller"
    return None


def _input_statistics(
    root: nn.Module, weights: list[Weight], calibration: Calibration | None
) -> dict[Weight, InputStatistics]:
    """Measure the inputs of each weight that a linear or a convolution uses."""
    # Stacked mixture-of-experts weights and embeddings are not measured.
    unstacked = [weight for weight in weights if not experts_of(weight)]
    modules = {slot.module for weight in unstacked for slot in weight.slots}
    matmuls = [module for module in modules if not isinstance(module, nn.Embedding)]
    if calibration is None:
        by_layer = input_statistics_without_data(root, matmuls)
    else:
        by_layer = input_statistics(root, matmuls, calibration)
    statistics = {}
    for weight in unstacked:
        if seen := [by_layer[slot.module] for slot in weight.slots if slot.module in by_layer]:
            statistics[weight] = functools.reduce(InputStatistics.merged, seen)
    return statistics


def _smoothing(statistics: dict[Weight, InputStatistics]) -> dict[Weight, Tensor | None]:
    """Return each weight's smoothing exponents. Layers with equal magnitudes share their input."""
    by_input = collections.defaultdict(list)
    for weight, seen in statistics.items():
        by_input[tuple(seen.largest.tolist())].append(weight)
    smoothing: dict[Weight, Tensor | None] = {}
    for weights in by_input.values():
        # `kernel_view` puts the outputs first and the inputs second, as the kernels expect.
        views = (kernel_view(_dense(weight), *input_dim_and_experts(weight)) for weight in weights)
        smoothing |= dict.fromkeys(weights, smoothing_exponents(statistics[weights[0]], views))
    return smoothing


def _dense(weight: Weight) -> Tensor:
    layer = weight.slots[0].module
    return layer.dense_weight() if isinstance(layer, PackedLayer) else weight.tensor.detach()


def _quantized(
    weight: Weight,
    number_format: str,
    smoothing: Tensor | None,
    moments: tuple[Tensor, Tensor] | None,
) -> tuple[Packing, PackedWeight]:
    """Quantize one weight, given each input channel's smoothing exponent, mean and variance."""
    layer, tensor = weight.slots[0].module, _dense(weight)
    mask = (
        layer.mask(weight.name) if isinstance(layer, PackedLayer) else model_state.mask_of(weight)
    )
    require_finite(tensor, repr(weight.name), "quantized")
    if mask is not None:
        mask.require_pattern(tensor, "quantizing")  # This raises if pruned entries were filled in.
    # The dimension that the matmul sums over, and the number of stacked experts or 0.
    input_dim, experts = input_dim_and_experts(weight)
    kept = None if mask is None else kernel_view(mask.kept, input_dim, experts)
    matrix = kernel_view(tensor, input_dim, experts)
    packed = table.quantize(matrix, number_format, kept, smoothing, moments)
    # A `Packing` holds what else is needed to restore the dense weight and its mask.
    return Packing.of(packed, tensor, input_dim, mask, experts), packed
