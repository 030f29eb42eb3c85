"""The CPU backend, which calls the ops of csrc/bindings/torch_ops.cpp.

It runs linears and convolutions on *packed* weights, which are stored in a compact format. TWO_FOUR
is the format for 2:4 weights, and GENERAL the one for any other pattern. `Backend` documents the
methods and the flags. `_native` is the module that loads asp's C++ extension.

A `Geometry` holds a convolution's parameters, which are empty for a linear. An `Epilogue` is what a
kernel applies to the matmul's result: a scale, a bias, a residual and an activation.
"""

from __future__ import annotations

import functools
import math
import os
import platform
import re
from collections.abc import Hashable
from pathlib import Path

import torch
from torch import Tensor

from asp import _native
from asp.backends.backend import Backend, TuningProblem
from asp.backends.matmul import NO_EPILOGUE, Epilogue, Geometry
from asp.formats import table
from asp.formats.format import PackedWeight
from asp.formats.panels import DTYPES, matrix_of, matrix_shape, weight_of
from asp.formats.table import FLOAT, GENERAL, TWO_FOUR, WITH_KERNELS

# A 1x1 convolution, with stride 1, padding 0 and dilation 1.
_POINTWISE = Geometry((1, 1), (0, 0), (1, 1), channels_last=False)
_kept_entries = _native.op("kept_entries")  # A weight's gradient, at its unpruned entries only.


class Cpu(Backend):
    has_convolutions = has_kept_gradient = True
    # Results need no check against the dense kernel, and packed tensors may move in memory.
    needs_verification = needs_stable_addresses = False
    saturating_tokens = 512  # With more tokens (input rows), sparse gains no more over dense.

    def unsupported_reason(self, dtype: torch.dtype) -> str | None:
        # `missing` says why the extension is not available, and is None if it is.
        return _native.missing if dtype in DTYPES else f"no sparse kernel for {dtype}"

    def pack(self, dense: Tensor, is_two_four: bool = False) -> PackedWeight | None:
        return table.pack(dense)  # Packing reads every entry anyway, so `is_two_four` is unused.

    def run(
        self, x: Tensor, weight: PackedWeight, geometry: Geometry, epilogue: Epilogue
    ) -> Tensor:
        format, tensors, shape = table.kernel_format(weight.format), weight.tensors, weight.shape
        scale, bias, residual, activation = epilogue
        if geometry.is_linear:
            return format.linear(x, *tensors, bias, *shape, activation)
        return format.convolution(x, *tensors, scale, bias, residual, shape, *geometry, activation)

    def run_linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        # This skips `kernel_format`'s check that the format has a kernel. Only the layers that
        # `asp.pack` builds call it, and they make that check when they are built or loaded.
        return WITH_KERNELS[weight.format].linear(x, *weight.tensors, bias, *weight.shape, "none")

    def run_transposed(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """Compute `weight @ x.T`, as a 1x1 convolution, whose output has that layout."""
        pointwise = weight._replace(shape=(*weight.shape, 1, 1))
        return self.run(_as_image(x), pointwise, _POINTWISE, NO_EPILOGUE)[0, :, 0]

    def kept_gradient(self, grad: Tensor, x: Tensor, kept: Tensor, geometry: Geometry) -> Tensor:
        """Compute the weight's gradient in float32 for its kept entries. The others are zero.

        `kept` is the weight's boolean mask, and `grad` is the gradient of the output.
        """
        shape = tuple(kept.shape)
        if geometry.is_linear:
            grad, x, shape, geometry = _as_image(grad), _as_image(x), (*shape, 1, 1), _POINTWISE
        if shape[2:] == (1, 1):  # A 1x1 convolution's mask is already a matrix.
            return _kept_entries(grad, x, kept.flatten(1), shape, *geometry[:3]).view(kept.shape)
        # `matrix_of` pads the mask's channels and flattens it to a matrix. `weight_of` undoes that.
        return weight_of(_kept_entries(grad, x, matrix_of(kept), shape, *geometry[:3]), shape)

    def density(self, weight: PackedWeight) -> float:
        """Return the number of stored values, padding included, relative to the dense weight."""
        stored = FLOAT[weight.format].stored_values(weight)
        return stored / math.prod(matrix_shape(weight.shape))

    def kernel_name(self, format: str) -> str:
        # `format` may also name asp's attention kernel, which is timed against torch's like a
        # sparse one. That name is not in the format table.
        is_dense = format in table.FORMATS and not table.FORMATS[format].is_sparse
        name = format if is_dense else f"sparse {format}"
        return f"{name} ({_native.instruction_set})"

    def wins_by_heuristic(self, problem: TuningProblem) -> bool:
        """Predict without timing whether the sparse kernel is faster than the dense one."""
        _, shape, (format, dtype, density), tokens, repacks = problem
        return (
            _native.instruction_set != "portable"  # The portable kernels have no hand-written SIMD.
            and math.prod(shape) * max(tokens, 8) >= 1 << 22
            and shape[0] >= 64
            and density <= {GENERAL.name: 0.4, TWO_FOUR.name: 0.6}.get(format, 0)
            # Dense 16-bit matmuls may have dedicated instructions. Sparse then surely wins only for
            # a linear with so few tokens that reading the weight takes all the time.
            and (dtype == torch.float32 or (tokens <= 2 and len(shape) == 2))
            # A weight that is packed again for each call needs many tokens to repay that.
            and (not repacks or tokens >= 512)
        )

    def machine(self) -> Hashable:
        """Identify the hardware and the settings for which a timing is valid."""
        return processor_id(), _native.instruction_set, torch.get_num_threads()


CPU = Cpu()


def _as_image(matrix: Tensor) -> Tensor:
    """View a [tokens, features] matrix as an image that is one pixel high."""
    return matrix.T[None, :, None, :]


@functools.cache
def processor_id() -> str:
    """Identify the CPU. Virtual machines have generic names, so model numbers are included."""
    info = Path("/proc/cpuinfo")
    first = info.read_text().partition("\n\n")[0] if info.exists() else ""
    fields = re.findall(r"^(?:model|cpu family|cache size|CPU part)[^:]*: (.*)", first, re.M)
    return " ".join([platform.machine(), *fields, f"x{os.cpu_count()}"])
