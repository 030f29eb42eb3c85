"""Finds the optimal 2D n:m mask of large m×m tiles, as a min-cost flow over all tiles at once.

A 2D mask keeps n entries in every row and every column of a tile. The optimal one has the highest
sum of the kept entries' importance scores. This file serves m > 4. For smaller tiles, two_d.py
tries every valid mask.

Each row starts by keeping its n best entries. That mask is optimal among those with the same column
counts (the number of kept entries in each column), but some columns have more than n entries and
others fewer. Each round then moves one entry from an overfull column to an underfull one, along the
cheapest chain of swaps within rows. This is the successive shortest paths algorithm, and the mask
stays optimal for its column counts. It ends when every column has n entries.
"""

from __future__ import annotations

import torch
from torch import Tensor

_UNREACHED = 1 << 61  # An "infinite" cost or distance, small enough that sums do not overflow.
_SCORE_BITS = 42  # Scores are at most 2**_SCORE_BITS.


def best_by_flow(tiles: Tensor, n: int) -> Tensor:
    """Return the mask of `tiles`, which holds int64 scores up to 2**42 as [row, column, tile]."""
    m = tiles.shape[0]
    label_bits = m.bit_length()
    # An entry's cost is its score, which is lost if the entry is dropped. The low `label_bits` of a
    # cost are left free for a row or column index (its "label"), so that one `amin` finds both the
    # minimum and its position. A path sums up to 2m costs. To avoid overflow for large m, the
    # scores lose their lowest bits, rounding up.
    dropped_bits = max(0, _SCORE_BITS + 2 * label_bits + 2 - 60)
    costs = -(-tiles >> dropped_bits) << label_bits

    best_in_row = costs.argsort(dim=1, descending=True, stable=True)[:, :n]
    mask = torch.zeros_like(costs, dtype=torch.bool).scatter_(1, best_in_row, True)
    while True:
        excess = mask.sum(dim=0) - n  # [column, tile]
        unsolved = excess.ne(0).any(dim=0).nonzero()[:, 0]
        if len(unsolved) == 0:
            return mask
        mask[:, :, unsolved] = _move_one_entry(
            costs[:, :, unsolved], mask[:, :, unsolved], excess[:, unsolved]
        )


def _move_one_entry(costs: Tensor, mask: Tensor, excess: Tensor) -> Tensor:
    """Move one entry of each tile from an overfull column to an underfull one, at least cost.

    `costs` and `mask` are [row, column, tile]. `excess` is [column, tile], and says how many
    entries more than n each column keeps.
    """
    m, _, count = costs.shape
    low_bits = (1 << m.bit_length()) - 1
    labels = torch.arange(m, device=costs.device)
    # The graph's edges: dropping a kept entry leads from its column to its row, and keeping a
    # pruned entry leads from its row to its column.
    drop = torch.where(mask, costs, _UNREACHED) + labels[None, :, None]
    keep = torch.where(mask, _UNREACHED, -costs) + labels[:, None, None]

    # Run Bellman-Ford from all overfull columns, finding the distance to each row and column and
    # its predecessor on the path. A predecessor changes only if the distance strictly falls, so
    # tied scores cannot create a cycle.
    to_column = torch.where(excess > 0, 0, _UNREACHED)
    to_row = torch.full_like(to_column, _UNREACHED)
    row_before = torch.full_like(to_column, -1)
    column_before = torch.zeros_like(to_column)

    def relax(candidates: Tensor, distance: Tensor, before: Tensor) -> Tensor:
        """Lower `distance` and update the predecessors `before`, in place. Return where it fell.

        Each of `candidates` is a path's length, with the predecessor's label in the low bits.
        """
        length = candidates & ~low_bits
        is_shorter = (length < distance) & (length < _UNREACHED // 2)
        torch.where(is_shorter, length, distance, out=distance)
        torch.where(is_shorter, candidates & low_bits, before, out=before)
        return is_shorter

    while True:
        relax((drop + to_column[None]).amin(dim=1), to_row, column_before)
        if not relax((keep + to_row[:, None]).amin(dim=0), to_column, row_before).any():
            break

    # Walk back from the nearest underfull column, and flip each entry on the path.
    column = (torch.where(excess < 0, to_column, _UNREACHED) + labels[:, None]).amin(0) & low_bits
    tile = torch.arange(count, device=costs.device)
    while len(tile):
        row = row_before[column, tile]
        mask[row, column, tile] = True
        column = column_before[row, tile]
        mask[row, column, tile] = False
        continues = row_before[column, tile] >= 0
        column, tile = column[continues], tile[continues]
    return mask
