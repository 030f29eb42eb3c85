"""SR-STE, the sparse-refined straight-through estimator, as a policy for `asp.decorate`.

A *policy* changes the masks between the steps of an optimizer that was passed to `asp.decorate`. A
mask's `kept_like(weight)` is a boolean tensor that is True at unpruned entries. Its `target` is the
n:m pattern that `asp.prepare` set as the goal, or None for a weight that was not prepared.
`asp.prepare` marks layers to be pruned during training, and changes no weight itself.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from asp._compat.pickles import keep_pickle_path
from asp.masks.create import choose_mask
from asp.masks.pattern import NM, Pattern
from asp.optim.policies.policy import Layer, Policy, State
from asp.optim.policies.schedules import ScheduleSpec
from asp.optim.policies.updates import UpdateSpec
from asp.state.mask import Mask


@keep_pickle_path
@dataclass(frozen=True, kw_only=True)
class SRSTE(Policy, number=3):
    """SR-STE (Zhou et al., 2021): learns n:m masks, after `asp.prepare` or `asp.prune_model`.

    The optimizer keeps a hidden copy of the pruned entries' values and trains them too. It chooses
    each new mask by magnitude, among the kept and the hidden values. From the first step on, the
    model's own weights are n:m between steps.

    Args:
        update: The steps at which to change the masks: `{"freq": 100, "start": 0, "stop": 1000}`,
            `{"steps": [...]}`, or None for every step.
        decay: Weight decay for the pruned entries: `decay * value` is added to their gradients,
            which keeps the mask from flickering. It may be a schedule: a function of the step, a
            list, or a dict such as `{"type": "linear", "init": 0.1, "slope": 0.01}`.
    """

    update: UpdateSpec = None
    decay: ScheduleSpec = 2e-4

    # This makes the optimizer call `_before_step` and `_after_step` around each step.
    _trains_pruned_entries: ClassVar[bool] = True
    # The keys of `state`, which holds the policy's tensors for one weight. The "shadow" has the
    # hidden values of the pruned entries.
    _state_names: ClassVar[tuple[str, ...]] = ("shadow",)

    def __post_init__(self) -> None:
        # This checks both arguments, and makes `decay` the source of `amount` in `_before_step`.
        self._parse(self.update, "decay", self.decay, limit=math.inf)

    def _before_step(
        self, weight: Tensor, mask: Mask, state: State, amount: float, grad_scale: Tensor | None
    ) -> None:
        """Put the hidden values back into the weight for the update, and add their decay.

        `amount` is the value of `decay` at this step. `grad_scale` is the factor by which
        GradScaler has left the gradients scaled, or None.
        """
        if "shadow" in state:
            shadow = state["shadow"].to(weight).masked_fill(mask.kept_like(weight), 0)
            weight.add_(shadow)
            if weight.grad is not None:
                scaled = shadow if grad_scale is None else shadow * grad_scale
                weight.grad.add_(scaled, alpha=amount)

    def _after_step(self, weight: Tensor, mask: Mask, state: State) -> None:
        """Save the updated values of the pruned entries, before the mask zeroes them again."""
        state["shadow"] = weight.detach().masked_fill(mask.kept_like(weight), 0)

    def _check(self, masks: list[Mask]) -> None:
        for mask in masks:
            if mask.target is None and not isinstance(mask.pattern, NM):
                raise ValueError(
                    f"SRSTE learns n:m masks, and {mask.name!r} is pruned without structure. "
                    "Call asp.prepare(model, n, m), or use RigL."
                )

    def _choose(self, layer: Layer, amount: float) -> tuple[Tensor, Pattern]:
        """Choose the next mask by magnitude. The weight now includes the hidden values."""
        pattern = layer.mask.target or layer.mask.pattern
        return choose_mask(layer.weight, pattern, layer.mask.input_dim), pattern
