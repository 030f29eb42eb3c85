"""Searches for an order of a matrix's columns in which N:M pruning keeps a higher total score.

A *score* says how important a weight entry is, such as its magnitude. N:M pruning keeps the n
highest scores in each *group* of m neighbouring columns of a row.

The method is simulated annealing. A *block* is a run of neighbouring groups, and the C++ code in
csrc/masks/anneal.h swaps columns between the groups of a block. A *sweep* tries every such swap
once, at one temperature. This file sets the temperatures and divides the sweeps into *rounds*.
Before each round it shuffles the groups, so that different groups share a block.

Scores are passed transposed, as [columns, rows], so that each column is contiguous.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from asp import _native
from asp.masks.one_d import best_1d

MAX_GROUP_SIZE = 64  # The largest m that the C++ code supports.
_LANES = 16  # The C++ code reads the rows in vectors of this length.
# A block has about `_BLOCK_ENTRIES` scores, so that it fits in the CPU cache. Its number of columns
# stays between the other two limits.
_BLOCK_ENTRIES, _MIN_BLOCK_COLUMNS, _MAX_BLOCK_COLUMNS = 1 << 16, 32, 128
_MAX_ROUNDS, _MAX_SWEEPS = 64, 20000
_HOT, _COLD = 0.18, 0.06  # The first and last temperature, in standard deviations of a swap's gain.
# If each pair of columns is tried less often than this, the search is greedy: it would not have
# time to recover from accepting bad swaps.
_MIN_TRIES_TO_ANNEAL = 30
_SAMPLED_SWAPS = 32  # The number of random swaps from which the standard deviation is estimated.


def kept_total(columns: Tensor, n: int, m: int) -> float:
    """Return the sum of the scores that n:m pruning keeps, for scores of shape [columns, rows]."""
    rows, total = columns.shape[1], 0.0
    for groups in columns.view(-1, m, rows).split(max(1, (1 << 20) // (m * rows))):  # Saves memory.
        scores = groups.mT.reshape(-1, m)
        # `best_1d` returns the boolean mask of the n highest scores in each group.
        total += float((scores * best_1d(scores, n, m)).sum(dtype=torch.float64))
    return total


def best_order(columns: Tensor, n: int, m: int, work: float) -> Tensor | None:
    """Return the best order of the columns that was found, or None if none beats the present one.

    `work` limits the search. It is roughly the number of scores that may be read.
    """
    count = len(columns)
    if count <= m or not columns.any():
        return None
    scores = columns.float().cpu() / columns.max().item()
    scores = F.pad(scores, (0, -columns.shape[1] % _LANES)).contiguous()
    rows, generator = scores.shape[1], torch.Generator().manual_seed(0)
    block = min(max(_BLOCK_ENTRIES // rows, _MIN_BLOCK_COLUMNS), _MAX_BLOCK_COLUMNS)
    block = min(count, max(2, block // m) * m)  # It holds at least two whole groups.
    # A sweep tries count * block / 2 swaps. Each swap reads `rows` scores per column, and has an
    # overhead that equals reading about 64 more.
    affordable = int(2 * work / (count * block * (rows + 64)))
    # The other two limits stop a small matrix from using up all of `work`.
    sweeps = max(1, min(affordable, _MAX_SWEEPS * count // block, count**3 // 8))
    temperatures = torch.zeros(sweeps, dtype=torch.float32)  # At zero, only gains are accepted.
    if sweeps * block / count >= _MIN_TRIES_TO_ANNEAL:
        warm_sweeps, deviation = sweeps * 9 // 10, _gain_deviation(scores, n, m, generator)
        hottest = max(_HOT, 4 / count)  # With few columns, it is harder to leave a local optimum.
        temperatures[:warm_sweeps] = torch.linspace(hottest, _COLD, warm_sweeps) * deviation

    order, rounds = torch.arange(count), temperatures.chunk(_MAX_ROUNDS)
    best, best_total = None, kept_total(scores, n, m) * (1 + 1e-9)
    for seed, schedule in enumerate(rounds):
        order = order.view(-1, m)[torch.randperm(count // m, generator=generator)].flatten()
        addresses = (scores.data_ptr(), order.data_ptr(), schedule.data_ptr())
        sizes = (count, rows, n, m, block, len(schedule))
        # This runs one sweep for each temperature in `schedule`, and updates `order` in place.
        _native.extension.anneal(*addresses, *sizes, seed, torch.get_num_threads())
        # Evaluating a large matrix is slow, so that is done only after the last round.
        should_evaluate = schedule is rounds[-1] or scores.numel() <= _BLOCK_ENTRIES
        if should_evaluate and (total := kept_total(scores[order], n, m)) > best_total:
            best, best_total = order, total
    return best


def _gain_deviation(scores: Tensor, n: int, m: int, generator: torch.Generator) -> float:
    """Estimate the standard deviation of the gain from swapping two columns at random.

    A swap's gain is a sum over the rows, which are taken to be independent.
    """
    deviations = []
    for _ in range(_SAMPLED_SWAPS):
        two_groups = scores[torch.randperm(len(scores), generator=generator)[: 2 * m]]
        before, after = (
            columns.view(2, m, -1).topk(n, dim=1).values.sum(dim=(0, 1))
            for columns in (two_groups, two_groups.roll(1, 0))  # Rolling swaps one pair of columns.
        )
        deviations.append((after - before).std() * scores.shape[1] ** 0.5)
    return float(torch.stack(deviations).median())
