"""Measures a tensor's density, and checks or infers the sparsity pattern of its zeros.

A pattern is `NM` (at most n non-zeros in each group of m) or `Unstructured`. Groups run along
`input_dim`, the dimension that the weight's matmul sums over. A "2D" pattern is also n:m along the
other dimension, so it constrains the rows and columns of each m×m tile.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asp.distributed.sharding import gather_full
from asp.masks.matrix import row_chunks, to_matrix, to_tiles
from asp.masks.pattern import MASK_1D, MASK_2D_BEST, NM, MaskAlgo, Pattern, Unstructured, parse_nm

# `infer_pattern` calls a weight dense below this fraction of zeros. A few zeros occur by chance.
_MIN_SPARSITY = 0.01
# The stricter limit of `infer_clear_pattern`: a weight without a mask counts as pruned if at least
# this fraction of it is zero. Dead units in a dense weight leave fewer zeros.
MIN_PRUNED_SPARSITY = 0.1
_GROUP_SIZES = (4, 8, 16, 32)  # The values of m that `infer_pattern` tries.
# A weight counts as n:m only if its density is at least this fraction of n/m. A much sparser
# unstructured weight may satisfy n:m by chance.
_MIN_FILL = 0.9
_MAX_ROUNDED_SPARSITY = 0.25  # Rounding to 4 bits leaves fewer zeros than this in a dense weight.
_MAX_4_BIT_MANTISSAS = 7  # asp's levels are powers of two times an odd number up to 13.


def check_sparsity(
    tensor: Tensor | NDArray[Any], n: int = 2, m: int = 4, algo: MaskAlgo | str = MASK_1D
) -> bool:
    """Return whether every group of `m` entries along dim 1 holds at most `n` non-zeros.

    With a 2D `algo`, the groups along dim 0 must do so too. A 1-D tensor or array is one row.

    >>> check_sparsity(torch.tensor([[0.0, -5.0, 2.0, 0.0]]))
    True
    """
    pattern = parse_nm(n, m, algo)
    return satisfies_pattern(gather_full(as_matrix(tensor)), pattern, input_dim=1)


def calculate_density(tensor: Tensor | NDArray[Any]) -> float:
    """Return the fraction of entries that are not zero, or 0.0 for an empty tensor.

    >>> calculate_density(torch.tensor([[0.0, -5.0, 2.0, 0.0]]))
    0.5
    """
    tensor = as_tensor(tensor)
    return int(torch.count_nonzero(gather_full(tensor).detach())) / max(tensor.numel(), 1)


def satisfies_pattern(weight: Tensor, pattern: Pattern, input_dim: int) -> bool:
    """Return whether the weight has all the zeros that `pattern` requires. It may have more."""
    if isinstance(pattern, Unstructured):
        zeros = weight.numel() - int(torch.count_nonzero(weight.detach()))
        return zeros >= round(pattern.sparsity * weight.numel())
    # Check a few rows at a time, to bound the extra memory. `to_matrix` makes them [rows, inputs].
    for chunk in row_chunks(weight.detach(), input_dim, pattern.m):
        nonzero = to_matrix(chunk.bool(), pattern.m)
        if _group_counts(nonzero, pattern.m).amax() > pattern.n:
            return False
        if pattern.is_2d and to_tiles(nonzero, pattern.m).sum(dim=0).amax() > pattern.n:
            return False
    return True


def infer_pattern(weight: Tensor, input_dim: int) -> Pattern | None:
    """Return the pattern that the weight's zeros suggest, or None if it is dense."""
    sparsity = 1 - calculate_density(weight)
    if sparsity < _MIN_SPARSITY or weight.numel() == 0:
        return None
    for m in _GROUP_SIZES:
        if weight.shape[input_dim] % m:
            break
        # The most non-zeros in any group, which is the smallest n that the weight satisfies.
        fullest = max(
            int(_group_counts(to_matrix(chunk.bool()), m).amax())
            for chunk in row_chunks(weight.detach(), input_dim)
        )
        if 0 < fullest < m and 1 - sparsity >= _MIN_FILL * fullest / m:
            # MASK_2D_BEST stands for any 2D pattern here, and MASK_1D for n:m along rows only.
            is_2d = satisfies_pattern(weight, NM(fullest, m, MASK_2D_BEST), input_dim)
            return NM(fullest, m, MASK_2D_BEST if is_2d else MASK_1D)
    return Unstructured(sparsity)


def infer_clear_pattern(weight: Tensor, input_dim: int) -> Pattern | None:
    """Return the weight's pattern if at least 10% of it, but not all, is zero. Otherwise None.

    The weight must also be a float of 16 bits or more, and its zeros must not come from rounding.
    This is stricter than `infer_pattern`. Use it where asp derives a mask from a weight's zeros on
    its own, so that chance zeros do not become a mask.
    """
    if not weight.is_floating_point() or weight.element_size() < 2:
        return None
    density = calculate_density(weight)
    if not 0 < density <= 1 - MIN_PRUNED_SPARSITY:
        return None
    pattern = infer_pattern(weight, input_dim) or Unstructured(1 - density)
    # A 2:4 weight with many extra zeros, for example in dead rows, looks unstructured.
    may_be_2_4 = isinstance(pattern, Unstructured) and density <= 0.5
    if may_be_2_4 and satisfies_pattern(weight, NM(2, 4), input_dim):
        return NM(2, 4)
    is_chance = isinstance(pattern, Unstructured) and zeros_are_rounded(weight, input_dim, density)
    return None if is_chance else pattern


def zeros_are_rounded(weight: Tensor, input_dim: int, density: float) -> bool:
    """Return whether the weight is dense, and has its zeros from being rounded to 4 bits.

    Such a weight's groups of 16 inputs hold small integers times one scale. Apart from powers of
    two, by which single inputs may be scaled, a group then has only a few distinct magnitudes.
    """
    is_wide_float = weight.is_floating_point() and weight.element_size() > 1
    if density <= 1 - _MAX_ROUNDED_SPARSITY or not is_wide_float:
        return False
    matrix = to_matrix(next(row_chunks(weight.detach(), input_dim)), 4)
    groups = matrix[:, : matrix.shape[1] // 16 * 16].reshape(-1, 16).float()
    mantissas = groups.abs().frexp().mantissa.sort(dim=1).values
    distinct = ((mantissas.diff(dim=1) > 0).sum(dim=1) + (mantissas[:, 0] > 0)).float()
    return bool(distinct.mean() > 2 and distinct.max() <= _MAX_4_BIT_MANTISSAS)


def _group_counts(nonzero: Tensor, m: int) -> Tensor:
    """Count the True entries in each group of `m`."""
    columns = nonzero.reshape(-1, m).unbind(1)
    counts = columns[0].int()
    for column in columns[1:]:  # This is much faster than a sum over a short last dimension.
        counts += column
    return counts


def as_matrix(value: Tensor | NDArray[Any]) -> Tensor:
    """Return a user's weight as a tensor of at least two dimensions. A vector becomes one row."""
    tensor = as_tensor(value)
    if tensor.dim() == 0:
        raise ValueError("expected a weight of shape [out, in, ...] or one row, got shape [].")
    if tensor.is_complex():
        raise TypeError(f"expected a real weight, got {tensor.dtype}. Pass tensor.abs().")
    return tensor[None] if tensor.dim() == 1 else tensor


def require_values(tensor: Tensor, name: str) -> None:
    """Raise if the tensor is lazy or on the meta device. `name` is the message's subject."""
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} has no values: it is lazy. Run one forward pass first.")
    if tensor.is_meta:
        raise ValueError(
            f"{name} has no values: it is offloaded or on the meta device. Load its values first."
        )


def require_finite(tensor: Tensor, name: str, action: str = "ranked") -> None:
    """Raise "<name> holds NaN or inf, so its entries cannot be <action>" if that is so."""
    if tensor.numel() and tensor.is_floating_point():
        least, greatest = torch.aminmax(gather_full(tensor).detach())
        if not (least.isfinite() and greatest.isfinite()):
            raise ValueError(
                f"{name} holds NaN or inf, so its entries cannot be {action}. "
                "Reload it from a good checkpoint, or repair it with torch.nan_to_num."
            )


def as_tensor(value: object) -> Tensor:
    """Return a user's tensor or NumPy array as a tensor. Raises if it has no values."""
    if isinstance(value, np.ndarray):
        # Copy it, because torch does not accept read-only, reversed or byte-swapped arrays.
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    if not isinstance(value, Tensor):
        raise TypeError(f"expected a torch.Tensor or a NumPy array, got {type(value).__name__}.")
    require_values(value, "the tensor")
    return value
