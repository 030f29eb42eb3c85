"""Keeps randomly chosen weights."""

from __future__ import annotations

from asp.layers.candidates import Candidate
from asp.masks.create import random_scores
from asp.masks.pattern import Pattern
from asp.pruning.method import Chooser, register
from asp.pruning.scored_masks import by_scores
from asp.state.mask import Mask


# A `Chooser` needs no calibration data. Data-parallel ranks may pass different seeds.
@register(Chooser, ranks_weights=False, differs_by_rank=True)
def random(candidate: Candidate, pattern: Pattern, seed: int) -> Mask:
    """Return a mask with `pattern` for the candidate's weight, by keeping the top random scores."""
    # The name is part of the seed, so a layer's mask does not depend on which others are pruned.
    return by_scores(candidate, pattern, random_scores(seed, candidate.weight.name))
