"""The matmuls with a packed weight that need Python: the compiler's, and that of stacked experts.

`is_sparse` holds the autotuner's decisions: one for each bucket of token counts, where the buckets
are powers of two. If they differ, the op `matmul_by_size` picks the kernel on each call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from asp.backends.autotune import run_or_fall_back
from asp.backends.cpu import CPU
from asp.backends.devices import backend_for
from asp.backends.matmul import Epilogue, Geometry
from asp.formats.format import PackedWeight
from asp.formats.table import WITH_KERNELS, kernel_format
from asp.ops.library import define_kernel
from asp.state import runs
from asp.state.runs import decision_for

GEOMETRY = "int[] stride, int[] padding, int[] dilation, bool channels_last"


def multiply(
    x: Tensor,
    dense: Tensor,
    packed: PackedWeight,
    geometry: Geometry,
    bias: Tensor | None,
    is_sparse: Sequence[bool],
) -> Tensor:
    """Call the dense op, the native sparse op, or the op that chooses between them."""
    if not any(is_sparse):
        return geometry.dense(x, dense, Epilogue(bias=bias))
    if all(is_sparse) and packed.format in WITH_KERNELS:
        return CPU.run(x, packed, geometry, Epilogue(bias=bias))
    weight = (dense, list(packed.tensors), packed.format)
    return matmul_by_size(x, *weight, None, bias, None, "none", *geometry, list(is_sparse))


def _matmul_by_size(
    x: Tensor, dense: Tensor, packed: Sequence[Tensor], format: str, *rest: Any
) -> Tensor:
    epilogue, geometry, is_sparse = Epilogue(*rest[:4]), Geometry.of(*rest[4:8]), rest[8]
    tokens = geometry.count_tokens(x, dense.shape)
    if not (tokens and decision_for(tokens, is_sparse)):
        return _dense_matmul(x, dense, geometry, epilogue)
    backend, weight = backend_for(x), PackedWeight(format, packed, dense.shape)
    y, failure = run_or_fall_back(
        backend,
        (x.device, x.dtype, dense.shape, tokens),
        lambda: backend.run(x, weight, geometry, epilogue),
        lambda: _dense_matmul(x, dense, geometry, epilogue),
    )
    if failure is not None:
        runs.record_run(dense, runs.OUTPUT, failure)
    return y


def _dense_matmul(x: Tensor, dense: Tensor, geometry: Geometry, epilogue: Epilogue) -> Tensor:
    """Run the dense op, with the output strides that the fake kernel has promised to Inductor."""
    y = geometry.dense(x, dense, epilogue)
    if geometry.is_linear:
        return y.contiguous()
    expected = geometry.empty_output(x, dense.shape)
    return y if y.stride() == expected.stride() else expected.copy_(y)


matmul_by_size = define_kernel(
    "matmul_by_size(Tensor x, Tensor dense, Tensor[] packed, str format, Tensor? scale, "
    f"Tensor? bias, Tensor? residual, str activation, {GEOMETRY}, bool[] is_sparse) -> Tensor",
    _matmul_by_size,
    lambda x, dense, *rest: Geometry.of(*rest[6:10]).empty_output(x, dense.shape),
)


def _experts_matmul(
    x: Tensor,
    packed: Sequence[Tensor],
    format: str,
    shape: Sequence[int],
    chosen: Tensor | None,
    ends: Tensor | None,
) -> Tensor:
    """Multiply consecutive groups of the rows of `x` by one expert each.

    `packed` holds all experts as one matrix, and `shape` is [experts, outputs, inputs].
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
