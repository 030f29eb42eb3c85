"""What asp knows about a parameter, beside its values: its mask, and reasons to leave it dense."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Container, Mapping
from typing import NamedTuple

from torch import Tensor

from asp.distributed import fsdp
from asp.layers.exclusions import excluded_parameters
from asp.state import gradient_readers, model_state
from asp.state.mask import Mask

UNMASKED = "it is being trained, and asp holds no mask for it"


class _Index(NamedTuple):
    """By each parameter's `id`."""

    masks: Mapping[int, weakref.ref[Mask]]
    exclusions: Mapping[int, str]
    gathered: Container[int]


@functools.lru_cache(maxsize=1)
def _index(generation: int) -> _Index:
    masks = {key: weakref.ref(mask) for key, (_, mask) in model_state.masked_parameters().items()}
    shards = {key: id(shard) for key, shard in fsdp.sharded_behind().items()}
    masks.update({key: masks[shard] for key, shard in shards.items() if shard in masks})
    return _Index(masks, excluded_parameters(), shards)


def mask_of(parameter: Tensor) -> Mask | None:
    found = _index(model_state.generation()).masks.get(id(parameter))
    return None if found is None else found()


def is_gathered(parameter: Tensor) -> bool:
    return id(parameter) in _index(model_state.generation()).gathered


def exclusion(parameter: Tensor) -> str | None:
    return _index(model_state.generation()).exclusions.get(id(parameter))


def dense_reason(parameter: Tensor, is_trained: bool) -> str | None:
    if is_gathered(parameter):
        return fsdp.GATHERED  # a packed copy would undo the sharding, and its memory comes and goes
    # A zero-initialised adapter looks sparse, but only until its first step.
    return exclusion(parameter) or (UNMASKED if is_trained and not mask_of(parameter) else None)


def policy_refusal(parameter: Tensor) -> str | None:
    """Why the parameter's gradient must stay whole."""
    if mask_of(parameter) is None or (policy := gradient_readers.reader_of(parameter)) is None:
        return None
    return (
        f"sparse_weight_grad=True leaves out the gradients of pruned entries, which {policy} "
        "needs. Compile without it, or use SET or GMP."
    )
