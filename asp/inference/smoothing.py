"""Chooses how much to smooth a layer's input channels before the layer is quantized.

*Smoothing*, as in SmoothQuant, divides an input channel by a power of two and multiplies the
weight's matching column by the same factor. If a channel's largest activation is r times the median
over all channels, the factor is about r ** strength. That makes the other activations more precise,
but the other weights less so. The best strength therefore differs from layer to layer, and this
module picks the one with the least predicted rounding error.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from asp.calibration.input_statistics import InputStatistics

# A larger strength would make a tied embedding imprecise, which the prediction does not cover.
_STRENGTHS = (0, 1 / 6, 1 / 4, 1 / 3)
_SALIENT_STRENGTH, _MAX_EXPONENT = 1 / 3, 7
_SCALE_GROUP = 128  # asp's quantized kernels round this many channels of a token with one scale.
_SAMPLED_ROWS = 256  # The prediction reads about this many rows of a weight.


def smoothing_exponents(inputs: InputStatistics, weights: Iterable[Tensor]) -> Tensor | None:
    """Return a power-of-two exponent for each input channel, or None if smoothing does not help.

    `weights` are those of all the layers that read this input, as [outputs, channels, ...]. They
    all get the same exponents, which lets the compiler quantize the input only once for them.
    """
    ratios = inputs.largest / inputs.largest[inputs.largest > 0].median()
    candidates = ratios.new_tensor(_STRENGTHS)[:, None] * ratios.log2()
    candidates = candidates.nan_to_num(0).round().clamp(0, _MAX_EXPONENT)
    if not candidates.any():
        return None
    errors = candidates.new_zeros(len(candidates))
    for weight in weights:
        rows = weight[:: math.ceil(len(weight) / _SAMPLED_ROWS)].float()
        errors += torch.stack([_rounding_error(inputs.sample, rows, row) for row in candidates])
        # The smoothed weight must not overflow its dtype.
        largest = weight.abs().amax() * candidates.amax(dim=1).exp2().to(weight.dtype)
        errors[largest == torch.inf] = torch.inf
    exponents = candidates[errors.nan_to_num(torch.inf).argmin()]
    return exponents if exponents.any() else None


def salient_exponents(
    inputs: InputStatistics, weight: Tensor, at_least: Tensor | None
) -> Tensor | None:
    """Return the exponents for a weight with so few bits that its own rounding error dominates.

    As in AWQ (Lin et al., 2024), the columns whose inputs are large get a larger factor, and so are
    rounded more precisely. `at_least` is the result of `smoothing_exponents`.
    """
    sizes = inputs.sums[1].sqrt()  # In proportion to each channel's root mean square.
    exponents = _SALIENT_STRENGTH * (sizes / sizes[sizes > 0].median()).log2()
    exponents = exponents.float().nan_to_num(0).round().clamp(0, _MAX_EXPONENT)
    exponents = exponents if at_least is None else exponents.maximum(at_least)
    overflows = (weight.abs().amax() * exponents.amax().exp2().to(weight.dtype)).isinf()
    return exponents if exponents.any() and not overflows else at_least


def _rounding_error(tokens: Tensor, weight: Tensor, exponents: Tensor) -> Tensor:
    """Predict the outputs' relative squared error from rounding, up to a constant factor.

    Rounding adds independent noise to each non-zero number, in proportion to the range that it is
    rounded within. That is its row's for a weight, and its group of channels' for an activation.
    """
    x = _with_unit_norm(tokens.float()) / exponents.exp2()
    # The last dimension holds a convolution's kernel positions.
    weight = _with_unit_norm(weight.reshape(*weight.shape[:2], -1))
    weight = weight * exponents.exp2()[:, None]
    row_ranges = 2 * weight.abs().amax(dim=(1, 2))
    from_weights = x.square() @ (row_ranges.square() @ weight.bool().sum(dim=2).float())
    groups = F.pad(x, (0, -x.shape[1] % _SCALE_GROUP)).unflatten(1, (-1, _SCALE_GROUP))
    group_ranges = groups.amax(dim=2).clamp(min=0) - groups.amin(dim=2).clamp(max=0)
    ranges = group_ranges.repeat_interleave(_SCALE_GROUP, dim=1)[:, : x.shape[1]] * x.bool()
    from_activations = ranges.square() @ weight.square().sum(dim=(0, 2))
    return (from_weights + from_activations).sum()


def _with_unit_norm(values: Tensor) -> Tensor:
    # Dividing by the largest magnitude first keeps the squares from overflowing.
    values = (values / values.abs().amax()).nan_to_num(0)
    return values / torch.linalg.vector_norm(values).clamp(min=1)
