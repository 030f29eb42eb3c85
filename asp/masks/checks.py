"""What a tensor's zeros say about it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asp.distributed.sharding import whole
from asp.masks.matrix import row_chunks, to_matrix, to_tiles
from asp.masks.pattern import MASK_1D, MASK_2D_BEST, NM, MaskAlgo, Pattern, Unstructured, parse_nm

# Trained dense weights hold a few exact zeros by chance; pruned ones hold many.
_FEWEST_DELIBERATE_ZEROS = 0.01
# Without a mask, a weight counts as pruned from this share of zeros: dead units leave fewer.
PRUNED_FROM = 0.1
_GROUP_SIZES = (4, 8, 16, 32)
_FULL_GROUPS_IN_NM = 0.9


def check_sparsity(
    tensor: Tensor | NDArray[Any], n: int = 2, m: int = 4, algo: MaskAlgo | str = MASK_1D
) -> bool:
    """Whether every group of `m` along dim 1 holds at most `n` non-zeros.

    With a 2D `algo`, the groups along dim 0 must do so too. A 1-D tensor or array is one row.

    >>> check_sparsity(torch.tensor([[0.0, -5.0, 2.0, 0.0]]))
    True
    """
    pattern = parse_nm(n, m, algo)
    return holds(whole(as_matrix(tensor)), pattern, input_dim=1)


def calculate_density(tensor: Tensor | NDArray[Any]) -> float:
    """The fraction of entries that are not zero; 0.0 for an empty tensor.

    >>> calculate_density(torch.tensor([[0.0, -5.0, 2.0, 0.0]]))
    0.5
    """
    tensor = as_tensor(tensor)
    return int(torch.count_nonzero(whole(tensor).detach())) / max(tensor.numel(), 1)


def holds(weight: Tensor, pattern: Pattern, input_dim: int) -> bool:
    if isinstance(pattern, Unstructured):
        zeros = weight.numel() - int(torch.count_nonzero(weight.detach()))
        return zeros >= round(pattern.sparsity * weight.numel())
    for chunk in row_chunks(weight.detach(), input_dim, pattern.m):
        occupied = to_matrix(chunk.bool(), pattern.m)
        if _group_counts(occupied, pattern.m).amax() > pattern.n:
            return False
        if pattern.is_2d and to_tiles(occupied, pattern.m).sum(dim=0).amax() > pattern.n:
            return False
    return True


def infer_pattern(weight: Tensor, input_dim: int) -> Pattern | None:
    """The pattern that `weight` was evidently pruned to, or None if it is dense."""
    sparsity = 1 - calculate_density(weight)
    if sparsity < _FEWEST_DELIBERATE_ZEROS or weight.numel() == 0:
        return None
    for m in _GROUP_SIZES:
        if weight.shape[input_dim] % m:
            break
        fullest = max(
            int(_group_counts(to_matrix(chunk.bool()), m).amax())
            for chunk in row_chunks(weight.detach(), input_dim)
        )
        if 0 < fullest < m and 1 - sparsity >= _FULL_GROUPS_IN_NM * fullest / m:
            transposable = NM(fullest, m, MASK_2D_BEST)
            return transposable if holds(weight, transposable, input_dim) else NM(fullest, m)
    return Unstructured(sparsity)


def evident_pattern(weight: Tensor, input_dim: int) -> Pattern | None:
    """As `infer_pattern`, but only for a weight whose zeros are safe to adopt unasked."""
    if not weight.is_floating_point() or weight.element_size() < 2:
        return None
    density = calculate_density(weight)
    if not 0 < density <= 1 - PRUNED_FROM:
        return None
    pattern = infer_pattern(weight, input_dim) or Unstructured(1 - density)
    if isinstance(pattern, Unstructured) and density <= 0.5 and holds(weight, NM(2, 4), input_dim):
        return NM(2, 4)  # with dead rows
    return pattern


def _group_counts(occupied: Tensor, m: int) -> Tensor:
    places = occupied.reshape(-1, m).unbind(1)
    counts = places[0].int()
    for place in places[1:]:  # much faster than a sum over a short last dimension
        counts += place
    return counts


def as_matrix(given: Tensor | NDArray[Any]) -> Tensor:
    tensor = as_tensor(given)
    if tensor.dim() == 0:
        raise ValueError("expected a weight of shape [out, in, ...] or one row, got shape [].")
    if tensor.is_complex():
        raise TypeError(f"expected a real weight, got {tensor.dtype}. Pass tensor.abs().")
    return tensor[None] if tensor.dim() == 1 else tensor


def require_finite(tensor: Tensor, name: str) -> None:
    if tensor.numel() and tensor.is_floating_point():
        least, greatest = torch.aminmax(whole(tensor).detach())
        if not (least.isfinite() and greatest.isfinite()):
            raise ValueError(
                f"{name} holds NaN or inf, so its entries cannot be ranked. "
                "Reload it from a good checkpoint, or repair it with torch.nan_to_num."
            )


def as_tensor(given: object) -> Tensor:
    if isinstance(given, np.ndarray):
        # A copy, as torch takes no read-only, reversed or byte-swapped array.
        return torch.from_numpy(np.array(given, given.dtype.newbyteorder("="), order="C"))
    if not isinstance(given, Tensor):
        raise TypeError(f"expected a torch.Tensor or a NumPy array, got {type(given).__name__}.")
    if torch.nn.parameter.is_lazy(given) or given.is_meta:
        raise ValueError("the tensor is lazy or on the meta device. Give it values first.")
    return given
