"""The ordinary (1D) n:m mask, which constrains only the groups along each row."""

from __future__ import annotations

import torch
from torch import Tensor

from asp import _native

# Ranking a group compares all of its pairs. For larger groups than this, sorting is cheaper.
_LARGEST_RANKED_GROUP = 32


def best_1d(scores: Tensor, n: int, m: int) -> Tensor:
    """Return the boolean mask that keeps the n highest of every m consecutive scores in a row.

    `scores` has the importance of each entry of a weight. Of equal scores, the first wins.
    """
    groups = scores.reshape(-1, m)
    # asp's C++ extension has a faster kernel for 2:4 on float32 CPU tensors.
    if (n, m) == (2, 4) and _native.can_compute_mask(groups):
        groups, mask = groups.contiguous(), scores.new_empty(scores.shape, dtype=torch.bool)
        _native.extension.best_row_mask(
            groups.data_ptr(), mask.data_ptr(), len(groups), torch.get_num_threads()
        )
        return mask
    if m > _LARGEST_RANKED_GROUP:
        winners = groups.argsort(dim=1, descending=True, stable=True)[:, :n]
        mask = torch.zeros_like(groups, dtype=torch.bool).scatter_(1, winners, True)
        return mask.reshape(scores.shape)

    columns = torch.stack(groups.unbind(1))  # [m, groups]
    # An entry's rank is the number of entries in its group that beat it. Start as if the earlier
    # entry won every pair, and then correct the pairs in which the later entry wins.
    rank = torch.arange(m, dtype=torch.uint8, device=scores.device)[:, None].repeat(1, len(groups))
    for gap in range(1, m):
        later_wins = (columns[gap:] > columns[:-gap]).view(torch.uint8)
        rank[:-gap] += later_wins
        rank[gap:] -= later_wins
    return torch.stack((rank < n).unbind(0), dim=1).reshape(scores.shape)
