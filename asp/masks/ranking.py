"""Choose among a weight's entries by given scores, for masks that move."""

from __future__ import annotations

import torch
from torch import Tensor

from asp.masks.create import choose_mask
from asp.masks.matrix import from_tiles, row_chunks, to_matrix, to_tiles, write_matrix
from asp.masks.pattern import MASK_2D_BEST, NM
from asp.masks.unstructured import keep_highest


def as_scores(values: Tensor, favoured: Tensor) -> Tensor:
    """Finite magnitudes, in which the `favoured` entries win among zeros."""
    scores = values.detach().to(torch.promote_types(values.dtype, torch.float32)).abs()
    scores.nan_to_num_(nan=0.0)
    return scores.masked_fill_(favoured & (scores == 0), torch.finfo(scores.dtype).tiny)


def highest(scores: Tensor, count: int, certain: Tensor | None = None) -> Tensor:
    """The `count` highest scores, the `certain` entries first of all. Ties go to the first."""
    if count in (0, scores.numel()):
        return torch.full_like(scores, count > 0, dtype=torch.bool)
    scores = scores if certain is None else scores.masked_fill(certain, torch.inf)
    (chosen,) = keep_highest(lambda: iter([scores]), count)
    return chosen


def with_priority(scores: Tensor, certain: Tensor, m: int) -> Tensor:
    """Scores in which one `certain` entry outweighs all the others of an m×m tile together."""
    wide = torch.float32 if scores.device.type == "mps" else torch.float64
    scaled = scores.to(wide) / scores.max().to(wide).clamp(min=torch.finfo(scores.dtype).tiny)
    return scaled.add_(certain, alpha=m * m + 1)


def refill(kept: Tensor, survivors: Tensor, scores: Tensor, pattern: NM, input_dim: int) -> Tensor:
    """Grow from `survivors` by score, until each group or tile holds as many as in `kept`."""
    m, ranking = pattern.m, with_priority(scores, survivors, pattern.m)
    best = NM(pattern.n, m, MASK_2D_BEST) if pattern.is_2d else pattern
    chosen = choose_mask(ranking, best, input_dim)

    def units(chunk: Tensor) -> Tensor:
        matrix = to_matrix(chunk, m)
        return to_tiles(matrix, m).flatten(0, 1).T if pattern.is_2d else matrix.reshape(-1, m)

    # Greedy, adopted and ragged masks leave some units less than full.
    chunks = (row_chunks(each, input_dim, m) for each in (chosen, kept, ranking))
    for chunk, old_chunk, ranking_chunk in zip(*chunks, strict=True):
        new, old = units(chunk), units(old_chunk)
        wanted, found = old.sum(dim=1, keepdim=True), new.sum(dim=1, keepdim=True)
        if torch.equal(wanted, found):
            continue
        order = (
            units(ranking_chunk).masked_fill(~new, -1).argsort(dim=1, descending=True, stable=True)
        )
        new = torch.where(found < wanted, old, order.argsort(dim=1) < wanted)
        shape = to_matrix(chunk, m).shape
        write_matrix(chunk, from_tiles(new.T.reshape(m, m, -1), shape) if pattern.is_2d else new)
    return chosen
