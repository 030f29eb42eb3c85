"""Rounds a model's weights layer by layer, each with the Hessian of its calibration inputs.

The Hessian is XᵀX, where the rows of X are the layer's inputs. formats/group_rounding.py says how
it is used. The model keeps its float weights throughout, so only the quantized ones take extra
memory.

A weight is rounded one *part* at a time. A part is the whole weight, or one expert's matrix if the
weight is a *stack* that holds all experts of a mixture-of-experts layer. A *layer group* holds the
parts that have the same inputs, such as Q, K and V.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from asp import _native
from asp._progress import time_left
from asp.calibration import algebra
from asp.calibration.batches import Batch
from asp.calibration.layer_by_layer import CollectionOptions, layer_groups
from asp.calibration.rebatching import group_by_length
from asp.formats import table
from asp.formats.format import PackedWeight
from asp.formats.panels import CHANNEL_MULTIPLE, matrix_of
from asp.formats.quantized import QuantizedFormat
from asp.inference.packer import input_dim_and_experts
from asp.inference.packing import by_expert, kernel_view
from asp.inference.weight_quantizer import Quantized, mask_of, with_packing
from asp.pruning.calibrated import checked_hessian
from asp.state.weights import Weight

# The fraction by which the Hessian's diagonal is raised. It is larger than GPTQ's 0.01, so that the
# rounding depends less on the calibration data. So that the noise of a small sample is not fitted,
# the damping also grows with the number of inputs for each token.
_DAMPING, _SAMPLING_DAMPING = 0.1, 2


class RoundingJob:
    """The progress of rounding one weight. `smoothing` is as for `QuantizedFormat.pack`."""

    def __init__(self, weight: Weight, format: QuantizedFormat, smoothing: Tensor | None) -> None:
        self.weight, self._format, self._smoothing = weight, format, smoothing
        self._input_dim, self._experts = input_dim_and_experts(weight)
        # The format pads a convolution's input channels, so the Hessian must be padded alike.
        is_convolution = weight.tensor.dim() > 2 and not self._experts
        self.channel_multiple = CHANNEL_MULTIPLE if is_convolution else 1
        self._rounded: dict[int, PackedWeight] = {}  # By the part's index.
        # The sum of the squared errors of the layer's outputs on the calibration data.
        self.squared_error = 0.0
        # Calibration sees a part as [outputs, *kernel_size, inputs].
        views = (part.movedim(1, -1) for part in self._parts(weight.tensor.data))
        self._part_indices = {_identity_of(view): index for index, view in enumerate(views)}

    @property
    def was_reached(self) -> bool:
        """Whether any calibration inputs have reached the weight."""
        return bool(self._rounded)

    def part_of(self, views: Sequence[Tensor]) -> int | None:
        """Return the index of the part that a matmul multiplies by, or None for any other slice."""
        return self._part_indices.get(_identity_of(views[0]))

    def round(self, index: int, hessian: Tensor | None) -> Tensor:
        """Round a part, and return its float values in the shape that the kernels use."""

        def select(tensor: Tensor) -> Tensor:
            return kernel_view(self._parts(tensor)[index], 1, min(self._experts, 1))

        values, mask = select(self.weight.tensor.data), mask_of(self.weight)
        kept = None if mask is None else select(mask.kept)
        packed = self._format.pack(values, kept, self._smoothing, hessian=hessian)
        assert packed is not None
        self._rounded[index] = packed
        return values

    def add_error(self, index: int, values: Tensor, hessian: Tensor) -> None:
        """Add a rounded part's share to `squared_error`, given its float values."""
        error = matrix_of(table.unpack(self._rounded[index]).float() - values)
        self.squared_error += float((algebra.times_transposed(error, hessian) * error).sum())

    def result(self) -> Quantized:
        """Return the weight. Experts that got no tokens are rounded without a Hessian."""
        indices = range(len(self._part_indices))
        for index in set(indices) - set(self._rounded):
            self.round(index, None)
        parts = [self._rounded.pop(index) for index in indices]
        return with_packing(self.weight, self._format.stack(parts))

    def _parts(self, tensor: Tensor) -> Sequence[Tensor]:
        """Cut the weight's values or mask into parts of the shape [outputs, inputs, ...]."""
        if self._experts:
            return by_expert(tensor, self._input_dim, self._experts).unbind()
        return [tensor.movedim(self._input_dim, 1)]


def round_calibrated(
    root: nn.Module, batches: Sequence[Batch], jobs: Sequence[RoundingJob], measures_errors: bool
) -> None:
    """Round each part that the batches reach. With `measures_errors`, fill in `squared_error`."""
    tensors = [job.weight.tensor.data for job in jobs]
    options = CollectionOptions(
        group_size=lambda index: jobs[index].channel_multiple,
        accepts=lambda index, views: jobs[index].part_of(views) is not None,
        full_hessian=True,
    )
    with (
        time_left("Rounding the weights", sum(map(Tensor.numel, tensors))) as advance,
        layer_groups(root, group_by_length(root, batches), tensors, options) as groups,
    ):
        for group in groups:
            hessian = checked_hessian(group, jobs[group.parts[0][0]].weight.name, "quantized")
            if hessian is None or not (scale := hessian.diagonal().max()):
                continue
            damping = _DAMPING + _SAMPLING_DAMPING * len(hessian) / group.hessian.tokens
            damped = algebra.damped(hessian / scale, damping)
            for index, views in group.parts:
                job, part = jobs[index], jobs[index].part_of(views)
                assert part is not None
                with algebra.full_precision(hessian.device):
                    values = job.round(part, damped)
                    if measures_errors:
                        job.add_error(part, values, hessian)
                advance(views[0].numel())
            del group, hessian, damped  # Free them before the next Hessian is collected.
            # The gaps between the small results would otherwise add up to the model's size.
            _native.return_freed_memory()


def _identity_of(view: Tensor) -> tuple[object, ...]:
    """Return a key that is equal for views of the same entries in the same order."""
    return view.data_ptr(), view.shape, view.squeeze().stride()
