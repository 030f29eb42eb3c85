"""Decorates an optimizer at its first step on a masked parameter, if the user has not done so.

To "decorate" an optimizer is to call `asp.decorate` on it, which makes it keep pruned entries at
zero. Doing that automatically needs a hook on every optimizer in the process. For an optimizer
without masked parameters, the hook costs one cache look-up per step. In a compiled step, the hook
adds a Dynamo guard but no graph break.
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

# Maps each optimizer that was found to have no masks to its `cache_key` at that time.
_unmasked: weakref.WeakKeyDictionary[Optimizer, Hashable] = weakref.WeakKeyDictionary()


def install_hook() -> None:
    """Register the hook. asp calls this once, when it first stores a mask or other model state."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    # While Dynamo traces, `guarded_call` turns the answer into a constant with a guard, so that
    # the graph breaks only if the optimizer does need decorating.
    if not torch.compiler.is_dynamo_compiling() or guarded_call(_needs_decorating, optimizer):
        _decorate_if_needed(optimizer)


@never_traced
def _decorate_if_needed(optimizer: Optimizer) -> None:
    # torch.distributed.checkpoint takes a dummy step just to create the optimizer's state.
    if not _needs_decorating(optimizer) or dcp.is_dummy_step(optimizer):
        return
    # If this optimizer runs inside a decorated one, such as ZeroRedundancyOptimizer, the outer one
    # applies the masks. The inner one must not apply them too. It may hold different parameters on
    # each rank. It would also erase the values that SR-STE training keeps in the pruned entries.
    # `stepping_optimizers` are those whose `step` is on the call stack.
    ids = set(map(id, parameters_of(optimizer)))
    for outer in filter(is_decorated, stepping_optimizers()):
        if ids.issubset(map(id, parameters_of(outer))):
            return
    # torch runs the optimizer's own hooks after the global ones, so this step is masked too.
    decorate(optimizer)


def _needs_decorating(optimizer: Optimizer) -> bool:
    """Return whether the optimizer is undecorated, although it has masks to take care of.

    A decorated optimizer saves masks in its `state_dict`, so one that has loaded such a state has
    masks too. So has one with "bypassed" masks, whose weights a parametrization now computes. Once
    decorated, it raises if training would fill in the zeros of those weights.
    """
    if is_decorated(optimizer):
        return False
    parameters = parameters_of(optimizer)
    # The answer can change if any mask is added or removed (`generation` then changes), or if the
    # optimizer loads a checkpoint with masks (`load_state_dict` replaces `optimizer.state`).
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
