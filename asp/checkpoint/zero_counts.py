"""Measures the sparsity of tensors and recognizes their patterns, without knowing their model.

An N:M pattern keeps at most N of every M consecutive elements along a weight's *input dimension*,
which is the dimension that its matmul sums over.
"""

from __future__ import annotations

import torch
from torch import Tensor

from asp.checkpoint.metadata import INCOMPRESSIBLE_DTYPES
from asp.formats import bitmask
from asp.masks.checks import (
    MIN_PRUNED_SPARSITY,
    infer_pattern,
    satisfies_pattern,
    zeros_are_rounded,
)
from asp.masks.pattern import NM, Pattern, Unstructured

# A pattern is guessed from the tensor's top-left corner of this many rows and columns. The number
# is a multiple of every group size M that is tried.
_CORNER_SIZE = 128


class ZeroCounts:
    """Adds up the zeros of float tensors, for the sparsity that a saved config.json records."""

    def __init__(self) -> None:
        self.entries = self.nonzeros = 0  # The counts of all elements, and of the non-zero ones.
        self.patterns: set[str] = set()  # The patterns of the pruned tensors, such as "2:4".

    def add(self, tensor: Tensor) -> None:
        # INCOMPRESSIBLE_DTYPES are e8m0, which has no zero, and float4, with two values in a byte.
        if tensor.is_floating_point() and tensor.dtype not in INCOMPRESSIBLE_DTYPES:
            nonzeros = count_nonzero(tensor)
            self.entries += tensor.numel()
            self.nonzeros += nonzeros
            if (pattern := recognize_pattern(tensor, nonzeros)) is not None:
                self.patterns.add(str(pattern))


def count_nonzero(tensor: Tensor) -> int:
    """Count the non-zeros. Unlike torch's function, this also takes 8-bit floats."""
    if tensor.element_size() > 8:  # The bitmask code takes entries of at most 8 bytes.
        return int(tensor.count_nonzero())
    # `of_nonzeros` returns a *bitmask*: one bit for each element, which is set if it is not zero.
    return bitmask.count(bitmask.of_nonzeros(tensor), tensor.numel())


def recognize_pattern(tensor: Tensor, nonzeros: int) -> Pattern | None:
    """Return the pattern of a tensor with that many non-zeros, or None if it does not look pruned.

    The tensor's layer is unknown, so each dimension that could be its input dimension is tried. A
    pattern that is N:M along both rows and columns (2D) is reported as ordinary N:M.
    """
    # A tensor looks pruned if at least the fraction MIN_PRUNED_SPARSITY (0.1) of it is zero.
    if tensor.dim() < 2 or not 0 < nonzeros <= (1 - MIN_PRUNED_SPARSITY) * tensor.numel():
        return None
    tensor = tensor.detach().cpu()
    corner = _is_nonzero(tensor[:_CORNER_SIZE, :_CORNER_SIZE])
    input_dims = dict.fromkeys((1, 0, tensor.dim() - 1))
    for input_dim in input_dims:
        # Guessing from a corner and checking that one guess is far faster than trying all patterns.
        guess = infer_pattern(corner, input_dim)
        if isinstance(guess, NM) and _has_pattern(tensor, NM(guess.n, guess.m), input_dim):
            return NM(guess.n, guess.m)
    sparsity = 1 - nonzeros / tensor.numel()
    # `infer_pattern` reports N:M only if the density is close to N/M. A 2:4 weight with many
    # all-zero rows is sparser than that, so check 2:4 directly.
    if sparsity >= 0.5:
        likely_dims = (dim for dim in (1, 0) if satisfies_pattern(corner, NM(2, 4), dim))
        if any(_has_pattern(tensor, NM(2, 4), dim) for dim in likely_dims):
            return NM(2, 4)
    if any(zeros_are_rounded(tensor, dim, 1 - sparsity) for dim in input_dims):
        return None
    return Unstructured(sparsity)


def _has_pattern(tensor: Tensor, pattern: NM, input_dim: int) -> bool:
    """Return whether `input_dim` divides into groups of M, each with at most N non-zeros."""
    if tensor.shape[input_dim] % pattern.m:
        return False
    if input_dim != tensor.dim() - 1 or 8 % pattern.m:
        return satisfies_pattern(_is_nonzero(tensor), pattern, input_dim)
    # The bitmask has one bit for each element. M divides 8, so each of its bytes covers whole
    # groups, and it is enough to check each distinct byte value once.
    distinct = bitmask.of_nonzeros(tensor).bincount().nonzero()[:, 0].to(torch.uint8)
    return satisfies_pattern(bitmask.to_mask(distinct, [len(distinct), 8]), pattern, input_dim=1)


def _is_nonzero(tensor: Tensor) -> Tensor:
    """Return `tensor != 0`, for any dtype."""
    return bitmask.to_mask(bitmask.of_nonzeros(tensor), tensor.shape)
