"""The matmul of a mixture-of-experts layer whose experts are packed together as one matrix."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from asp.formats.table import kernel_format
from asp.ops.library import define_kernel


def _experts_matmul(
    x: Tensor,
    packed: Sequence[Tensor],
    format: str,
    shape: Sequence[int],
    chosen: Tensor | None,
    ends: Tensor | None,
) -> Tensor:
    """Multiply consecutive groups of the rows of `x` by one expert each.

    `chosen` lists the experts, and is all of them by default. `ends` gives the row at which each
    group ends. By default, the groups have equal sizes.
    """
    (count, outputs, inputs), kernels = shape, kernel_format(format)
    experts = range(count) if chosen is None else chosen.tolist()
    step = len(x) // max(len(experts), 1)
    stops = [step * (index + 1) for index in range(len(experts))] if ends is None else ends.tolist()
    y = x.new_zeros(len(x), outputs)
    for expert, start, stop in zip(experts, [0, *stops], stops, strict=False):
        if stop > start:
            tensors = kernels.expert(packed, range(count)[expert], count, outputs)
            y[start:stop] = kernels.linear(x[start:stop], *tensors, None, outputs, inputs, "none")
    return y


experts_matmul = define_kernel(
    "experts_matmul(Tensor x, Tensor[] packed, str format, int[] shape, Tensor? chosen, "
    "Tensor? ends) -> Tensor",
    _experts_matmul,
    lambda x, packed, format, shape, *_: x.new_empty(x.shape[0], shape[1]),
)
