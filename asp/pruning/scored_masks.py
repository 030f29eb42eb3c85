"""The pruning methods: each gives one candidate its mask, and changes nothing."""

from __future__ import annotations

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from asp.distributed.sharding import first_ranks_part, is_sharded, whole
from asp.masks.checks import calculate_density, holds, infer_pattern
from asp.masks.create import choose_mask
from asp.masks.matrix import input_last, to_matrix, write_matrix
from asp.masks.pattern import NM, Pattern, Unstructured
from asp.masks.scores import Scorer, magnitudes, random_scores
from asp.model import state
from asp.model.candidates import Candidate
from asp.model.mask import Mask

# Returns None for a layer that it leaves dense, having set the candidate's reason.
Method = Callable[[Candidate, Pattern, int], Mask | None]


def magnitude(candidate: Candidate, pattern: Pattern, seed: int) -> Mask:
    current, weight = state.mask_of(candidate.weight), candidate.weight.tensor
    if (
        current is not None
        and candidate.mask_fn is None
        and (current.pattern, current.input_dim) == (pattern, candidate.input_dim)
        and current.kept.shape == weight.shape
        and current.covers(weight)
        and (not is_sharded(weight) or current.follow(weight))
    ):
        return current  # choosing again could only move it among tied zeros
    return _by_scores(candidate, pattern, magnitudes)


def random(candidate: Candidate, pattern: Pattern, seed: int) -> Mask:
    # Seeded by name, so that a layer's mask does not depend on which others are pruned.
    layer_seed = zlib.crc32(f"{seed}/{candidate.weight.name}".encode())
    return _by_scores(candidate, pattern, random_scores(layer_seed))


def from_zeros(candidate: Candidate, pattern: Pattern, seed: int) -> Mask | None:
    weight, name = whole(candidate.weight.tensor).detach(), candidate.weight.name
    found = infer_pattern(weight, candidate.input_dim)
    density = calculate_density(weight)
    if found is None or density == 0:
        # Adopting a zero-initialised layer's zeros would freeze it for good.
        candidate.skipped = "it is dense: no zeros to adopt" if density else "it is all zeros"
        return None
    if isinstance(pattern, Unstructured):
        pattern = Unstructured(1 - density)
    elif not holds(weight, pattern, candidate.input_dim):
        remedy = (
            f"n={found.n}, m={found.m}" if isinstance(found, NM) else f"sparsity={1 - density:.2g}"
        )
        raise ValueError(
            f"{name!r} holds {1 - density:.0%} zeros, but not as {pattern} with "
            f"{pattern.algo.name}. Adopt them with {remedy}, or exclude the layer."
        )
    return mask_for(candidate, weight.bool(), pattern)


METHODS: dict[str, Method] = {"magnitude": magnitude, "random": random, "from_zeros": from_zeros}


def mask_for(candidate: Candidate, kept: Tensor, pattern: Pattern) -> Mask:
    kept = first_ranks_part(kept, candidate.weight.tensor)  # the ranks' seeds may differ
    return Mask(kept, pattern, candidate.input_dim, candidate.weight.name)


def _by_scores(candidate: Candidate, pattern: Pattern, scorer: Scorer) -> Mask:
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
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != scores.shape:
        got = f"{mask.dtype} {list(mask.shape)}" if isinstance(mask, Tensor) else repr(mask)
        raise ValueError(
            f"{culprit} must return a boolean tensor of shape {list(scores.shape)}, got {got}."
        )
    if not holds(mask, pattern, input_dim=1):
        raise ValueError(
            f"{culprit} returned a mask that is not {pattern} with {pattern.algo.name}. "
            f"It may keep at most {pattern.n} of every {pattern.m}."
        )
    return mask
