"""The Python ops that multiply by a packed weight, which is a sparse weight in compact form.

`multiply` and `matmul_by_size` serve compiled graphs. `experts_matmul` serves mixture-of-experts
weights.

`is_sparse` holds the results of timing the sparse kernel against the dense one. Item `b` says
whether the sparse kernel is used for up to `2**b` tokens (matmul rows), and the last item also
serves all larger counts. If the items differ, `matmul_by_size` looks one up (`decision_for`) on
each call. A `format` is the name of a packed weight's layout. A *backend*, such as CPU, offers one
device's sparse kernels.

A `Geometry` holds a convolution's options, or marks a linear. An `Epilogue` holds what is applied
to the result: (scale, bias, residual, activation). Ops take both as four separate arguments.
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

# The part of an op's schema that holds the fields of a `Geometry`.
GEOMETRY = "int[] stride, int[] padding, int[] dilation, bool channels_last"


def multiply(
    x: Tensor,
    dense: Tensor,
    packed: PackedWeight,
    geometry: Geometry,
    bias: Tensor | None,
    is_sparse: Sequence[bool],
) -> Tensor:
    """Call torch's dense op, asp's C++ op, or the op that chooses between them at run time.

    `dense` and `packed` are two forms of the same weight.
    """
    if not any(is_sparse):
        return geometry.dense(x, dense, Epilogue(bias=bias))
    # WITH_KERNELS holds the formats that asp's C++ kernels for the CPU can multiply by.
    if all(is_sparse) and packed.format in WITH_KERNELS:
        return CPU.run(x, packed, geometry, Epilogue(bias=bias))
    weight = (dense, list(packed.tensors), packed.format)
    # The epilogue has only a bias: no scale, no residual and no activation function.
    return matmul_by_size(x, *weight, None, bias, None, "none", *geometry, list(is_sparse))


def _matmul_by_size(
    x: Tensor, dense: Tensor, packed: Sequence[Tensor], format: str, *rest: Any
) -> Tensor:
    """Implement `matmul_by_size`. `rest` holds the epilogue, the geometry and `is_sparse`."""
    epilogue, geometry, is_sparse = Epilogue(*rest[:4]), Geometry.of(*rest[4:8]), rest[8]
    tokens = geometry.count_tokens(x, dense.shape)
    if not (tokens and decision_for(tokens, is_sparse)):
        return _dense_matmul(x, dense, geometry, epilogue)
    backend, weight = backend_for(x), PackedWeight(format, packed, dense.shape)
    y, failure = run_or_fall_back(
        backend,
        # If the sparse kernel fails, later calls with this key go straight to the dense one.
        (x.device, x.dtype, dense.shape, tokens),
        lambda: backend.run(x, weight, geometry, epilogue),
        lambda: _dense_matmul(x, dense, geometry, epilogue),
    )
    if failure is not None:  # It names the dense kernel, and says why the sparse one was not used.
        # Let `asp.summary` report that this matmul ran dense, and why. `runs.OUTPUT` names the
        # matmul of the forward pass, as opposed to those that compute gradients.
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

    `packed` holds all experts as one matrix, and `shape` is [experts, outputs, inputs]. `chosen`
    gives the expert of each group, or is None for all experts in order. `ends` gives the row at
    which each group ends, or is None if the groups have equal sizes.
    """
    # `kernels` has the format's ops. Its `expert` slices one expert's tensors out of `packed`.
    (count, outputs, inputs), kernels = shape, kernel_format(format)
    experts = range(count) if chosen is None else chosen.tolist()
    step = len(x) // max(len(experts), 1)
    stops = [step * (index + 1) for index in range(len(experts))] if ends is None else ends.tolist()
    y = x.new_zeros(len(x), outputs)
    for expert, start, stop in zip(experts, [0, *stops], stops, strict=False):
        if stop > start:
            # Indexing the range resolves a negative index, and raises for one that is too large.
            tensors = kernels.expert(packed, range(count)[expert], count, outputs)
            # There is no bias and no activation function.
            y[start:stop] = kernels.linear(x[start:stop], *tensors, None, outputs, inputs, "none")
    return y


experts_matmul = define_kernel(
    "experts_matmul(Tensor x, Tensor[] packed, str format, int[] shape, Tensor? chosen, "
    "Tensor? ends) -> Tensor",
    _experts_matmul,
    lambda x, packed, format, shape, *_: x.new_empty(x.shape[0], shape[1]),
)
