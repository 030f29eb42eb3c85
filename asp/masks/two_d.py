"""2D (transposable) masks, which are n:m along both the rows and the columns of every m×m tile.

The functions take a matrix of non-negative scores, which give the importance of each entry of a
weight, and return a boolean mask. `to_tiles` reshapes a matrix to [row in tile, column in tile,
tile], and `from_tiles` undoes that. Here a "pattern" is one valid mask of a single tile.
"""

from __future__ import annotations

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from asp import _native
from asp.masks.flow import best_by_flow
from asp.masks.matrix import from_tiles, to_tiles

_LARGEST_ENUMERATED_TILE = 4  # Up to this m, `best_2d` tries every valid pattern of a tile.
_INDEX_BITS = 7  # Enough to number those patterns. 2:4 has the most, with 90.
# Scores are rounded to integers of this many bits. A pattern keeps at most 12 entries (for 3:4),
# and the sum of their scores, followed by the pattern's index, fits in float64's 53 bits.
_SCORE_BITS = 42
_TILES_PER_MATMUL = 2048  # This keeps the [patterns, tiles] totals in the CPU's cache.


def greedy_2d(scores: Tensor, n: int, m: int) -> Tensor:
    """Visit each tile's entries from best to worst, and keep any whose row and column have room."""
    tiles = to_tiles(scores, m).reshape(m * m, -1).T
    order = tiles.argsort(dim=1, descending=True, stable=True).T.contiguous()  # [visit, tile]
    row_counts = torch.zeros(m, len(tiles), dtype=torch.int32, device=scores.device)
    column_counts = torch.zeros_like(row_counts)
    kept = torch.empty_like(order, dtype=torch.bool)
    for visit, index in enumerate(order.split(1)):
        row, column = index // m, index % m
        has_room = (row_counts.gather(0, row) < n) & (column_counts.gather(0, column) < n)
        row_counts.scatter_add_(0, row, has_room.int())
        column_counts.scatter_add_(0, column, has_room.int())
        kept[visit] = has_room[0]
    mask = torch.empty_like(kept).scatter_(0, order, kept)
    return from_tiles(mask.reshape(m, m, -1), scores.shape)


def best_2d(scores: Tensor, n: int, m: int) -> Tensor:
    """Keep the highest-scoring set with n entries in each row and column of every m×m tile."""
    if scores.device.type == "mps":  # MPS has no float64.
        return best_2d(scores.cpu(), n, m).to(scores.device)
    # The C++ kernel needs the extension to be built, and float32 scores in CPU memory.
    if (n, m) == (2, 4) and _native.can_compute_mask(scores):
        return _best_two_four_natively(scores)
    tiles = _as_integers(to_tiles(scores, m))
    if m > _LARGEST_ENUMERATED_TILE:
        # There are too many patterns to try, so solve each tile as a minimum-cost flow problem.
        return from_tiles(best_by_flow(tiles.long(), n), scores.shape)

    patterns = _transposable_patterns(n, m).to(scores.device)  # [P, m*m]
    # The low bits of each total hold its pattern's index, so `amax` also tells which pattern won.
    weights = patterns.double() * 2**_INDEX_BITS
    labels = torch.arange(len(patterns), dtype=torch.float64, device=scores.device)[:, None]
    step = _TILES_PER_MATMUL if scores.device.type == "cpu" else tiles.shape[2]
    totals = [
        torch.addmm(labels, weights, part).amax(dim=0)
        for part in tiles.reshape(m * m, -1).split(step, dim=1)
    ]
    winners = torch.cat(totals).long() & (2**_INDEX_BITS - 1)
    return from_tiles(patterns.index_select(0, winners).T.reshape(m, m, -1), scores.shape)


def _best_two_four_natively(scores: Tensor) -> Tensor:
    """Compute `best_2d(scores, 2, 4)` with asp's C++ extension."""
    padding = -len(scores) % 4
    padded = (F.pad(scores, (0, 0, 0, padding)) if padding else scores).contiguous()
    mask = torch.empty_like(padded, dtype=torch.bool)
    _native.extension.best_mask(
        padded.data_ptr(), mask.data_ptr(), *padded.shape, torch.get_num_threads()
    )
    return mask[: len(scores)]


def _as_integers(tiles: Tensor) -> Tensor:
    """Scale each tile by a power of two and round it to integers, which are held in float64.

    Sums of these are exact in any order, so every device picks the same pattern.
    Rounding up keeps even the smallest non-zero score above zero.
    """
    largest = tiles.amax(dim=(0, 1)).double().clamp_(min=2.0**-900)
    # The largest power of two that does not exceed the tile's largest score.
    power_of_two = largest / torch.frexp(largest).mantissa / 2
    return tiles.to(torch.float64, copy=True).mul_(2.0 ** (_SCORE_BITS - 1) / power_of_two).ceil_()


@functools.cache
def _transposable_patterns(n: int, m: int) -> Tensor:
    """Return every m×m mask with n entries in each row and column, as [patterns, m*m]."""
    rows = [row for row in itertools.product((False, True), repeat=m) if sum(row) == n]
    tiles = torch.tensor(list(itertools.product(rows, repeat=m)), device="cpu")
    return tiles[(tiles.sum(dim=1) == n).all(dim=1)].flatten(1)
