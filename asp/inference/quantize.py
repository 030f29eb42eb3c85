"""Replaces a model's float weights with quantized ones, for `asp.quantize`.

A `Weight` is a parameter with its *slots*, the module attributes that hold it; a tied weight has
several. A *packed* layer is one whose weight `asp.pack` or `asp.quantize` has already stored in
compact form. The `Packer` collects the new weights, and its `apply` puts them into the model.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable

import torch
from torch import nn

from asp.calibration.batches import Calibration, read_batches
from asp.formats import table
from asp.formats.panels import BLOCK, PANEL, count_tiles
from asp.inference.mixed_precision import Plan, plan_mixed_precision
from asp.inference.pack import unpack_weights
from asp.inference.packed_layers import PackedLayer, packed_weights
from asp.inference.packer import Packer, input_dim_and_experts
from asp.inference.packing import kernel_view
from asp.inference.weight_quantizer import WeightQuantizer
from asp.layers.candidates import find_candidates
from asp.layers.exclusions import excluded_parameters
from asp.layers.prunable import NOT_SELECTED
from asp.layers.selection import Entries, Selector
from asp.masks.checks import require_values
from asp.pruning.budget import Budget
from asp.state import offloaded
from asp.state.transaction import Transaction
from asp.state.weights import Weight

# With fewer input channels, gathering a convolution's inputs costs more than quantizing saves.
_MIN_CHANNELS = 8


def quantize_model(
    root: nn.Module,
    number_format: str,
    get_calibration: Callable[[], Calibration | None],
    layers: Entries | None,
    budget: Budget | None,
) -> None:
    """Quantize the model in place, or raise and leave it as it was.

    `get_calibration` may be slow, so it is called only once the model has passed all checks.
    """
    with Transaction(root) as transaction:
        # Weights that accelerate has offloaded become tensors that are mapped from a file.
        offloaded.memory_map_weights(root, transaction.on_failure)
        packer = Packer(root, "quantize")
        chosen, skipped, done = _choose(root, packer, layers)
        if budget is not None or not _may_result_from(done, number_format):
            refuse_rounding_twice(done, number_format)
        needs_calibration = table.needs_calibration(number_format)
        if needs_calibration and (packed := [weight for weight in chosen if _is_packed(weight)]):
            unpack_weights(root, packed)  # Calibration observes only dense weights.
            chosen, skipped, _ = _choose(root, packer, layers)
        calibration = get_calibration() if chosen else None
        batches = None if calibration is None else read_batches(root, calibration)
        plan: Plan
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            if needs_calibration and batches:
                plan = plan_mixed_precision(root, chosen, number_format, batches, budget)
            else:
                quantizer = WeightQuantizer(root, chosen, batches)
                plan = {weight: quantizer.quantized(weight, number_format) for weight in chosen}
        for weight, quantized in plan.items():
            packer.add(weight, *quantized)
        for weight, reason in skipped.items():
            packer.skip(weight, reason)
        # `apply` returns whether it replaced any weight.
        if not packer.apply() and not number_formats_of(root.modules()):
            warnings.warn(packer.skipped_message("it has no linear or convolution."), stacklevel=3)


def number_formats_of(modules: Iterable[nn.Module]) -> set[str]:
    """Return the number formats of those modules that asp has quantized."""
    names = (module.weight_format for module in modules if isinstance(module, PackedLayer))
    return {table.QUANTIZED[name].number_format for name in names if name in table.QUANTIZED}


def refuse_rounding_twice(modules: Iterable[nn.Module], number_format: str) -> None:
    """Raise if a coarse number format is requested for modules that are quantized already."""
    if table.needs_calibration(number_format) and (found := number_formats_of(modules)):
        raise ValueError(
            f"the model already has {' and '.join(sorted(found))} weights, and {number_format} "
            "would round them a second time. Start from the model that was not quantized."
        )


def _may_result_from(layers: list[nn.Module], number_format: str) -> bool:
    """Return whether an earlier call for `number_format` may have given these quantized layers.

    That call gives more bits to fragile layers, and to all those that are smaller with more bits.
    """
    smallest = table.quantized_formats(number_format)[0].bits_per_weight
    sizes = (table.QUANTIZED[str(layer.weight_format)].bits_per_weight for layer in layers)
    return number_format in number_formats_of(layers) or all(size < smallest for size in sizes)


def _choose(
    root: nn.Module, packer: Packer, layers: Entries | None
) -> tuple[list[Weight], dict[Weight, str], list[nn.Module]]:
    """Return the weights to quantize, why others are skipped, and the layers that are done.

    A layer is done if it is selected, but is quantized already.
    """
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
    excluded, chosen, skipped, quantized = excluded_parameters(), [], {}, list[nn.Module]()
    for weight in weights:
        reason = excluded.get(id(weight.tensor)) or (None if weight in selected else NOT_SELECTED)
        if reason is None:
            _require_on_cpu(weight)
        if number_formats_of([layer := weight.slots[0].module]):
            if reason is None:
                quantized.append(layer)
            continue
        # This is None if the weight's layer, which may be an embedding, can hold a quantized
        # weight.
        reason = reason or packer.unsupported_reason(weight, allow_embedding=True)
        if reason := reason or _too_small(weight):
            skipped[weight] = reason
        else:
            chosen.append(weight)
    return chosen, skipped, quantized


def _is_packed(weight: Weight) -> bool:
    return isinstance(weight.slots[0].module, PackedLayer)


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
