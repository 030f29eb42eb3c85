"""Runs a policy around an optimizer's steps: counts the steps, and replaces masks on schedule.

A "policy" (RigL, SET, GMP or SRSTE) chooses new masks during training. To "grow" an entry is to
unprune it. SRSTE also trains hidden values for the pruned entries. It writes them into the weights
just for the optimizer's update, so the weights are dense during part of each step.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from asp._compat.pickles import keep_pickle_path
from asp.distributed.sharding import gather_full, local_shard, shard_from_first_rank
from asp.optim.policies.policy import Layer, Policy, State
from asp.state import replicas
from asp.state.mask import Mask

MaskedParameters = list[tuple[Tensor, Mask]]
Closure = Callable[[], Any]  # The optional argument of `optimizer.step`.
# The longest that `MaskUpdater._uncounted_steps` may get before its steps are counted.
_MAX_UNCOUNTED_STEPS = 256


@keep_pickle_path
@dataclass
class Progress:
    """The state of a policy in one optimizer. Pickled optimizers name this class and its fields."""

    policy: str | None = None  # The name of the policy's class.
    step: int = 0  # The number of steps taken under the policy.
    # The tensors that the policy keeps for each weight, such as SRSTE's hidden values ("shadow").
    states: dict[Tensor, State] = field(default_factory=dict)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        # Pickles from the first release have SRSTE's tensors in `shadows`, and no `states`.
        states = {key: {"shadow": shadow} for key, shadow in fields.pop("shadows", {}).items()}
        vars(self).update({"states": states, **fields})


@dataclass
class _Step:
    """The optimizer step that is under way."""

    policy: Policy
    # The value of the policy's schedule at this step, such as the fraction that RigL drops.
    amount: float
    updates_masks: bool  # The policy chooses new masks at this step.
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)  # Copies, keyed by weight.
    is_dense: bool = False  # The policy has put values into the pruned entries.


class MaskUpdater:
    """Holds one optimizer's policy and its progress. Call `begin` and `end` around each step."""

    def __init__(self) -> None:
        self.policy: Policy | None = None
        self._progress = Progress()
        self._checked: MaskedParameters | None = None  # The list that `check_policy` last passed.
        self._current: _Step | None = None
        # With GradScaler, a fused optimizer skips a step if its `found_inf` tensor is set, and a
        # skipped step must not be counted. Reading that tensor waits for the GPU. So each step's
        # `found_inf` is kept here, and read only when the count is needed.
        self._uncounted_steps: list[Tensor] = []

    @property
    def progress(self) -> Progress:
        self._count_steps()
        return self._progress

    @progress.setter
    def progress(self, progress: Progress) -> None:
        self._progress, self._uncounted_steps = progress, []

    @property
    def holds_dense_weights(self) -> bool:
        """Return whether a step is under way in which the pruned entries hold values (SRSTE)."""
        return self._current is not None and self._current.is_dense

    def policy_needing_dense_gradient(self) -> str | None:
        """Return the policy's name if it will still read the gradients of pruned entries."""
        if (policy := self.policy) is None:
            return None
        # `_parsed_updates.steps` lists the steps at which the policy changes the masks.
        last_update = policy._parsed_updates.steps[-1]
        is_growing = policy._grows_by_gradient and last_update >= self.progress.step
        return policy._name if is_growing or policy._trains_pruned_entries else None

    def set_policy(self, policy: Policy) -> None:
        """Set the policy. If it replaces a different one, it starts at step 0."""
        if self.policy is not None and policy != self.policy:
            self.progress = Progress()
        self.policy, self._checked = policy, None

    def begin(self, optimizer: Optimizer, masked: MaskedParameters, closure: Any) -> Any:
        """Prepare for a step, and return the closure that the optimizer should be given.

        If the policy cannot work on these masks, this raises before any weight is changed.
        """
        if (policy := self.policy) is None:
            # A checkpoint may have brought a policy's step count and tensors. They no longer match
            # the weights once a step is taken without that policy.
            self.progress = Progress()
            return closure
        # The step has begun already: an optimizer subclass's `step` is calling `super().step()`.
        if self._current is not None:
            return closure
        if masked is not self._checked:
            check_policy(policy, optimizer, masked)
            if not masked:
                raise RuntimeError(
                    f"{policy._name} has no mask to update: none of the optimizer's parameters is "
                    "pruned or prepared. Call asp.prune_model or asp.prepare before the first step."
                )
            self._checked = masked
        if self._progress.policy != policy._name:
            self.progress = Progress(policy._name)
        if self._can_ignore_step(policy, getattr(optimizer, "found_inf", None)):
            return closure

        number = self._progress.step
        updates_masks = policy._parsed_updates.any_within(number, number)
        # Whether the policy has any work to do at this step.
        is_active = updates_masks or policy._trains_pruned_entries
        step = _Step(policy, policy._schedule(number) if is_active else 0.0, updates_masks)
        if is_active and closure is None:
            self._use_gradients(optimizer, masked, step)
        elif is_active:
            closure = self._wrap_closure(closure, optimizer, masked, step)
        self._current = step
        return closure

    def end(self, optimizer: Optimizer, masked: MaskedParameters) -> None:
        """Finish a step, after the weights have been updated. A second call does nothing."""
        step, self._current = self._current, None
        if step is None:
            return
        if step.updates_masks or step.is_dense:
            for index, (weight, mask) in enumerate(masked):
                # `asp.prepare` gives a weight an all-True mask, with an n:m pattern to reach as its
                # `target`. SRSTE prunes to that at once, even if no update is scheduled now.
                if step.updates_masks or mask.target not in (None, mask.pattern):
                    seed = self._progress.step * len(masked) + index
                    _update_mask(optimizer, weight, mask, step, seed)
                if step.is_dense:
                    self._make_sparse([(weight, mask)], step)
        self._progress.step += 1

    def abandon(self, masked: MaskedParameters) -> None:
        """Clean up after a step that raised. After `end`, this does nothing."""
        if self._current is not None and self._current.is_dense:
            self._make_sparse(masked, self._current)
        self._current = None

    def _can_ignore_step(self, policy: Policy, found_inf: Tensor | None) -> bool:
        """Return whether `begin` and `end` have nothing to do for this step.

        That is so if GradScaler skips the step. Otherwise, this step's number depends on how many
        of `_uncounted_steps` were skipped. If the policy has no work at any number that it could
        have, the step is ignored too, and joins that list.
        """
        step, uncounted = self._progress.step, len(self._uncounted_steps)
        if (
            found_inf is not None
            and uncounted < _MAX_UNCOUNTED_STEPS
            and not policy._trains_pruned_entries
            and not policy._parsed_updates.any_within(step, step + uncounted)
        ):
            self._uncounted_steps.append(found_inf.clone())
            return True
        self._count_steps()
        return found_inf is not None and bool(found_inf)

    def _count_steps(self) -> None:
        self._progress.step += sum(not found_inf for found_inf in self._uncounted_steps)
        self._uncounted_steps.clear()

    def _wrap_closure(
        self, closure: Closure, optimizer: Optimizer, masked: MaskedParameters, step: _Step
    ) -> Closure:
        """Return a closure that also passes the gradients that it computes to the policy."""

        def wrapped() -> Any:
            # The optimizer may call the closure several times in one step, and each forward pass
            # must see sparse weights.
            if step.is_dense:
                self._make_sparse(masked, step)
                step.is_dense = False
            loss = closure()
            use_gradients(optimizer, masked, step)
            return loss

        use_gradients = torch.compiler.disable(self._use_gradients)
        return torch.compiler.disable(wrapped, recursive=False)  # type: ignore[no-any-return]

    @torch.no_grad()
    def _use_gradients(self, optimizer: Optimizer, masked: MaskedParameters, step: _Step) -> None:
        """Do the policy's work between the backward pass and the update of the weights."""
        if step.policy._grows_by_gradient:
            # Copy the gradients, because they may be overwritten before the policy reads them. SGD
            # may add its momentum into them, and under LBFGS asp zeroes their pruned entries.
            step.gradients = {
                weight: weight.grad.clone() for weight, _ in masked if weight.grad is not None
            }
            if not step.gradients:
                raise RuntimeError(
                    f"{step.policy._name} needs gradients, but {masked[0][1].name!r} "
                    f"has none at step {self._progress.step}. Call backward() before "
                    "optimizer.step(), and zero_grad() after it."
                )
        if step.policy._trains_pruned_entries:
            # GradScaler leaves a fused optimizer's gradients scaled, and sets this attribute.
            grad_scale = getattr(optimizer, "grad_scale", None)
            step.is_dense = True
            for weight, mask in masked:
                state = self._progress.states.setdefault(weight, {})
                step.policy._before_step(weight, mask, state, step.amount, grad_scale)

    def _make_sparse(self, masked: MaskedParameters, step: _Step) -> None:
        """Let the policy save the values of the pruned entries. `mask.apply` then zeroes them."""
        for weight, mask in masked:
            step.policy._after_step(weight, mask, self._progress.states.setdefault(weight, {}))
            mask.apply(weight)


def check_policy(policy: Policy, optimizer: Optimizer, masked: MaskedParameters) -> None:
    """Raise if the policy cannot work with this optimizer and these masks.

    `masked` may be empty, because the user may call `asp.decorate(optimizer)` before pruning.
    """
    if policy._trains_pruned_entries and isinstance(optimizer, LBFGS):
        raise ValueError(f"{policy._name} cannot train pruned entries inside LBFGS's line search.")
    if masked:
        policy._check([mask for _, mask in masked])


@torch.no_grad()
def _update_mask(optimizer: Optimizer, weight: Tensor, mask: Mask, step: _Step, seed: int) -> None:
    """Replace the mask with the one that the policy chooses for the unsharded weight.

    While SRSTE has its hidden values in the weight (`step.is_dense`), the new mask is not applied
    here. `_make_sparse` saves those values first, and then applies it.
    """
    policy, old, gradient = step.policy, mask.kept_like(weight), step.gradients.get(weight)
    # The `full_` names are unsharded. `old` and `kept` are boolean tensors, sharded like the
    # weight.
    values, full_mask = mask.gathered(weight)
    values = values.detach().requires_grad_(weight.requires_grad)
    # `Layer` bundles the policy's inputs. `seed` differs for each weight and step, but not by rank.
    layer = Layer(values, full_mask, None if gradient is None else gather_full(gradient), seed)
    if (choice := policy._choose(layer, step.amount)) is None:
        return
    full_kept, pattern = choice
    if policy._draws_at_random:  # The ranks may have different seeds, so the first rank decides.
        full_kept = replicas.first_replicas_choice(mask, full_kept)
    kept = shard_from_first_rank(full_kept, weight)
    flipped = full_mask.kept ^ (gather_full(kept) if policy._draws_at_random else full_kept)
    # The fraction of entries that this update flips, for `asp.summary`.
    mask.changed = flipped.count_nonzero() / flipped.numel()
    if not step.is_dense:
        mask.apply(weight)  # The old mask is applied first, so that grown entries start at zero.
        _reset_state(optimizer, weight, local_shard(kept) & ~local_shard(old))
    mask.kept, mask.pattern = kept, pattern  # Not in place: a `state_dict` may hold the old tensor.
    if not step.is_dense:
        mask.apply(weight)


def _reset_state(optimizer: Optimizer, weight: Tensor, grown: Tensor) -> None:
    """Reset the optimizer's state, such as momentum, at the entries that were just unpruned."""
    group = next(g for g in optimizer.param_groups if id(weight) in map(id, g["params"]))
    # All state of torch's optimizers starts at zero, except Rprop's and Adagrad's.
    initial = {"step_size": group.get("lr"), "sum": group.get("initial_accumulator_value")}
    for name, value in optimizer.state.get(weight, {}).items():
        if isinstance(value, Tensor) and value.shape == weight.shape and value.is_floating_point():
            local_shard(value).masked_fill_(grown.to(value.device), float(initial.get(name) or 0))
