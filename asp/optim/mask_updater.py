"""Carries out a policy around an optimizer's steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, optim

from asp._compat.pickles import pinned
from asp.distributed.sharding import first_ranks_part, local, whole
from asp.optim.policies.policy import Layer, Policy, State
from asp.state import replicas
from asp.state.mask import Mask

Bound = list[tuple[Tensor, Mask]]
_MOST_UNSETTLED = 256


@pinned
@dataclass
class Progress:
    """A policy's state. Pickled optimizers name this class and its fields."""

    policy: str | None = None  # the name of its class
    step: int = 0
    states: dict[Tensor, State] = field(default_factory=dict)  # by weight

    def __setstate__(self, fields: dict[str, Any]) -> None:
        shadows = fields.pop("shadows", {})  # the first release's only state, which was SRSTE's
        vars(self).update(
            {"states": {key: {"shadow": each} for key, each in shadows.items()}, **fields}
        )


@dataclass
class _Step:
    amount: float
    is_update: bool
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)
    is_dense: bool = False  # the policy has filled the pruned entries


class MaskUpdater:
    def __init__(self) -> None:
        self.policy: Policy | None = None
        self._progress = Progress()
        self._checked: Bound | None = None
        self._current: _Step | None = None
        # GradScaler's verdicts on steps not yet counted. Reading one would wait for the GPU.
        self._overflows: list[Tensor] = []

    @property
    def progress(self) -> Progress:
        self._settle()
        return self._progress

    @progress.setter
    def progress(self, progress: Progress) -> None:
        self._progress, self._overflows = progress, []

    @property
    def holds_dense_weights(self) -> bool:
        return self._current is not None and self._current.is_dense

    def gradient_reader(self) -> str | None:
        """The policy's name, while it reads the gradients of pruned entries."""
        policy = self.policy
        if policy is None:
            return None
        is_growing = policy._grows_by_gradient and policy._updates.steps[-1] >= self.progress.step
        return policy._name if is_growing or policy._trains_pruned_entries else None

    def adopt(self, policy: Policy) -> None:
        """A policy that replaces another starts at step 0."""
        if self.policy is not None and policy != self.policy:
            self.progress = Progress()
        self.policy, self._checked = policy, None

    def begin(self, optimizer: optim.Optimizer, bound: Bound, closure: Any) -> Any:
        """Before the update. Raises with nothing changed. Returns the closure to step with."""
        policy = self.policy
        if policy is None:
            if self._progress.policy is not None:  # loaded with a checkpoint, and now outdated
                self.progress = Progress()
            return closure
        if self._current is not None:
            return closure
        if bound is not self._checked:
            check(policy, optimizer, bound, is_last_chance=True)
            self._checked = bound
        if self._progress.policy != policy._name:
            self.progress = Progress(policy._name)
        if self._is_set_aside(policy, getattr(optimizer, "found_inf", None)):
            return closure

        step = self._progress.step
        is_update = policy._updates.any_within(step, step)
        is_active = is_update or policy._trains_pruned_entries
        current = _Step(policy._amount(step) if is_active else 0.0, is_update)
        if is_active and closure is None:
            self._with_gradients(optimizer, bound, current)
        elif is_active:
            closure = self._observed(closure, optimizer, bound, current)
        self._current = current
        return closure

    def end(self, optimizer: optim.Optimizer, bound: Bound) -> None:
        """After the update."""
        policy, current, self._current = self.policy, self._current, None
        if policy is None or current is None:
            return
        for index, (weight, mask) in enumerate(
            bound if current.is_update or current.is_dense else ()
        ):
            # SRSTE makes a prepared weight n:m at once, whatever its schedule.
            if current.is_update or mask.target not in (None, mask.pattern):
                seed = self._progress.step * len(bound) + index
                _update_mask(optimizer, policy, weight, mask, current, seed)
            if current.is_dense:
                self._finish(weight, mask)
        self._progress.step += 1

    def abandon(self, bound: Bound) -> None:
        """After an update that raised."""
        if self.holds_dense_weights:
            for weight, mask in bound:
                self._finish(weight, mask)
        self._current = None

    def _is_set_aside(self, policy: Policy, overflow: Tensor | None) -> bool:
        """Whether a fused optimizer's step is skipped, or can be counted later."""
        step, unsettled = self._progress.step, len(self._overflows)
        if (
            overflow is not None
            and unsettled < _MOST_UNSETTLED
            and not policy._trains_pruned_entries
            and not policy._updates.any_within(step, step + unsettled)
        ):
            self._overflows.append(overflow.clone())
            return True
        self._settle()
        return overflow is not None and bool(overflow)

    def _settle(self) -> None:
        self._progress.step += sum(not overflow for overflow in self._overflows)
        self._overflows.clear()

    def _observed(
        self, closure: Callable[[], Any], optimizer: optim.Optimizer, bound: Bound, current: _Step
    ) -> Callable[[], Any]:
        def observed() -> Any:
            if current.is_dense:  # an optimizer may evaluate it more than once
                for weight, mask in bound:
                    self._finish(weight, mask)
                current.is_dense = False
            loss = closure()
            take_gradients(optimizer, bound, current)
            return loss

        take_gradients = torch.compiler.disable(self._with_gradients)
        return torch.compiler.disable(observed, recursive=False)  # type: ignore[no-any-return]

    @torch.no_grad()
    def _with_gradients(self, optimizer: optim.Optimizer, bound: Bound, current: _Step) -> None:
        assert self.policy is not None
        if self.policy._grows_by_gradient:
            # Copies, since SGD adds its momentum into them and LBFGS masks them.
            current.gradients = {
                each: each.grad.clone() for each, _ in bound if each.grad is not None
            }
            if not current.gradients:
                raise RuntimeError(
                    f"{self.policy._name} grows by the gradient, and {bound[0][1].name!r} "
                    f"has none at step {self._progress.step}. Call backward() before "
                    "optimizer.step(), and zero_grad() after it."
                )
        if self.policy._trains_pruned_entries:
            scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself
            current.is_dense = True
            for weight, mask in bound:
                state = self._progress.states.setdefault(weight, {})
                self.policy._before_step(weight, mask, state, current.amount, scale)

    def _finish(self, weight: Tensor, mask: Mask) -> None:
        assert self.policy is not None
        self.policy._after_step(weight, mask, self._progress.states.setdefault(weight, {}))
        mask.apply(weight)


def check(policy: Policy, optimizer: optim.Optimizer, bound: Bound, is_last_chance: bool) -> None:
    name = policy._name
    if policy._trains_pruned_entries and isinstance(optimizer, optim.LBFGS):
        raise ValueError(f"{name} cannot train pruned entries inside LBFGS's line search.")
    if bound:
        policy._check([mask for _, mask in bound])
    elif is_last_chance:
        raise RuntimeError(
            f"{name} has no mask to move: none of the optimizer's parameters is pruned or "
            "prepared. Call asp.prune_model or asp.prepare before the first step."
        )


@torch.no_grad()
def _update_mask(
    optimizer: optim.Optimizer, policy: Policy, weight: Tensor, mask: Mask, step: _Step, seed: int
) -> None:
    old = mask.kept_like(weight)
    values, whole_mask = mask.gathered(weight)
    gradient = step.gradients.get(weight)
    layer = Layer(
        values.detach().requires_grad_(weight.requires_grad),
        whole_mask,
        None if gradient is None else whole(gradient),
        seed,
    )
    if (chosen := policy._choose(layer, step.amount)) is None:
        return
    kept, pattern = chosen
    if policy._draws_at_random:  # the ranks' seeds may differ
        kept = replicas.agreed_on(mask, kept)
    kept = first_ranks_part(kept, weight)
    flipped = whole_mask.kept ^ (whole(kept) if policy._draws_at_random else chosen[0])
    mask.changed = flipped.count_nonzero() / flipped.numel()
    if not step.is_dense:
        mask.apply(weight)  # so that grown entries start at zero
        _reset_state(optimizer, weight, local(kept) & ~local(old))
    mask.kept, mask.pattern = kept, pattern  # not in place: a state_dict may hold the old one
    if not step.is_dense:
        mask.apply(weight)


def _reset_state(optimizer: optim.Optimizer, weight: Tensor, grown: Tensor) -> None:
    group = next(g for g in optimizer.param_groups if any(each is weight for each in g["params"]))
    # Zero is where all of torch's state starts, but for Rprop's and Adagrad's.
    starts = {"step_size": group.get("lr"), "sum": group.get("initial_accumulator_value")}
    for name, value in optimizer.state.get(weight, {}).items():
        if isinstance(value, Tensor) and value.shape == weight.shape and value.is_floating_point():
            local(value).masked_fill_(grown.to(value.device), float(starts.get(name) or 0))
