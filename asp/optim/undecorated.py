"""Decorates an optimizer at its first step on a masked parameter, if the user has not done so.

This needs a hook on every optimizer in the process. For an optimizer without masked parameters,
the hook costs one cache look-up per step. It adds a guard but no graph break to a compiled step.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from asp._compat.dynamo import guarded_call, never_traced
from asp._compat.optimizers import stepping_optimizers
from asp.optim import dcp
from asp.optim.decorate import decorate, is_decorated
from asp.optim.mask_applier import bypassed_masks, parameters_of
from asp.optim.saved_state import has_loaded_masks
from asp.state import model_state

# For each optimizer without masks, the cache key under which that was last checked.
_unmasked: weakref.WeakKeyDictionary[Optimizer, Hashable] = weakref.WeakKeyDictionary()


def install_hook() -> None:
    """Register the hook. state/model_state.py calls this once, when it first stores any state."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    # While Dynamo traces, `guarded_call` turns the answer into a constant with a guard, so that
    # the graph breaks only if the optimizer does need decorating.
    if not torch.compiler.is_dynamo_compiling() or guarded_call(_needs_decorating, optimizer):
        _decorate_if_needed(optimizer)


@never_traced
def _decorate_if_needed(optimizer: Optimizer) -> None:
    if not _needs_decorating(optimizer) or dcp.is_dummy_step(optimizer):
        return
    # A decorated wrapper such as ZeroRedundancyOptimizer already applies the masks. The optimizer
    # inside it must not apply them too, because it may hold different parameters on each rank, and
    # because SRSTE needs the updated values of the pruned entries.
    ids = set(map(id, parameters_of(optimizer)))
    for outer in filter(is_decorated, stepping_optimizers()):
        if ids.issubset(map(id, parameters_of(outer))):
            return
    # torch runs the optimizer's own hooks after the global ones, so this step is masked too.
    decorate(optimizer)


def _needs_decorating(optimizer: Optimizer) -> bool:
    if is_decorated(optimizer):
        return False
    parameters = parameters_of(optimizer)
    # `load_state_dict` replaces `optimizer.state`, so its id shows whether masks may have loaded.
    cache_key = (model_state.generation(), id(optimizer.state), *map(id, parameters))
    if _unmasked.get(optimizer) == cache_key:
        return False
    if (
        not model_state.masked_parameters().keys().isdisjoint(map(id, parameters))
        or has_loaded_masks(optimizer)
        or bypassed_masks(parameters)
    ):
        return True
    _unmasked[optimizer] = cache_key
    return False
