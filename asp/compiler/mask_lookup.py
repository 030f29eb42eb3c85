"""Looks up a parameter's mask, and the reasons to run it dense that do not depend on its values.

A graph that asp's `torch.compile` backend compiles receives bare parameters without their modules,
so the look-up is by the parameter's `id`.

A *mask* records which entries of a weight are pruned. An *exclusion* is the user's request to keep
a layer dense.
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
    """Build the tables.

    `generation` is only the cache key. It is a counter that rises whenever a mask or an exclusion
    is added or removed.
    """
    masks = {key: weakref.ref(mask) for key, (_, mask) in model_state.masked_parameters().items()}
    shards = {key: id(shard) for key, shard in fsdp.sharded_by_gathered_id().items()}
    # A mask belongs to the shard, but a graph sees the gathered parameter.
    masks.update({key: masks[shard] for key, shard in shards.items() if shard in masks})
    return _Index(masks, excluded_parameters(), shards)


def mask_of(parameter: Tensor) -> Mask | None:
    """Return the parameter's mask, or None if it has none."""
    found = _index(model_state.generation()).masks.get(id(parameter))
    return None if found is None else found()


def is_gathered(parameter: Tensor) -> bool:
    """Return whether FSDP assembles this parameter from shards for each forward pass."""
    return id(parameter) in _index(model_state.generation()).gathered


def exclusion(parameter: Tensor) -> str | None:
    """Return the reason to show if the user has excluded the parameter, and otherwise None."""
    return _index(model_state.generation()).exclusions.get(id(parameter))


def dense_reason(parameter: Tensor, is_trained: bool) -> str | None:
    """Return why the parameter must run dense whatever its values are, or None."""
    if is_gathered(parameter):
        # The sparse kernels need a compact copy of the whole weight, which would defeat sharding.
        return fsdp.GATHERED  # The reason, as text for `asp.summary`.
    # A trained weight stays sparse only if a mask holds its zeros in place. A new LoRA matrix, for
    # example, is all zeros at first, but is dense after one step.
    return exclusion(parameter) or (_UNMASKED if is_trained and not mask_of(parameter) else None)


def policy_conflict(parameter: Tensor) -> str | None:
    """Return an error message if the parameter's training needs the gradients of pruned entries.

    A *policy* is an algorithm that updates masks during training. RigL, for example, regrows
    entries by their gradients, while SET (random regrowth) and GMP (gradual magnitude pruning) do
    not read them. The result is None if there is no conflict.
    """
    policy = mask_of(parameter) and policy_needing_dense_gradient(parameter)
    if policy is None:
        return None
    return (
        f"sparse_weight_grad=True leaves out the gradients of pruned entries, which {policy} "
        "needs. Compile without it, or use SET or GMP."
    )
