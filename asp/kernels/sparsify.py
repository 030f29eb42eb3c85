"""Choosing a transposable 2:4 mask anew on every call, and multiplying under it."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asp import _native
from asp.kernels import records
from asp.kernels.contest import Contest, settle
from asp.kernels.cuda import cusparselt, mask
from asp.kernels.image import multiply_strided
from asp.kernels.library import ANY_DEVICE, define_kernel
from asp.kernels.packing import DTYPES, TWO_FOUR, Layout, Packed, empty_two_four, pack_two_four
from asp.masks.create import choose_mask
from asp.masks.pattern import MASK_2D_BEST, NM

_NOT_PACKED = (0,) * 6


def masked(matrix: Tensor) -> Tensor:
    """`matrix` under its best 2D 2:4 mask. NaN and inf rank highest, so they are not hidden."""
    _require_matrix(matrix)
    matrix = matrix.contiguous()
    if matrix.numel() and matrix.dtype in DTYPES:
        if cusparselt.serves(matrix) and mask.is_available():
            return mask.masked(matrix)
        if _native.extension is not None and _native.is_plain_cpu(matrix):
            result = torch.empty(matrix.shape, dtype=matrix.dtype, device="cpu")
            _sparsify(matrix, (0, DTYPES[matrix.dtype], *_NOT_PACKED), False, result.data_ptr())
            return result
    wide = torch.promote_types(matrix.dtype, torch.float32)
    scores = matrix.to(wide).abs().nan_to_num_(torch.finfo(wide).max)
    return torch.where(choose_mask(scores, NM(2, 4, MASK_2D_BEST), 1), matrix, 0)


def masked_and_packed(matrix: Tensor, dtype: torch.dtype, is_transposed: bool) -> Packed:
    """`pack(masked(matrix).to(dtype))`, or its transpose, without the matrix in between."""
    _require_matrix(matrix)
    if not (matrix.is_cpu and matrix.numel() and matrix.dtype in DTYPES and dtype in DTYPES):
        raise ValueError(f"cannot pack {matrix.dtype} {list(matrix.shape)} on {matrix.device}.")
    matrix = (matrix if matrix.dtype is dtype else matrix.float()).contiguous()
    packed = empty_two_four(matrix.shape[::-1] if is_transposed else matrix.shape, dtype)
    _sparsify(matrix, packed.words, is_transposed, 0)
    return packed


def _sparsify(matrix: Tensor, packed: tuple[int, ...], is_transposed: bool, result: int) -> None:
    source = (matrix.data_ptr(), DTYPES[matrix.dtype], *matrix.shape)
    _native.extension.sparsify(*packed, is_transposed, result, *source, torch.get_num_threads())


def _require_matrix(matrix: Tensor) -> None:
    if matrix.dim() != 2 or not matrix.is_floating_point():
        raise ValueError(f"expected a matrix of floats, got {matrix.dtype} {list(matrix.shape)}.")


masked_matrix = define_kernel(
    "masked_matrix(Tensor matrix) -> Tensor",
    masked,
    lambda matrix: matrix.new_empty(matrix.shape),
    ANY_DEVICE,
)


def _product_shape(
    sparse: Tensor, dense: Tensor, is_weight: bool, is_transposed: bool
) -> tuple[int, int]:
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
    return dense.new_empty(_product_shape(sparse, dense, *options[:2]), dtype=dtype)


def _product(
    sparse: Tensor,
    dense: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    is_weight: bool,
    is_transposed: bool,
    is_masked: bool,
    how: str,
) -> Tensor:
    _product_shape(sparse, dense, is_weight, is_transposed)
    is_flipped = not (is_weight or is_transposed)
    other, bias = dense.to(dtype), None if bias is None else bias.to(dtype)

    def matrix() -> Tensor:
        result = (sparse if is_masked else masked(sparse)).to(dtype)
        return result.T if is_transposed else result

    def by_dense() -> Tensor:
        return F.linear(*((matrix(), other) if is_flipped else (other, matrix())), bias)

    def by_sparse() -> Tensor | None:
        own_bias = None if is_flipped else bias
        if cusparselt.serves(sparse):
            compressed, outputs = cusparselt.compress(matrix()), sparse.shape[is_transposed]
            y = cusparselt.multiply(other, compressed, outputs, own_bias, is_flipped)
        else:
            if is_masked:
                packed = pack_two_four((given := matrix()).shape, given)
            else:
                packed = masked_and_packed(sparse, dtype, is_transposed)
            if packed is None:
                return None
            y = multiply_strided(other, packed, own_bias, is_flipped)
        return y.add_(bias) if is_flipped and bias is not None else y

    if is_weight:
        shape, tokens = tuple(sparse.shape), len(dense)
    else:
        shape, tokens = (len(dense), sparse.shape[1]), len(sparse)
    name, layout = (is_weight, is_transposed, is_masked), Layout(TWO_FOUR, dtype, 0.5)
    result, run = settle(Contest(name, shape, layout, tokens, by_sparse, by_dense), sparse, how)
    weight = sparse if is_weight else dense
    if type(weight) is nn.Parameter:
        record = records.record_of(weight)
        if is_transposed:
            record.gradient_runs["input"] = run
        else:
            record.note(run)
    return result


# With S = masked(sparse), or `sparse` itself if it `is_masked`:
#
#                    not is_transposed      is_transposed
#     is_weight      dense @ S.T + bias     dense @ S        the output; the input's gradient
#     an input       S @ dense.T + bias     dense @ S        the output; the weight's gradient
#
# The backward pass chooses the mask again. That costs little, and saves holding it.
masked_product = define_kernel(
    "masked_product(Tensor sparse, Tensor dense, Tensor? bias, ScalarType dtype, "
    "bool is_weight, bool is_transposed, bool is_masked, str how) -> Tensor",
    _product,
    _fake,
    ANY_DEVICE,
)
