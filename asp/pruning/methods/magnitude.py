"""Keeps the weights of largest magnitude."""

from __future__ import annotations

from asp.distributed.sharding import is_sharded
from asp.layers.candidates import Candidate
from asp.masks.create import magnitudes
from asp.masks.pattern import Pattern
from asp.pruning.method import Chooser, register
from asp.pruning.scored_masks import by_scores
from asp.state import model_state
from asp.state.mask import Mask


# This makes "magnitude" a pruning method. A `Chooser` is a method that needs no calibration data,
# and a `Candidate` describes the weight to prune.
@register(Chooser)
def magnitude(candidate: Candidate, pattern: Pattern, seed: int) -> Mask:
    """Return the mask that keeps the largest entries of the candidate's weight under `pattern`.

    If the user registered a `mask_fn` for the layer, that function chooses from the magnitudes.
    `seed` is unused.
    """
    current, weight = model_state.mask_of(candidate.weight), candidate.weight.tensor
    if (
        current is not None
        and candidate.mask_fn is None
        and (current.pattern, current.input_dim) == (pattern, candidate.input_dim)
        and current.kept.shape == weight.shape
        # The weight is zero wherever the current mask prunes it.
        and current.covers(weight)
        # The ranks' shards of the mask also form a valid pattern when put together.
        and (not is_sharded(weight) or current.sync_with(weight))
    ):
        # The weight already fits its mask, so choosing again could only swap one zero for another.
        return current
    return by_scores(candidate, pattern, magnitudes)
