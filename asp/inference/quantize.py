"""`quantize`."""

from __future__ import annotations

import math
import warnings
from typing import TypeVar

import torch
from torch import Tensor, nn

from asp import _native
from asp.calibration.batches import Calibration
from asp.calibration.input_ranges import input_ranges, input_ranges_without_data
from asp.distributed import fsdp
from asp.formats import table
from asp.formats.format import PackedWeight
from asp.formats.panels import BLOCK, PANEL, count_pieces
from asp.inference.pack import Packer, require_pattern
from asp.inference.packed_layers import PackedLayer, packed_weights
from asp.inference.packing import Packing, kernel_view
from asp.layers.candidates import find_candidates
from asp.layers.exclusions import excluded_parameters
from asp.layers.prunable import NOT_SELECTED
from asp.layers.selection import Entries, Selector
from asp.state import model_state
from asp.state.mask import Mask
from asp.state.transaction import Transaction
from asp.state.weights import Weight, unwrap

Model = TypeVar("Model", bound=nn.Module)
_FEWEST_CHANNELS = 8  # with fewer, gathering a pixel's taps costs more than int8 saves
# The power of an input's excess that moves into the weights, as in SmoothQuant. More would coarsen
# the weights, and a tied embedding most.
_SMOOTHING, _LARGEST_SHIFT = 1 / 3, 7


def quantize(
    model: Model,
    weights: str = "int8",
    *,
    calibration: Calibration | None = None,
    layers: Entries | None = None,
) -> Model:
    """For inference on a CPU: replace the linears' and convolutions' weights by int8, in place.

    2:4, 4:8 and 8:16 weights run on sparse int8 kernels, and all others on a dense one. The layers
    take and give floats. `summary` says why a layer stays as it was, and `unpack` gives float
    weights and the masks again.

    Args:
        model: Pruned, packed or dense.
        weights: "int8".
        calibration: Batches, as for `prune_model`. They show which inputs hold outliers, and part
            of those inputs' size moves into the weights. Without them, a model of text, images or
            audio is calibrated on one random input.
        layers: Names, globs or module types to quantize; all by default.

    Returns:
        `model`. If the call fails or is interrupted, it is unchanged or wholly quantized.

    >>> import asp
    >>> layer = nn.Linear(64, 16)
    >>> _ = asp.prune_model(layer)
    >>> asp.summary(quantize(layer)).to_dict()["layers"][0]["dtype"]
    'int8'
    """
    if weights != "int8":
        raise ValueError(f"unknown weights={weights!r}. asp quantizes to 'int8'.")
    root = unwrap(model)
    fsdp.refuse_sharded(root, "quantized")
    with Transaction(root):
        _quantize(root, calibration, layers)
    _native.return_freed_memory()
    return model


def _quantize(root: nn.Module, calibration: Calibration | None, layers: Entries | None) -> None:
    packer = Packer(root, "quantize")
    chosen, left = _choose(root, packer, layers)
    ranges = {}
    if chosen:
        layered = (each for each in chosen if not packer.experts(each))
        modules = {place.module for each in layered for place in each.places}
        matmuls = [module for module in modules if not isinstance(module, nn.Embedding)]
        if calibration is None:
            ranges = input_ranges_without_data(root, matmuls)
        else:
            ranges = input_ranges(root, matmuls, calibration)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        for weight in chosen:
            seen = [ranges[place.module] for place in weight.places if place.module in ranges]
            largest = torch.stack(seen).amax(dim=0) if seen else None
            packer.add(weight, *_quantized(weight, packer, largest))
    for weight, reason in left.items():
        packer.leave(weight, reason)
    if not packer.apply() and not any(map(_is_quantized, root.modules())):
        warnings.warn(packer.reasons("it has no linear or convolution."), stacklevel=3)


def _choose(
    root: nn.Module, packer: Packer, layers: Entries | None
) -> tuple[list[Weight], dict[Weight, str]]:
    """The weights to quantize, and the reason for each of the others."""
    candidates = find_candidates(root, trace=False)
    weights = [each.weight for each in candidates if each.unprunable is None] + packed_weights(root)
    selected = set(weights)
    if layers is not None:
        selected = Selector(root).select(layers, weights, "linear or convolution")
    excluded, chosen, left = excluded_parameters(), [], {}
    for weight in weights:
        reason = excluded.get(id(weight.tensor)) or (None if weight in selected else NOT_SELECTED)
        if reason is None:
            _require_on_cpu(weight)
        if _is_quantized(weight.places[0].module):
            continue
        reason = (
            reason or packer.unsupported_reason(weight, looks_up=True) or _too_small(weight, packer)
        )
        if reason is None:
            chosen.append(weight)
        else:
            left[weight] = reason
    return chosen, left


def _is_quantized(module: nn.Module) -> bool:
    return isinstance(module, PackedLayer) and module.is_quantized


def _require_on_cpu(weight: Weight) -> None:
    if nn.parameter.is_lazy(weight.tensor):
        raise ValueError(f"{weight.name!r} is lazy. Run the model once before quantizing it.")
    if not weight.tensor.is_cpu:
        raise ValueError(
            f"{weight.name!r} is on the device {weight.tensor.device}, and int8 runs on the CPU. "
            "Move the model there, with all its weights loaded, before quantizing it."
        )


def _too_small(weight: Weight, packer: Packer) -> str | None:
    layer, tensor = weight.places[0].module, weight.tensor
    if isinstance(layer, PackedLayer):
        shape = layer.packing.shape
    else:
        shape = kernel_view(
            tensor.to("meta"), packer.input_dim(weight), packer.experts(weight)
        ).shape
    if len(shape) > 2 and shape[1] < _FEWEST_CHANNELS:
        return f"too small to gain: it has {shape[1]} input channels"
    if count_pieces(shape, BLOCK) * BLOCK * PANEL >= math.prod(shape) * tensor.element_size():
        return "too small to gain: padded for the kernels, it would be no smaller"
    return None


def _quantized(
    weight: Weight, packer: Packer, input_ranges: Tensor | None
) -> tuple[Packing, PackedWeight]:
    layer, input_dim = weight.places[0].module, packer.input_dim(weight)
    mask: Mask | None
    if isinstance(layer, PackedLayer):
        tensor = layer.dense_weight()
        mask = layer.mask(weight.name)
    else:
        tensor, mask = weight.tensor.detach(), model_state.mask_of(weight)
    if not all(each.isfinite() for each in tensor.aminmax()):
        raise ValueError(
            f"{weight.name!r} holds NaN or inf, which int8 cannot. Reload it from a good "
            "checkpoint, or repair it with torch.nan_to_num."
        )
    if mask is not None:
        require_pattern(mask, tensor, "quantizing")
    experts = packer.experts(weight)
    view, shifts = kernel_view(tensor, input_dim, experts), None
    if input_ranges is not None:
        shifts = _shifts(input_ranges, tensor)
    kept = None if mask is None else kernel_view(mask.kept, input_dim, experts)
    packed = table.quantize(view, kept, shifts)
    return Packing.of(packed, tensor, input_dim, mask, experts), packed


def _shifts(input_ranges: Tensor, weight: Tensor) -> Tensor | None:
    """By the activations alone, so that layers of one input still round it only once."""
    usual = input_ranges[input_ranges > 0].median()
    shifts = (_SMOOTHING * (input_ranges / usual).log2()).nan_to_num(0).round()
    shifts = shifts.clamp(0, _LARGEST_SHIFT)
    overflows = weight.abs().amax() * 2.0 ** float(shifts.amax()) == torch.inf
    return shifts if shifts.any() and not overflows else None
