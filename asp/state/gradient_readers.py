"""Tells the compiler which parameters need a dense gradient, because a policy reads it.

RigL and SRSTE use the gradients of pruned entries, so `sparse_weight_grad=True` must not skip them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from asp.state import model_state

# Returns the name of an optimizer's policy while that policy needs dense gradients, or else None.
PolicyQuery = Callable[[], str | None]
_queries: weakref.WeakKeyDictionary[Optimizer, PolicyQuery] = weakref.WeakKeyDictionary()


def register(optimizer: Optimizer, query: PolicyQuery) -> None:
    """Add a decorated optimizer, or make it the most recent one."""
    _queries.pop(optimizer, None)
    _queries[optimizer] = query
    model_state.invalidate_caches()


def policy_needing_dense_gradient(parameter: Tensor) -> str | None:
    """Return the name of the policy that needs the parameter's dense gradient, if there is one."""
    # The most recent optimizer decides, since one that it replaced may not be collected yet.
    for optimizer, query in reversed(list(_queries.items())):
        if any(held is parameter for group in optimizer.param_groups for held in group["params"]):
            return query()
    return None
