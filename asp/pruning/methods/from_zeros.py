"""Adopts as masks the zeros of a checkpoint that was pruned elsewhere."""

from __future__ import annotations

from asp.distributed.sharding import gather_full
from asp.layers.candidates import Candidate
from asp.masks.checks import calculate_density, infer_pattern, satisfies_pattern
from asp.masks.pattern import NM, Pattern, Unstructured
from asp.pruning.method import Chooser, register
from asp.pruning.scored_masks import mask_for
from asp.state.mask import Mask


# A `Chooser` is a pruning method that needs no data, and a `Candidate` is a weight that it may
# prune. The flags tell `prune_model` that this method does not select weights by importance, and
# cannot be told how sparse to make each layer.
@register(Chooser, ranks_weights=False, takes_distribution=False)
def from_zeros(candidate: Candidate, pattern: Pattern, seed: int) -> Mask | None:
    """Return a mask that keeps the nonzero entries of the candidate's weight.

    If the weight is dense or all zeros, set `candidate.skipped` to that reason and return None.
    Raise if `pattern` is N:M and the zeros do not follow it. `seed` is unused.
    """
    weight, name = gather_full(candidate.weight.tensor).detach(), candidate.weight.name
    found, sparsity = infer_pattern(weight, candidate.input_dim), 1 - calculate_density(weight)
    if found is None or sparsity == 1:
        # Adopting a zero-initialised layer's zeros would stop it from ever training.
        candidate.skipped = "it is dense: no zeros to adopt" if sparsity < 1 else "it is all zeros"
        return None
    if isinstance(pattern, Unstructured):
        pattern = Unstructured(sparsity)
    elif not satisfies_pattern(weight, pattern, candidate.input_dim):
        # `pattern.algo` says whether N:M must hold along the inputs only, or along both dimensions.
        fix = f"n={found.n}, m={found.m}" if isinstance(found, NM) else f"sparsity={sparsity:.2g}"
        raise ValueError(
            f"{name!r} holds {sparsity:.0%} zeros, but not as {pattern} with "
            f"{pattern.algo.name}. Adopt them with {fix}, or exclude the layer."
        )
    return mask_for(candidate, weight.bool(), pattern)
