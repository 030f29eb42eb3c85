"""Chooses the mask of one weight, by scoring its entries and keeping the best.

A mask is a boolean tensor that is True where an entry is kept. `input_dim` is the dimension that
the weight's matmul sums over, and n:m groups run along it. A "chunk" is a view of some of the
weight's rows. A "2D" mask is n:m along both the rows and the columns of every m×m tile.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from asp.distributed.sharding import gather_full, shard_like
from asp.masks.checks import as_matrix, require_finite
from asp.masks.matrix import row_chunks, to_matrix, write_matrix
from asp.masks.one_d import best_1d
from asp.masks.pattern import MASK_1D, MASK_2D_BEST, MASK_2D_GREEDY, NM, MaskAlgo, Pattern, parse_nm
from asp.masks.two_d import best_2d, greedy_2d
from asp.masks.unstructured import keep_highest

# A scorer maps the chunks of one weight to their scores, which are non-negative and in float32 or
# wider. The entries with the highest scores are kept. Calling it again gives the same scores.
Scorer = Callable[[Iterable[Tensor]], Iterator[Tensor]]

# Each takes (scores, n, m) and returns a mask. `create_mask` describes the three algorithms.
_ALGORITHMS = {MASK_1D: best_1d, MASK_2D_GREEDY: greedy_2d, MASK_2D_BEST: best_2d}
_Array = TypeVar("_Array", Tensor, NDArray[Any])


def create_mask(tensor: _Array, n: int = 2, m: int = 4, algo: MaskAlgo | str = MASK_1D) -> _Array:
    """Choose the n:m mask that keeps the largest magnitudes of one weight.

    Args:
        tensor: A weight in PyTorch's layout, [out, in, ...]. Groups run along dim 1. A size that
            is not a multiple of `m` is treated as padded with zeros. A 1-D tensor is one row.
        n: The number of entries to keep in each group.
        m: The size of a group.
        algo: A `MaskAlgo`, or its name in lower case. "mask_1d" constrains only the rows.
            "mask_2d_greedy" and "mask_2d_best" constrain the columns too, greedily or optimally.

    Returns:
        A boolean tensor of the same shape and device, true where an entry is kept. If `tensor` is
        a NumPy array, so is the result.

    >>> create_mask(torch.tensor([[1.0, -5.0, 2.0, 0.5]]))
    tensor([[False,  True,  True, False]])
    """
    pattern = parse_nm(n, m, algo)
    matrix = as_matrix(tensor)
    require_finite(matrix, "the tensor")
    # A DTensor is gathered first, and gets a mask that is sharded in the same way.
    mask = shard_like(choose_mask(gather_full(matrix), pattern, input_dim=1), matrix)
    mask = mask[0] if tensor.ndim == 1 else mask
    return mask if isinstance(tensor, Tensor) else mask.numpy()


def magnitudes(chunks: Iterable[Tensor]) -> Iterator[Tensor]:
    """Score each entry by its absolute value."""
    for chunk in chunks:
        yield chunk.to(torch.float64 if chunk.dtype == torch.float64 else torch.float32).abs()


def random_scores(seed: int, layer: str | int) -> Scorer:
    """Return a scorer that ignores the values and draws uniform random scores.

    The scores depend only on `seed` and on `layer`, which is the layer's name or number.
    """

    def score(chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        # Draw on the CPU, so that a seed gives the same mask on every device.
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{layer}".encode()))
        for chunk in chunks:
            draws = torch.rand(chunk.shape, generator=generator, dtype=torch.float32, device="cpu")
            yield draws.to(chunk.device)

    return score


def choose_mask(
    weight: Tensor, pattern: Pattern, input_dim: int, scorer: Scorer = magnitudes
) -> Tensor:
    """Return the mask that keeps the highest scores that `pattern` allows.

    The weight is scored a chunk of rows at a time, which bounds the extra memory.
    """
    weight = weight.detach()
    mask = torch.empty_like(weight, dtype=torch.bool)
    if weight.numel() == 0:
        return mask
    # Each chunk has a multiple of this many rows, so that no tile is split between two chunks.
    tile_rows = pattern.m if isinstance(pattern, NM) and pattern.is_2d else 1

    def score_chunks() -> Iterator[Tensor]:
        return scorer(row_chunks(weight, input_dim, tile_rows))

    chunk_masks: Iterator[Tensor]
    if isinstance(pattern, NM):
        solve, n, m = _ALGORITHMS[pattern.algo], pattern.n, pattern.m
        chunk_masks = (solve(to_matrix(scores, m), n, m) for scores in score_chunks())
    else:
        # An unstructured pattern keeps the highest scores of the whole weight, in any position.
        chunk_masks = keep_highest(score_chunks, pattern.count_kept(weight.numel()))
    for chunk, chunk_mask in zip(row_chunks(mask, input_dim, tile_rows), chunk_masks, strict=True):
        write_matrix(chunk, chunk_mask)  # `chunk` is a view, so this fills in `mask`.
    return mask
