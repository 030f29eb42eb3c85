"""`asp.decorate`, which makes an optimizer keep the pruned entries of its parameters at zero."""

from __future__ import annotations

import functools
import weakref
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from asp._compat.optimizers import wrapped_optimizer
from asp.optim.mask_applier import MaskApplier, parameters_of
from asp.optim.mask_updater import MaskUpdater, Progress, check_policy
from asp.optim.policies.policy import Policy
from asp.optim.stepping import Stepper
from asp.state import model_state

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)
# The optimizer's attribute that holds its `MaskApplier`, which zeroes pruned entries after a step.
_ATTRIBUTE = "_asp_applier"
# Maps each decorated optimizer to the object that runs its policy, which is the algorithm (such as
# RigL) that changes the masks during training. The order is that in which the optimizers were last
# passed to `decorate`.
_updaters: weakref.WeakKeyDictionary[Optimizer, MaskUpdater] = weakref.WeakKeyDictionary()


def decorate(optimizer: AnyOptimizer, policy: Policy | None = None) -> AnyOptimizer:
    """Make `optimizer` zero the pruned entries after every step, and return the same object.

    You may call this before or after `prune_model`, and more than once. From then on,
    `optimizer.state_dict()` includes the masks, and the layers that are excluded from pruning. If
    you do not call it, asp decorates the optimizer, without a policy, at its first step on a masked
    parameter.

    Args:
        optimizer: Any `torch.optim.Optimizer`.
        policy: `RigL`, `SET`, `GMP` or `SRSTE`, to change the masks during training. A policy
            that replaces a different one starts at step 0. None keeps the current policy.

    >>> import asp, torch
    >>> layer = torch.nn.Linear(8, 4)
    >>> optimizer = asp.decorate(torch.optim.AdamW(layer.parameters()))
    >>> _ = asp.prune_model(layer)
    >>> layer(torch.ones(8)).sum().backward()
    >>> optimizer.step()
    >>> asp.check_sparsity(layer.weight)
    True
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"expected a torch.optim.Optimizer, got {type(optimizer).__name__}. "
            "asp.decorate takes the optimizer, and asp.prune_model the model."
        )
    require_policy(policy)
    # Accelerate and Lightning hand out a proxy. The real optimizer is the one to decorate.
    if (inner := wrapped_optimizer(optimizer)) is not None:
        decorate(inner, policy)
        return optimizer
    applier = vars(optimizer).get(_ATTRIBUTE) or MaskApplier()
    if policy is not None:
        # This raises if the policy does not suit the optimizer or its parameters' current masks.
        check_policy(policy, optimizer, applier.masked(optimizer))
        applier.updater.set_policy(policy)
    if not is_decorated(optimizer):
        Stepper(optimizer, applier)  # The constructor replaces `optimizer.step`, and adds hooks.
        vars(optimizer)[_ATTRIBUTE] = applier
        # torch drops an optimizer's hooks when it is copied or pickled. `_reduce` makes the copy a
        # decorated optimizer again.
        vars(optimizer)["__reduce_ex__"] = functools.partial(_reduce, optimizer)
    _updaters.pop(optimizer, None)
    _updaters[optimizer] = applier.updater
    # Graphs from `asp.compile`, asp's wrapper of `torch.compile`, cache the result of
    # `policy_needing_dense_gradient` below. Make them ask again, as a new policy may have changed
    # the answer.
    model_state.invalidate_caches()
    return optimizer


def is_decorated(optimizer: Optimizer) -> bool:
    return _ATTRIBUTE in vars(optimizer)


def policy_needing_dense_gradient(parameter: Tensor) -> str | None:
    """Return the name of the policy that needs the parameter's dense gradient, if there is one.

    RigL and SRSTE read the gradients of pruned entries. `asp.compile(sparse_weight_grad=True)`
    would not compute those.
    """
    # If several optimizers hold the parameter, the most recently decorated one decides. The others
    # may be discarded optimizers that have not been garbage-collected yet.
    for optimizer, updater in reversed(list(_updaters.items())):
        if id(parameter) in map(id, parameters_of(optimizer)):
            return updater.policy_needing_dense_gradient()
    return None


def require_policy(policy: object) -> None:
    """Raise a TypeError unless `policy` is a `Policy` or None."""
    if policy is not None and not isinstance(policy, Policy):
        raise TypeError(f"policy must be asp.RigL(...), SET, GMP or SRSTE, got {policy!r}.")


def _reduce(optimizer: Optimizer, protocol: int) -> tuple[Any, ...]:
    """Serve as a decorated optimizer's `__reduce_ex__`, which also saves the policy's state.

    That state is `progress`, which holds how far the policy has got, such as its step count.
    """
    updater = vars(optimizer)[_ATTRIBUTE].updater
    return _rebuild, (type(optimizer), optimizer.__getstate__(), updater.policy, updater.progress)


def _rebuild(
    cls: type[Optimizer], state: dict[str, Any], policy: Policy | None, progress: Progress
) -> Optimizer:
    """Recreate a decorated optimizer from a copy or a pickle.

    Pickled optimizers name this function, so it must stay here.
    """
    optimizer = cls.__new__(cls)
    optimizer.__setstate__(state)
    updater = vars(decorate(optimizer))[_ATTRIBUTE].updater
    updater.policy, updater.progress = policy, progress
    return optimizer
