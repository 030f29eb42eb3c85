"""The best 2D mask of large tiles, as a min-cost flow solved for all tiles at once.

Each row first keeps its n best entries, which is optimal for the column counts it happens to
give. Then one entry at a time moves from an overfull column to an underfull one along the
cheapest chain of swaps within rows (successive shortest paths), which keeps the mask optimal
for its counts. It ends when every column holds n.
"""

from __future__ import annotations

import torch
from torch import Tensor

_UNREACHED = 1 << 61
_SCORE_BITS = 42


def best_by_flow(tiles: Tensor, n: int) -> Tensor:
    """`tiles` is int64 [row, column, tile], at most 2**42. Returns a mask of that shape."""
    m = tiles.shape[0]
    label_bits = m.bit_length()
    # A path sums up to 2m costs, whose low bits are left free to name a predecessor.
    spare_bits = max(0, _SCORE_BITS + 2 * label_bits + 2 - 60)
    costs = -(-tiles >> spare_bits) << label_bits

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
    m, _, count = costs.shape
    low_bits = (1 << m.bit_length()) - 1
    labels = torch.arange(m, device=costs.device)
    give_up = torch.where(mask, costs, _UNREACHED) + labels[None, :, None]  # column -> row
    take = torch.where(mask, _UNREACHED, -costs) + labels[:, None, None]  # row -> column

    # Bellman-Ford from all overfull columns. A predecessor changes only on a strict gain, so
    # tied scores cannot close a cycle.
    to_column = torch.where(excess > 0, 0, _UNREACHED)
    to_row = torch.full_like(to_column, _UNREACHED)
    row_before = torch.full_like(to_column, -1)
    column_before = torch.zeros_like(to_column)

    def relax(offers: Tensor, distance: Tensor, before: Tensor) -> Tensor:
        length = offers & ~low_bits
        gains = (length < distance) & (length < _UNREACHED // 2)
        torch.where(gains, length, distance, out=distance)
        torch.where(gains, offers & low_bits, before, out=before)
        return gains

    while True:
        relax((give_up + to_column[None]).amin(dim=1), to_row, column_before)
        if not relax((take + to_row[:, None]).amin(dim=0), to_column, row_before).any():
            break

    column = (torch.where(excess < 0, to_column, _UNREACHED) + labels[:, None]).amin(0) & low_bits
    tile = torch.arange(count, device=costs.device)
    while len(tile):
        row = row_before[column, tile]
        mask[row, column, tile] = True
        column = column_before[row, tile]
        mask[row, column, tile] = False
        goes_on = row_before[column, tile] >= 0
        column, tile = column[goes_on], tile[goes_on]
    return mask
