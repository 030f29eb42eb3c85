"""The private attributes of optimizers, of their schedulers, and of trainers' wrappers."""

from __future__ import annotations

import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

_DCP_MODULE = "torch.distributed.checkpoint.state_dict"
_MAX_FRAMES = 16  # Enough to see past the wrappers that schedulers and trainers put around `step`.


def takes_hooks(optimizer: Optimizer) -> bool:
    """Return whether hooks can be registered, which needs `Optimizer.__init__` to have run."""
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def wrapped_optimizer(optimizer: Optimizer) -> Optimizer | None:
    """Return the real optimizer inside Accelerate's or Lightning's proxy, or else None."""
    attributes = vars(optimizer)
    inner = attributes.get("optimizer", attributes.get("_optimizer"))
    # A proxy never runs `Optimizer.__init__`, so it has no table of hooks of its own.
    is_proxy = isinstance(inner, Optimizer) and "_optimizer_step_post_hooks" not in attributes
    return inner if is_proxy else None


def prepend_step_post_hook(optimizer: Any, hook: Callable[..., None]) -> None:
    """Register a hook that runs after `step` and before the hooks that are already registered."""
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)


def is_schedulers_step(step: object) -> bool:
    """Return whether `step` is the wrapper that an LR scheduler puts around `optimizer.step`."""
    return hasattr(step, "_wrapped_by_lr_sched")


def mark_as_schedulers_step(step: Any) -> None:
    """Make an LR scheduler accept `step` as its own wrapper, so that it does not warn."""
    step._wrapped_by_lr_sched = True


def tell_scheduler_of_step(optimizer: Any) -> None:
    """Record that a step was taken, as an LR scheduler's wrapper would have done."""
    optimizer._opt_called = True


def is_called_by_distributed_checkpoint() -> bool:
    """Return whether `torch.distributed.checkpoint.state_dict` is among the recent callers."""
    if _DCP_MODULE not in sys.modules:
        return False
    callers = itertools.islice(traceback.walk_stack(sys._getframe()), _MAX_FRAMES)
    return any(frame.f_globals.get("__name__") == _DCP_MODULE for frame, _ in callers)


def stepping_optimizers() -> Iterator[Optimizer]:
    """Yield the optimizers whose `step` is running in this thread, innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "step":
            owner = frame.f_locals.get("self")
            if isinstance(owner, Optimizer):
                yield owner
