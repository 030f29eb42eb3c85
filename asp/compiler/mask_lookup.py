"""Looks up a parameter's mask, and the reasons to run it dense that do not depend on its values.

A graph receives bare parameters without their modules, so the look-up is by the parameter's `id`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Container, Mapping
from typing import NamedTuple

from torch import Tensor

from asp.distributed import fsdp
from asp.layers.exclusions import excluded_parameters
from asp.optim.decorate import policy_needing_dense_gradient
from asp.state import model_state
from asp.state.mask import Mask

_UNMASKED = "it is being trained, and asp holds no mask for it"


class _Index(NamedTuple):
    """Tables whose keys are the `id` of a parameter."""

    masks: Mapping[int, weakref.ref[Mask]]
    exclusions: Mapping[int, str]  # The values are the reasons for the exclusions.
    gathered: Container[int]  # The full parameters that FSDP gathers from their shards.


@functools.lru_cache(maxsize=1)
def _index(generation: int) -> _Index:
    """Build the tables. `generation` changes with any mask or exclusion, and is the cache key."""
    masks = {key: weakref.ref(mask) for key, (_, mask) in model_state.masked_parameters().items()}
    shards = {key: id(shard) for key, shard in fsdp.sharded_by_gathered_id().items()}
    # A mask belongs to the shard, but a graph sees the gathered parameter.
    masks.update({key: masks[shard] for key, shard in shards.items() if shard in masks})
    return _Index(masks, excluded_parameters(), shards)


def mask_of(parameter: Tensor) -> Mask | None:
    found = _index(model_state.generation()).masks.get(id(parameter))
    return None if found is None else found()


def is_gathered(parameter: Tensor) -> bool:
    """Return whether FSDP assembles this parameter from shards for each forward pass."""
    return id(parameter) in _index(model_state.generation()).gathered


def exclusion(parameter: Tensor) -> str | None:
    """Return a note on how the user excluded the parameter, or None if it is not excluded."""
    return _index(model_state.generation()).exclusions.get(id(parameter))


def dense_reason(parameter: Tensor, is_trained: bool) -> str | None:
    """Return why the parameter must run dense whatever its values are, or None."""
    if is_gathered(parameter):
        return fsdp.GATHERED  # A packed copy of the whole weight would defeat the sharding.
    # Without a mask, training does not preserve zeros. A new LoRA matrix is all zeros, for example.
    return exclusion(parameter) or (_UNMASKED if is_trained and not mask_of(parameter) else None)


def policy_conflict(parameter: Tensor) -> str | None:
    """Return an error message if a training policy, such as RigL, needs the full gradient."""
    policy = mask_of(parameter) and policy_needing_dense_gradient(parameter)
    if policy is None:
        return None
    return (
        f"sparse_weight_grad=True leaves out the gradients of pruned entries, which {policy} "
        "needs. Compile without it, or use SET or GMP."
    )
