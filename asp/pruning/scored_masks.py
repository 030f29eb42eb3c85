"""Turns scores into a weight's mask, with asp's algorithms or with the user's own function.

A *score* is the importance of one weight entry, such as its magnitude, and a `Scorer` computes the
scores of a weight chunk by chunk. A *candidate* (`Candidate`) is a weight that might be pruned. Its
`mask_fn` is None, unless the user gave `asp.add_supported_layer` a function that chooses N:M masks
for that layer. A *pattern* is either N:M (`NM`) or an unstructured sparsity.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from asp.distributed.sharding import gather_full, shard_from_first_rank
from asp.layers.candidates import Candidate
from asp.masks.checks import as_tensor, satisfies_pattern
from asp.masks.create import Scorer, choose_mask
from asp.masks.matrix import input_last, to_matrix, write_matrix
from asp.masks.pattern import NM, Pattern
from asp.state.mask import Mask


def mask_for(candidate: Candidate, kept: Tensor, pattern: Pattern) -> Mask:
    """Wrap `kept`, an unsharded boolean tensor of the weight's shape, as the candidate's `Mask`.

    If the weight is sharded, each rank takes its shard of the first rank's `kept`. The ranks' own
    tensors may differ, for example if they used different seeds.
    """
    kept = shard_from_first_rank(kept, candidate.weight.tensor)
    return Mask(kept, pattern, candidate.input_dim, candidate.weight.name)


def by_scores(candidate: Candidate, pattern: Pattern, scorer: Scorer) -> Mask:
    """Return the mask that keeps the candidate's highest scores under the pattern."""
    weight, dim = gather_full(candidate.weight.tensor).detach(), candidate.input_dim
    if candidate.mask_fn is None or not isinstance(pattern, NM):
        return mask_for(candidate, choose_mask(weight, pattern, dim, scorer), pattern)
    kept = torch.empty_like(weight, dtype=torch.bool)
    # `input_last` yields views in which the dimension that the matmul sums over comes last: one per
    # expert if the parameter stacks mixture-of-experts weights, and otherwise just one. `to_matrix`
    # flattens such a view to 2D, padded to whole groups of m, and `write_matrix` copies back.
    for view, scores in zip(input_last(kept, dim), scorer(input_last(weight, dim)), strict=True):
        write_matrix(view, call_mask_fn(candidate, pattern, to_matrix(scores, pattern.m)))
    return mask_for(candidate, kept, pattern)


def call_mask_fn(candidate: Candidate, pattern: NM, scores: Tensor) -> Tensor:
    """Call the candidate's `mask_fn` on one matrix of scores, and check the mask it returns."""
    assert candidate.mask_fn is not None
    subject = f"the mask_fn for {candidate.weight.name!r}"
    mask = candidate.mask_fn(scores, n=pattern.n, m=pattern.m)
    if isinstance(mask, np.ndarray):
        mask = as_tensor(mask)
    if not isinstance(mask, Tensor) or mask.shape != scores.shape or (mask != mask.bool()).any():
        got = f"{mask.dtype} {list(mask.shape)}" if isinstance(mask, Tensor) else repr(mask)
        raise ValueError(
            f"{subject} must return a boolean tensor, or zeros and ones, of shape "
            f"{list(scores.shape)}, got {got}."
        )
    mask = mask.to(scores.device, torch.bool)
    if not satisfies_pattern(mask, pattern, input_dim=1):
        raise ValueError(
            f"{subject} returned a mask that is not {pattern} with {pattern.algo.name}. "
            f"It may keep at most {pattern.n} of every {pattern.m}."
        )
    return mask
