"""Products with the experts of a stack that is packed as one matrix, each in panels of its own."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from asp.formats.table import WITH_KERNELS
from asp.ops.library import define_kernel


def _experts_product(
    x: Tensor,
    packed: Sequence[Tensor],
    format: str,
    shape: Sequence[int],
    chosen: Tensor | None,
    ends: Tensor | None,
) -> Tensor:
    """Runs of `x`'s rows meet the `chosen` experts, or else all. Without `ends` they are equal."""
    (count, outputs, inputs), own = shape, WITH_KERNELS[format]
    experts = range(count) if chosen is None else chosen.tolist()
    step = len(x) // max(len(experts), 1)
    stops = [step * (at + 1) for at in range(len(experts))] if ends is None else ends.tolist()
    y = x.new_zeros(len(x), outputs)
    for expert, start, stop in zip(experts, [0, *stops], stops, strict=False):
        if stop > start:
            tensors = own.part(packed, range(count)[expert], count, outputs)
            y[start:stop] = own.linear(x[start:stop], *tensors, None, outputs, inputs, "none")
    return y


experts_product = define_kernel(
    "experts_product(Tensor x, Tensor[] packed, str format, int[] shape, Tensor? chosen, "
    "Tensor? ends) -> Tensor",
    _experts_product,
    lambda x, packed, format, shape, *_: x.new_empty(x.shape[0], shape[1]),
)
