"""From scores to a candidate's mask, by asp's algorithms or by its registered `mask_fn`."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from asp.distributed.sharding import first_ranks_part, whole
from asp.layers.candidates import Candidate
from asp.masks.checks import as_tensor, holds
from asp.masks.create import choose_mask
from asp.masks.matrix import input_last, to_matrix, write_matrix
from asp.masks.pattern import NM, Pattern
from asp.masks.scores import Scorer
from asp.state.mask import Mask


def mask_for(candidate: Candidate, kept: Tensor, pattern: Pattern) -> Mask:
    kept = first_ranks_part(kept, candidate.weight.tensor)  # the ranks' seeds may differ
    return Mask(kept, pattern, candidate.input_dim, candidate.weight.name)


def by_scores(candidate: Candidate, pattern: Pattern, scorer: Scorer) -> Mask:
    if candidate.mask_fn is not None and isinstance(pattern, NM):
        kept = _by_mask_fn(candidate, pattern, scorer)
    else:
        kept = choose_mask(whole(candidate.weight.tensor), pattern, candidate.input_dim, scorer)
    return mask_for(candidate, kept, pattern)


def _by_mask_fn(candidate: Candidate, pattern: NM, scorer: Scorer) -> Tensor:
    weight, input_dim = whole(candidate.weight.tensor).detach(), candidate.input_dim
    kept = torch.empty_like(weight, dtype=torch.bool)
    all_scores = scorer(input_last(weight, input_dim))
    for target, scores in zip(input_last(kept, input_dim), all_scores, strict=True):
        write_matrix(target, by_mask_fn(candidate, pattern, to_matrix(scores, pattern.m)))
    return kept


def by_mask_fn(candidate: Candidate, pattern: NM, scores: Tensor) -> Tensor:
    """The registered function's mask for one matrix, validated."""
    assert candidate.mask_fn is not None
    culprit = f"the mask_fn for {candidate.weight.name!r}"
    mask = candidate.mask_fn(scores, n=pattern.n, m=pattern.m)
    if isinstance(mask, np.ndarray):
        mask = as_tensor(mask)
    if not isinstance(mask, Tensor) or mask.shape != scores.shape or (mask != mask.bool()).any():
        got = f"{mask.dtype} {list(mask.shape)}" if isinstance(mask, Tensor) else repr(mask)
        raise ValueError(
            f"{culprit} must return a boolean tensor, or zeros and ones, of shape "
            f"{list(scores.shape)}, got {got}."
        )
    mask = mask.to(scores.device, torch.bool)
    if not holds(mask, pattern, input_dim=1):
        raise ValueError(
            f"{culprit} returned a mask that is not {pattern} with {pattern.algo.name}. "
            f"It may keep at most {pattern.n} of every {pattern.m}."
        )
    return mask
