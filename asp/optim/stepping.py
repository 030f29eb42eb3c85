"""What a decorated optimizer's `step` does."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from asp._compat import optimizers
from asp._compat.dynamo import call_under, current_compiler
from asp.optim import dcp
from asp.optim.compiled import CompiledUpdate
from asp.optim.mask_applier import MaskApplier
from asp.optim.saved_state import SavedMasks


class Stepper:
    """Wraps `step`, and also hooks into it.

    The wrapper sees exactly one call a step, and serves optimizers that run no hooks. The hooks
    serve callers that took `step` before it was wrapped, and mask before the user's hooks run.
    """

    def __init__(self, optimizer: Optimizer, applier: MaskApplier, saved: SavedMasks) -> None:
        self._applier, self._saved, self._compiled = applier, saved, CompiledUpdate()
        self._previous: Callable[..., Any] | None = vars(optimizer).get("step")
        self._is_masked = self._is_in_wrapper = self._is_compiled = self._is_rehearsal = False
        if optimizers.takes_hooks(optimizer):
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before))
            optimizers.prepend_step_post_hook(optimizer, torch.compiler.disable(self._after))
        # A bound method, because a scheduler made later wraps `step.__func__`.
        optimizer.step = types.MethodType(self._wrapper(optimizer), optimizer)  # type: ignore[method-assign]

    def _wrapper(self, optimizer: Optimizer) -> Callable[..., Any]:
        untraced = torch.compiler.disable(self._step)

        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return untraced(optimizer, current_compiler(), *args, **kwargs)

        wrapper: Any = torch.compiler.disable(step, recursive=False)
        # GradScaler reads the signature, and a scheduler made earlier looks for its mark.
        wrapper.__wrapped__, wrapper.__doc__ = type(optimizer).step, type(optimizer).step.__doc__
        if self._is_scheduled():
            optimizers.mark_as_schedulers_step(wrapper)
        return wrapper

    def _step(self, optimizer: Optimizer, compiler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if dcp.is_rehearsal(optimizer):
            return self._rehearse(optimizer, *args, **kwargs)
        self._saved.clear_placeholders(optimizer)
        self._applier.check_weights(optimizer)
        args, kwargs = self._begin(optimizer, args, kwargs)
        self._is_in_wrapper, self._is_masked = True, False
        try:
            result = self._update(optimizer, compiler, *args, **kwargs)
            self._applier.updater.end(optimizer, self._applier.bound(optimizer))
            return result
        finally:
            self._applier.updater.abandon(self._applier.bound(optimizer))
            if not self._is_masked:
                self._applier.mask_weights(optimizer)
            self._is_in_wrapper = self._is_compiled = False

    def _rehearse(self, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        self._is_rehearsal = self._applier.was_rehearsed = True
        try:
            return self._own_step(optimizer)(*args, **kwargs)
        finally:
            self._is_rehearsal = False

    def _own_step(self, optimizer: Optimizer) -> Callable[..., Any]:
        return self._previous or types.MethodType(type(optimizer).step, optimizer)

    def _begin(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
        observed = self._applier.updater.begin(optimizer, self._applier.bound(optimizer), closure)
        if isinstance(optimizer, LBFGS) and observed is not None:
            observed = self._with_masked_gradients(optimizer, observed)
        if observed is closure:
            return args, kwargs
        return (
            (args, {**kwargs, "closure": observed})
            if "closure" in kwargs
            else ((observed, *args[1:]), kwargs)
        )

    def _update(self, optimizer: Optimizer, compiler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if compiler and self._adds_nothing(optimizer) and CompiledUpdate.supports(optimizer):
            optimizers.tell_scheduler_of_step(optimizer)
            update = functools.partial(self._compiled_step, compiler)
            return Optimizer.profile_hook_step(update)(optimizer, *args, **kwargs)
        return call_under(compiler, self._own_step(optimizer), *args, **kwargs)

    def _compiled_step(
        self, compiler: Any, optimizer: Optimizer, closure: Callable[[], Any] | None = None
    ) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else call_under(compiler, closure)
        # SRSTE needs the pruned entries' new values, and masks them itself.
        bound = [] if self._applier.updater.holds_dense_weights else self._applier.bound(optimizer)
        self._compiled.run(compiler, optimizer, bound)
        self._is_compiled = self._is_masked = True
        return loss

    def _with_masked_gradients(
        self, optimizer: Optimizer, closure: Callable[[], Any]
    ) -> Callable[[], Any]:
        """LBFGS steps many times in one call, and would otherwise solve the dense problem."""

        def masked_closure() -> Any:
            self._applier.mask_weights(optimizer)  # its history may predate the pruning
            loss = closure()
            self._applier.mask_gradients(optimizer)
            return loss

        return masked_closure

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self._is_in_wrapper or self._is_rehearsal:
            return None
        if not self._applier.updater.holds_dense_weights:
            self._applier.check_weights(optimizer)
        own, kwargs = self._begin(optimizer, args[1:], kwargs)
        return (args[0], *own), kwargs

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_rehearsal:
            return
        self._applier.updater.end(optimizer, self._applier.bound(optimizer))
        if not self._is_compiled:
            self._applier.mask_weights(optimizer)
            # A subclass may go on to change the weights after `super().step()`.
            self._is_masked = type(optimizer).__module__.startswith("torch.optim.")

    def _adds_nothing(self, optimizer: Optimizer) -> bool:
        """Whether the `step` that was wrapped is the class's own, or a scheduler's around that."""
        inner = getattr(self._previous, "__wrapped__", None)
        return self._previous is None or (self._is_scheduled() and inner is type(optimizer).step)

    def _is_scheduled(self) -> bool:
        return optimizers.is_schedulers_step(self._previous)
