"""Find an order of a matrix's columns in which n:m keeps more; kernels/cpu/anneal.h swaps them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from asp import _native
from asp.masks.one_d import best_1d

LARGEST_GROUP = 64
_LANES = 16
_BLOCK_ENTRIES, _BLOCK_COLUMNS = 1 << 16, (32, 128)  # a block and its rivals should stay in cache
_MOST_ROUNDS, _MOST_SWEEPS = 64, 20000
_HOT, _COLD = 0.18, 0.06  # in standard deviations of a swap's gain
_ANNEALED_FROM = 30  # tries of each pair; with fewer, heat only undoes progress
_PROBES = 32


def kept_total(columns: Tensor, n: int, m: int) -> float:
    """Of scores [columns, rows]."""
    parts = columns.view(-1, m, columns.shape[1]).split(max(1, (1 << 20) // (m * columns.shape[1])))
    return sum(float((part * _largest(part, n)).sum(dtype=torch.float64)) for part in parts)


def _largest(groups: Tensor, n: int) -> Tensor:
    rows = groups.mT.reshape(-1, groups.shape[1])
    return best_1d(rows, n, groups.shape[1]).view(groups.mT.shape).mT


def best_order(columns: Tensor, n: int, m: int, work: float) -> Tensor | None:
    """None if none beats the present one. `work` is roughly the entries that it may read."""
    count = len(columns)
    if count <= m or not columns.any():
        return None
    scores = F.pad(
        columns.float().cpu() / columns.max().item(), (0, -columns.shape[1] % _LANES)
    ).contiguous()
    rows, draws = scores.shape[1], torch.Generator().manual_seed(0)
    block = min(max(_BLOCK_ENTRIES // rows, _BLOCK_COLUMNS[0]), _BLOCK_COLUMNS[1])
    block = min(count, max(2, block // m) * m)
    sweeps = max(
        1,
        min(
            int(2 * work / (count * block * (rows + 64))),
            _MOST_SWEEPS * count // block,
            count**3 // 8,
        ),
    )
    temperatures = torch.zeros(sweeps, dtype=torch.float32)
    if sweeps * block / count >= _ANNEALED_FROM:
        hot = sweeps * 9 // 10
        start = max(_HOT, 4 / count)  # few columns leave few ways out of a local best
        temperatures[:hot] = torch.linspace(start, _COLD, hot) * _spread(scores, n, m, draws)

    order, rounds = torch.arange(count), temperatures.chunk(_MOST_ROUNDS)
    best, most = None, kept_total(scores, n, m) * (1 + 1e-9)
    for seed, own in enumerate(rounds):
        order = order.view(-1, m)[torch.randperm(count // m, generator=draws)].flatten()
        addresses = (scores.data_ptr(), order.data_ptr(), own.data_ptr())
        sizes = (count, rows, n, m, block, len(own))
        _native.extension.anneal(*addresses, *sizes, seed, torch.get_num_threads())
        is_judged = own is rounds[-1] or scores.numel() <= _BLOCK_ENTRIES
        if is_judged and (total := kept_total(scores[order], n, m)) > most:
            best, most = order, total
    return best


def _spread(scores: Tensor, n: int, m: int, draws: torch.Generator) -> float:
    """The part of a swap's gain that is chance: what the rows' own gains add up to in squares."""
    spreads = []
    for _ in range(_PROBES):
        pair = scores[torch.randperm(len(scores), generator=draws)[: 2 * m]]
        before, after = (
            each.view(2, m, -1).topk(n, dim=1).values.sum(dim=(0, 1))
            for each in (pair, pair.roll(1, 0))
        )
        spreads.append((after - before).std() * scores.shape[1] ** 0.5)
    return float(torch.stack(spreads).median())
