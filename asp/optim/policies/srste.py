"""The sparse-refined straight-through estimator."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from asp._compat.pickles import pinned
from asp.masks.create import choose_mask
from asp.masks.pattern import NM, Pattern
from asp.optim.policies.policy import Layer, Policy, State
from asp.optim.policies.schedules import ScheduleSpec
from asp.optim.policies.updates import UpdateSpec
from asp.state.mask import Mask


@pinned
@dataclass(frozen=True, kw_only=True)
class SRSTE(Policy, number=3):
    """SR-STE (Zhou et al., 2021): learn an n:m mask, from a prepared or a pruned model.

    The optimizer keeps the pruned entries' values, trains them too, and chooses the mask from all
    of them. From the first step on, the model's own weights are n:m between steps.

    Args:
        update: When to choose the mask again: `{"freq", "start", "stop"}`, `{"steps": [...]}`, or
            None for every step.
        decay: Times a pruned entry's value, it is added to that entry's gradient, which keeps the
            mask from flickering. It may be a schedule.
    """

    update: UpdateSpec = None
    decay: ScheduleSpec = 2e-4

    _trains_pruned_entries: ClassVar[bool] = True
    _state_names: ClassVar[tuple[str, ...]] = ("shadow",)  # the pruned entries' values

    def __post_init__(self) -> None:
        self._parse(self.update, "decay", self.decay, most=math.inf)

    def _before_step(
        self, weight: Tensor, mask: Mask, state: State, amount: float, grad_scale: Tensor | None
    ) -> None:
        if "shadow" in state:
            shadow = state["shadow"].to(weight).masked_fill(mask.kept_like(weight), 0)
            weight.add_(shadow)
            if weight.grad is not None:
                weight.grad.add_(
                    shadow if grad_scale is None else shadow * grad_scale, alpha=amount
                )

    def _after_step(self, weight: Tensor, mask: Mask, state: State) -> None:
        state["shadow"] = weight.detach().masked_fill(mask.kept_like(weight), 0)

    def _check(self, masks: list[Mask]) -> None:
        for mask in masks:
            if mask.target is None and not isinstance(mask.pattern, NM):
                raise ValueError(
                    f"SRSTE learns n:m masks, and {mask.name!r} is pruned without structure. "
                    "Call asp.prepare(model, n, m), or use RigL."
                )

    def _choose(self, layer: Layer, amount: float) -> tuple[Tensor, Pattern]:
        pattern = layer.mask.target or layer.mask.pattern
        return choose_mask(layer.weight, pattern, layer.mask.input_dim), pattern
