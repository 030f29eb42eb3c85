"""The ops behind `asp.training`, which choose a new transposable 2:4 mask on every call.

A *transposable* mask keeps 2 of every 4 entries along both rows and columns, so it serves the
backward pass too. To *pack* a matrix is to store it in the compact form that a sparse kernel reads.
A *backend* offers one device's sparse kernels. A `Run` is the name of the kernel that was chosen
for a matmul, and the reason.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asp import _native
from asp.backends import triton_mask
from asp.backends.autotune import autotune, run_or_fall_back
from asp.backends.backend import TuningProblem, WeightTraits
from asp.backends.cpu import CPU
from asp.backends.devices import backend_for, unsupported_reason
from asp.backends.matmul import LINEAR, Epilogue
from asp.formats.format import PackedWeight
from asp.formats.panels import DTYPES
from asp.formats.table import TWO_FOUR
from asp.masks.create import choose_mask
from asp.masks.pattern import MASK_2D_BEST, NM
from asp.ops.library import define_kernel
from asp.state import runs
from asp.state.runs import DENSE, INPUT_GRADIENT, NOT_SPARSE, OUTPUT, Run

_best_two_four, _sparsify_into = _native.op("best_two_four"), _native.op("sparsify_into")


class _NotTwoFour(Exception):
    """An operand that was passed as already masked is not 2:4, so the matmul has to run dense."""


def masked(matrix: Tensor) -> Tensor:
    """Apply the transposable 2:4 mask that keeps the largest sum of magnitudes.

    NaN and inf are kept, so that they stay visible.
    """
    if matrix.dim() != 2 or not matrix.is_floating_point():
        raise ValueError(f"expected a matrix of floats, got {matrix.dtype} {list(matrix.shape)}.")
    matrix = matrix.contiguous()
    # The Triton and C++ kernels are used for `DTYPES`: float32, bfloat16 and float16.
    if matrix.numel() and matrix.dtype in DTYPES:
        if matrix.is_cuda and (result := triton_mask.masked_if_possible(matrix)) is not None:
            return result
        # The C++ extension, if it is built, reads strided CPU tensors that are not subclasses.
        if _native.extension is not None and _native.is_plain_cpu(matrix):
            return _best_two_four(matrix)
    wide = torch.promote_types(matrix.dtype, torch.float32)
    scores = matrix.to(wide).abs().nan_to_num_(torch.finfo(wide).max)
    # MASK_2D_BEST finds the same mask by an exact search of each 4x4 tile.
    return torch.where(choose_mask(scores, NM(2, 4, MASK_2D_BEST), input_dim=1), matrix, 0)


def masked_and_packed(matrix: Tensor, dtype: torch.dtype, is_transposed: bool) -> PackedWeight:
    """Pack `masked(matrix).to(dtype)` or its transpose, without building the masked matrix."""
    packed = TWO_FOUR.empty(matrix.shape[::-1] if is_transposed else matrix.shape, dtype)
    _sparsify_into(matrix, *packed.tensors, is_transposed)
    return packed


# `define_kernel` registers a torch op from its schema, its implementation and its fake kernel.
masked_matrix = define_kernel(
    "masked_matrix(Tensor matrix) -> Tensor", masked, lambda matrix: matrix.new_empty(matrix.shape)
)


def _output_shape(
    sparse: Tensor, dense: Tensor, is_weight: bool, is_transposed: bool
) -> tuple[int, int]:
    """Return the shape of `masked_matmul`'s result, or raise if its operands do not fit."""
    if not (
        sparse.dim() == dense.dim() == 2
        and sparse.shape[not is_transposed] == dense.shape[1]
        and sparse.device == dense.device
    ):
        x, weight = (dense, sparse) if is_weight else (sparse, dense)
        raise ValueError(
            f"an input of shape {list(x.shape)} on {x.device} does not fit the weight "
            f"{list(weight.shape)} on {weight.device}."
        )
    shape = (dense.shape[0], sparse.shape[is_transposed])
    return shape if is_weight or is_transposed else shape[::-1]


def _fake(
    sparse: Tensor, dense: Tensor, bias: Tensor | None, dtype: torch.dtype, *options: Any
) -> Tensor:
    """Allocate the result of `masked_matmul`. `options` starts with is_weight, is_transposed."""
    return dense.new_empty(_output_shape(sparse, dense, *options[:2]), dtype=dtype)


def _masked_matmul(sparse: Tensor, dense: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """Run `masked_matmul` on the kernel that the autotuner chooses, and record that choice.

    The comment at the end of the file explains the operands and the options.
    """
    dtype, is_weight, is_transposed, is_masked, kernels = options
    device = sparse.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):  # The op's output dtype is already fixed.
            return _masked_matmul(sparse, dense, bias, *options)
    _output_shape(sparse, dense, is_weight, is_transposed)
    is_left_operand = not (is_weight or is_transposed)  # See the table at the end of the file.
    other, bias = dense.to(dtype), None if bias is None else bias.to(dtype)

    def matrix() -> Tensor:
        result = (sparse if is_masked else masked(sparse)).to(dtype)
        return result.T if is_transposed else result

    def run_dense() -> Tensor:
        return F.linear(*((matrix(), other) if is_left_operand else (other, matrix())), bias)

    def run_sparse() -> Tensor:
        if backend is not CPU:
            packed = backend.pack(matrix(), is_two_four=True)
        elif is_masked:  # Packing returns None if the matrix turns out not to be 2:4.
            packed = TWO_FOUR.pack(matrix())
        else:
            packed = masked_and_packed(sparse, dtype, is_transposed)
        if packed is None:
            raise _NotTwoFour
        if not is_left_operand:
            # `LINEAR` says that this is not a convolution. The epilogue adds the bias.
            return backend.run(other, packed, LINEAR, Epilogue(bias=bias))
        y = backend.run_transposed(other, packed)
        return y if bias is None else y.add_(bias)

    weight, x = (sparse, dense) if is_weight else (dense, sparse)
    # `reason` says why the device has no sparse kernel for the dtype, and is None if it has one.
    if (reason := unsupported_reason(sparse, dtype)) is not None:
        result, run = run_dense(), Run(DENSE, reason)
    else:
        backend, shape = backend_for(sparse), (len(weight), sparse.shape[1])
        # The autotuner times sparse against dense, once for each distinct problem. 0.5 is the
        # density of 2:4, and `repacks` says that packing is part of each call's cost.
        kind, traits = ("sparsifying", *options[1:4]), WeightTraits(TWO_FOUR.name, dtype, 0.5)
        problem = TuningProblem(kind, shape, traits, len(x) if 0 not in shape else 0, repacks=True)
        try:  # Tuning happens here, on the real operands, as their shapes are not known earlier.
            run = autotune(backend, problem, kernels, lambda: (run_sparse, run_dense))
            if run.kernel == DENSE:
                result = run_dense()
            else:
                key = (sparse.device, problem)
                # `failure` is None, or a `Run` that says why the sparse kernel gave way to dense.
                result, failure = run_or_fall_back(backend, key, run_sparse, run_dense)
                run = failure or run
        except _NotTwoFour:
            result, run = run_dense(), NOT_SPARSE
    # `asp.summary` shows which kernel computed each parameter's output and its input gradient.
    if type(weight) is nn.Parameter:
        runs.record_run(weight, INPUT_GRADIENT if is_transposed else OUTPUT, run)
    return result


# Let S be `masked(sparse)`, or `sparse` itself if `is_masked`. The op computes:
#
#     `sparse` is    forward (not is_transposed)    backward (is_transposed)
#     the weight     dense @ S.T + bias             dense @ S, the input gradient
#     the input      S @ dense.T + bias             dense @ S, the weight gradient
#
# `is_weight` selects the row. The result has `dtype`. `kernels` is "auto", "sparse" or "dense", as
# in `asp.compile`.
# The backward pass chooses the mask again, which is cheap and saves keeping it in memory.
masked_matmul = define_kernel(
    "masked_matmul(Tensor sparse, Tensor dense, Tensor? bias, ScalarType dtype, "
    "bool is_weight, bool is_transposed, bool is_masked, str kernels) -> Tensor",
    _masked_matmul,
    _fake,
)
