"""Replaces a decorated optimizer's `step` with one that also runs the policy and applies masks.

An optimizer is "decorated" by `asp.decorate`. Its "policy", such as RigL, is optional and changes
the masks during training. Before a step, a `MaskApplier` checks that the weights still agree with
their masks, and after it, the applier zeroes their pruned entries. Its method `masked` lists the
optimizer's (parameter, mask) pairs, and its `updater` runs the policy.
"""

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
from asp.optim.mask_updater import Closure
from asp.optim.saved_state import SavedState


class Stepper:
    """Wraps one optimizer's `step`, and also registers step hooks on it.

    Both the wrapper and the hooks are needed. The wrapper runs exactly once per step, and works for
    optimizers that never run hooks. The hooks work for callers that saved a reference to `step`
    before it was wrapped, and they mask the weights before the user's own hooks see them.

    In the methods below, `compiler` is the `torch.compile` context around the call of `step`, or
    None in eager mode. asp's own bookkeeping runs outside that context, so that it is never traced.
    `call_under(compiler, ...)` enters the context again for the code that should be compiled.
    """

    def __init__(self, optimizer: Optimizer, applier: MaskApplier) -> None:
        self._applier, self._updater = applier, applier.updater
        # `SavedState` adds the masks to the optimizer's `state_dict`. `CompiledUpdate` runs the
        # update and the masking as one graph.
        self._saved_state, self._compiled = SavedState(optimizer, applier), CompiledUpdate()
        # An earlier wrapper of `step` on this instance, such as an LR scheduler's.
        self._previous: Callable[..., Any] | None = vars(optimizer).get("step")
        # These flags describe the step that is under way. `_is_masked`: the masks have been
        # applied, and no later code can have changed the weights. `_is_in_wrapper`: the step came
        # through asp's wrapper. `_is_compiled`: `CompiledUpdate` has run it. `_is_dummy_step`:
        # torch.distributed.checkpoint takes it only to create the optimizer's state.
        self._is_masked = self._is_in_wrapper = self._is_compiled = self._is_dummy_step = False
        if optimizers.takes_hooks(optimizer):
            optimizer.register_step_pre_hook(torch.compiler.disable(self._pre_hook))
            optimizers.prepend_step_post_hook(optimizer, torch.compiler.disable(self._post_hook))
        # It must be a bound method, because a scheduler created later wraps `step.__func__`.
        optimizer.step = types.MethodType(self._make_wrapper(optimizer), optimizer)  # type: ignore[method-assign]

    def _make_wrapper(self, optimizer: Optimizer) -> Callable[..., Any]:
        """Return the new `step`, which notes the `torch.compile` context and calls `_step`."""
        untraced = torch.compiler.disable(self._step)

        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return untraced(optimizer, current_compiler(), *args, **kwargs)

        wrapper: Any = torch.compiler.disable(step, recursive=False)
        # GradScaler reads the signature of `step`, which `__wrapped__` provides.
        wrapper.__wrapped__, wrapper.__doc__ = type(optimizer).step, type(optimizer).step.__doc__
        if optimizers.is_schedulers_step(self._previous):
            optimizers.mark_as_schedulers_step(wrapper)
        return wrapper

    def _step(self, optimizer: Optimizer, compiler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Check the weights, take the optimizer's step, and then update and apply the masks."""
        # torch.distributed.checkpoint (DCP) takes a dummy step to create the optimizer's state.
        # `saw_dcp_step` tells `SavedState` that DCP may load a checkpoint next.
        if dcp.is_dummy_step(optimizer):
            self._is_dummy_step = self._applier.saw_dcp_step = True
            try:
                return self._original_step(optimizer)(*args, **kwargs)
            finally:
                self._is_dummy_step = False
        # `state_dict()` may have left placeholders for asp's fields in the optimizer's state, for a
        # checkpoint loader to fill. They must be gone before the step.
        self._saved_state.clear_placeholders(optimizer)
        self._applier.check_weights(optimizer)
        args, kwargs = self._begin(optimizer, args, kwargs)
        self._is_in_wrapper, self._is_masked = True, False
        try:
            result = self._update(optimizer, compiler, *args, **kwargs)
            self._updater.end(optimizer, self._applier.masked(optimizer))
            return result
        finally:
            # If the step raised, this makes the weights sparse again. After `end` it does nothing.
            self._updater.abandon(self._applier.masked(optimizer))
            if not self._is_masked:
                self._applier.mask_weights(optimizer)
            self._is_in_wrapper = self._is_compiled = False

    def _original_step(self, optimizer: Optimizer) -> Callable[..., Any]:
        return self._previous or types.MethodType(type(optimizer).step, optimizer)

    def _begin(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Start the policy's step. Return the arguments of `step`, with the closure wrapped."""
        closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
        wrapped = self._updater.begin(optimizer, self._applier.masked(optimizer), closure)
        if isinstance(optimizer, LBFGS) and wrapped is not None:
            wrapped = functools.partial(self._lbfgs_closure, optimizer, wrapped)
        if wrapped is closure:
            return args, kwargs
        if "closure" in kwargs:
            return args, {**kwargs, "closure": wrapped}
        return (wrapped, *args[1:]), kwargs

    def _lbfgs_closure(self, optimizer: Optimizer, closure: Closure) -> Any:
        """Mask around each evaluation, since LBFGS would otherwise solve the dense problem."""
        self._applier.mask_weights(optimizer)  # LBFGS's history may date from before the pruning.
        loss = closure()
        self._applier.mask_gradients(optimizer)
        return loss

    def _update(self, optimizer: Optimizer, compiler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Update the weights, in one graph with the masks if that is possible."""
        if compiler and self._can_bypass_previous(optimizer) and CompiledUpdate.supports(optimizer):
            optimizers.tell_scheduler_of_step(optimizer)
            update = functools.partial(self._compiled_step, compiler)
            # `profile_hook_step` is the wrapper with which torch runs the step hooks.
            return Optimizer.profile_hook_step(update)(optimizer, *args, **kwargs)
        return call_under(compiler, self._original_step(optimizer), *args, **kwargs)

    def _can_bypass_previous(self, optimizer: Optimizer) -> bool:
        """Return whether nothing but an LR scheduler had wrapped `step` before asp did."""
        wraps_class_step = getattr(self._previous, "__wrapped__", None) is type(optimizer).step
        is_scheduler = optimizers.is_schedulers_step(self._previous)
        return self._previous is None or (is_scheduler and wraps_class_step)

    def _compiled_step(self, compiler: Any, optimizer: Optimizer, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else call_under(compiler, closure)
        # The SRSTE policy trains the pruned entries too, so it fills them in during a step
        # (`holds_dense_weights`). It reads their updated values, and then applies the masks itself.
        masked = [] if self._updater.holds_dense_weights else self._applier.masked(optimizer)
        self._compiled.run(compiler, optimizer, masked)
        self._is_compiled = self._is_masked = True
        return loss

    def _pre_hook(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Begin a step that bypassed the wrapper. Return its new arguments, as torch expects."""
        if self._is_in_wrapper or self._is_dummy_step:
            return None
        # In a nested `super().step()`, SRSTE has filled in the pruned entries on purpose.
        if not self._updater.holds_dense_weights:
            self._applier.check_weights(optimizer)
        step_args, kwargs = self._begin(optimizer, args[1:], kwargs)  # args[0] is the optimizer.
        return (args[0], *step_args), kwargs

    def _post_hook(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """Finish the policy's step and apply the masks, before the user's own hooks run."""
        if self._is_dummy_step:
            return
        self._updater.end(optimizer, self._applier.masked(optimizer))
        if not self._is_compiled:
            self._applier.mask_weights(optimizer)
            # Only torch's own optimizers are known to be finished here. A user's subclass may
            # change the weights again after `super().step()`, so `_step` masks them once more.
            self._is_masked = type(optimizer).__module__.startswith("torch.optim.")
