"""Top-k choices with priorities, for RigL, SET and GMP, which change masks during training.

A score is the non-negative importance of one entry of a weight. All masks here are boolean tensors
in the weight's shape. An n:m "group" is m consecutive entries along `input_dim`, the dimension that
the matmul sums over. A "2D" pattern is n:m in the rows and the columns of every m×m "tile". A
"chunk" is a view of some of the weight's rows.
"""

from __future__ import annotations

import torch
from torch import Tensor

from asp.masks.create import choose_mask
from asp.masks.matrix import from_tiles, row_chunks, to_matrix, to_tiles, write_matrix
from asp.masks.pattern import MASK_2D_BEST, NM
from asp.masks.unstructured import keep_highest


def as_scores(values: Tensor, favoured: Tensor) -> Tensor:
    """Return the magnitudes of `values` as finite scores.

    A zero where the mask `favoured` is True gets a tiny positive score, so it beats other zeros.
    """
    scores = values.detach().to(torch.promote_types(values.dtype, torch.float32)).abs()
    scores.nan_to_num_(nan=0.0)
    return scores.masked_fill_(favoured & (scores == 0), torch.finfo(scores.dtype).tiny)


def top_k_mask(scores: Tensor, count: int, required: Tensor | None = None) -> Tensor:
    """Return the mask of the `count` highest scores. `required` entries rank above all others.

    Of equal scores, the earlier entry wins.
    """
    if count in (0, scores.numel()):
        return torch.full_like(scores, count > 0, dtype=torch.bool)
    scores = scores if required is None else scores.masked_fill(required, torch.inf)
    (chosen,) = keep_highest(lambda: iter([scores]), count)
    return chosen


def with_priority(scores: Tensor, required: Tensor, m: int) -> Tensor:
    """Rescale scores so that one `required` entry outweighs the sum of all others in a tile."""
    dtype = torch.float32 if scores.device.type == "mps" else torch.float64
    scaled = scores.to(dtype) / scores.max().to(dtype).clamp(min=torch.finfo(scores.dtype).tiny)
    return scaled.add_(required, alpha=m * m + 1)


def refill(kept: Tensor, survivors: Tensor, scores: Tensor, pattern: NM, input_dim: int) -> Tensor:
    """Return an n:m mask that keeps `survivors`, and adds the highest-scoring other entries.

    `kept` is the current mask, and `survivors` is a subset of it. Each group (or each tile, for a
    2D pattern) ends up with as many entries as it has in `kept`.
    """
    m, ranking = pattern.m, with_priority(scores, survivors, pattern.m)
    # Refill a 2D mask with the exact algorithm, MASK_2D_BEST, even if a greedy one first chose it.
    best = NM(pattern.n, m, MASK_2D_BEST) if pattern.is_2d else pattern
    chosen = choose_mask(ranking, best, input_dim)

    def groups_of(chunk: Tensor) -> Tensor:
        """Return the chunk with one row for each group, or for each tile of a 2D pattern."""
        matrix = to_matrix(chunk, m)
        return to_tiles(matrix, m).flatten(0, 1).T if pattern.is_2d else matrix.reshape(-1, m)

    # `chosen` has n entries in every group, but `kept` may have fewer. That happens if `kept` comes
    # from the greedy 2D algorithm or from a weight's zeros, or if m does not divide the input
    # dimension. In such groups, drop the lowest-ranked entries of `chosen` until the counts match.
    chunks = (row_chunks(tensor, input_dim, m) for tensor in (chosen, kept, ranking))
    for chunk, old_chunk, ranking_chunk in zip(*chunks, strict=True):
        new, old = groups_of(chunk), groups_of(old_chunk)
        old_counts, new_counts = old.sum(dim=1, keepdim=True), new.sum(dim=1, keepdim=True)
        if torch.equal(old_counts, new_counts):
            continue
        chosen_scores = groups_of(ranking_chunk).masked_fill(~new, -1)
        order = chosen_scores.argsort(dim=1, descending=True, stable=True)
        # A group in which `chosen` has too few entries keeps its old mask.
        new = torch.where(new_counts < old_counts, old, order.argsort(dim=1) < old_counts)
        shape = to_matrix(chunk, m).shape
        write_matrix(chunk, from_tiles(new.T.reshape(m, m, -1), shape) if pattern.is_2d else new)
    return chosen
