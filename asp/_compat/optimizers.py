"""The private attributes of optimizers, of their schedulers, and of trainers' wrappers."""

from __future__ import annotations

import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

_CHECKPOINTING = "torch.distributed.checkpoint.state_dict"
_DEEPEST_CALLER = 16  # schedulers and trainers wrap `step`


def takes_hooks(optimizer: Optimizer) -> bool:
    """False for a subclass that never calls `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def wrapped_optimizer(optimizer: Optimizer) -> Optimizer | None:
    """The one inside Accelerate's or Lightning's wrapper, which passes everything on."""
    own = vars(optimizer)
    inner = own.get("optimizer", own.get("_optimizer"))
    return (
        inner if isinstance(inner, Optimizer) and "_optimizer_step_post_hooks" not in own else None
    )


def prepend_step_post_hook(optimizer: Any, hook: Callable[..., None]) -> None:
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)


def is_schedulers_step(step: object) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


def mark_as_schedulers_step(step: Any) -> None:
    step._wrapped_by_lr_sched = True


def tell_scheduler_of_step(optimizer: Any) -> None:
    optimizer._opt_called = True


def is_called_by_distributed_checkpoint() -> bool:
    if _CHECKPOINTING not in sys.modules:
        return False
    callers = itertools.islice(traceback.walk_stack(sys._getframe()), _DEEPEST_CALLER)
    return any(frame.f_globals.get("__name__") == _CHECKPOINTING for frame, _ in callers)


def stepping_optimizers() -> Iterator[Optimizer]:
    """The optimizers whose `step` is running in this thread, innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "step":
            owner = frame.f_locals.get("self")
            if isinstance(owner, Optimizer):
                yield owner
