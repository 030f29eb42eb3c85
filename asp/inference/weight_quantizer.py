"""Quantizes single weights, with what calibration has shown about their inputs.

A `Weight` is a parameter with its *slots*, the module attributes that hold it; a tied weight has
several. A *packed* layer is one whose weight is already stored in compact form. A *mask* records
which entries of a weight are pruned. A *stack* holds the matrices of all experts of a
mixture-of-experts layer.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from asp.calibration.batches import Batch
from asp.calibration.input_statistics import (
    InputStatistics,
    input_statistics,
    input_statistics_without_data,
)
from asp.formats import table
from asp.formats.format import PackedWeight
from asp.formats.quantized import QuantizedFormat
from asp.inference.packed_layers import PackedLayer
from asp.inference.packer import experts_of, input_dim_and_experts
from asp.inference.packing import Packing, kernel_view
from asp.inference.smoothing import salient_exponents, smoothing_exponents
from asp.masks.checks import require_finite
from asp.state import model_state
from asp.state.mask import Mask
from asp.state.weights import Weight


class Quantized(NamedTuple):
    """A quantized weight that is not in the model yet."""

    packing: Packing  # What else is needed to restore the dense weight and its mask.
    packed: PackedWeight

    def because(self, note: str) -> Quantized:
        """Return a copy that tells `asp.summary` why it did not get the requested format."""
        return self._replace(packing=replace(self.packing, note=note))


class WeightQuantizer:
    """Checks these weights of a model and measures their inputs. It never changes the model."""

    def __init__(
        self, root: nn.Module, weights: Sequence[Weight], batches: Sequence[Batch] | None
    ) -> None:
        for weight in weights:
            require_finite(tensor := _dense(weight), repr(weight.name), "quantized")
            if (mask := mask_of(weight)) is not None:
                mask.require_pattern(tensor, "quantizing")  # Raises if pruned entries filled in.
        self._statistics = _input_statistics(root, weights, batches) if weights else {}
        self._smoothing = _smoothing(self._statistics)

    def coarse_smoothing(self, weight: Weight) -> Tensor | None:
        """Return the weight's smoothing exponents for a format with few bits."""
        # An embedding that is tied to the weight needs all its columns equally precise.
        is_tied = any(isinstance(slot.module, nn.Embedding) for slot in weight.slots)
        if is_tied or weight not in self._statistics:
            return self._smoothing.get(weight)
        return salient_exponents(self._statistics[weight], _dense(weight), self._smoothing[weight])

    def quantized(self, weight: Weight, number_format: str) -> Quantized:
        """Quantize a weight without a Hessian, in the smallest format that holds it."""
        format, mask = format_for(weight, number_format), mask_of(weight)
        kept = None if mask is None else _as_matrix(weight, mask.kept)
        moments = self._statistics[weight].moments() if weight in self._statistics else None
        matrix = _as_matrix(weight, _dense(weight))
        packed = format.pack(matrix, kept, self._smoothing.get(weight), moments)
        assert packed is not None
        return with_packing(weight, packed)


def format_for(weight: Weight, number_format: str) -> QuantizedFormat:
    """Return the smallest format that holds the weight with at least this precision."""
    mask = mask_of(weight)
    kept = _dense(weight) if mask is None else mask.kept
    return table.smallest_format(number_format, _as_matrix(weight, kept))


def with_packing(weight: Weight, packed: PackedWeight) -> Quantized:
    input_dim, experts = input_dim_and_experts(weight)
    packing = Packing.of(packed, _dense(weight), input_dim, mask_of(weight), experts)
    return Quantized(packing, packed)


def mask_of(weight: Weight) -> Mask | None:
    layer = weight.slots[0].module
    if isinstance(layer, PackedLayer):
        return layer.mask(weight.name)
    return model_state.mask_of(weight)


def _dense(weight: Weight) -> Tensor:
    layer = weight.slots[0].module
    return layer.dense_weight() if isinstance(layer, PackedLayer) else weight.tensor.detach()


def _as_matrix(weight: Weight, tensor: Tensor) -> Tensor:
    """View the weight's values or mask with the outputs first and the inputs second."""
    return kernel_view(tensor, *input_dim_and_experts(weight))


def _input_statistics(
    root: nn.Module, weights: Sequence[Weight], batches: Sequence[Batch] | None
) -> dict[Weight, InputStatistics]:
    """Measure the inputs of each weight that a linear or a convolution uses."""
    # Stacks and embeddings are not measured.
    unstacked = [weight for weight in weights if not experts_of(weight)]
    modules = {slot.module for weight in unstacked for slot in weight.slots}
    matmuls = [module for module in modules if not isinstance(module, nn.Embedding)]
    if batches is None:
        by_layer = input_statistics_without_data(root, matmuls)
    else:
        by_layer = input_statistics(root, matmuls, batches)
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
        views = (_as_matrix(weight, _dense(weight)) for weight in weights)
        smoothing |= dict.fromkeys(weights, smoothing_exponents(statistics[weights[0]], views))
    return smoothing
