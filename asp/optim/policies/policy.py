"""What an optimizer asks of a policy.

A policy says what state it needs and how that changes. The optimizer holds it, so optimizers may
share one policy.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from asp.masks.pattern import Pattern
from asp.optim.policies.schedules import ScheduleSpec, parse_schedule
from asp.optim.policies.updates import Updates, UpdateSpec, parse_updates
from asp.state.mask import Mask

State = dict[str, Tensor]  # of one weight, by the policy's `_state_names`
BY_NUMBER: dict[int, type[Policy]] = {}


class Layer(NamedTuple):
    """One masked weight, just after the optimizer has updated it."""

    weight: Tensor
    mask: Mask
    gradient: Tensor | None  # from before the update, if the policy asks for it
    seed: int  # differs between layers and steps, and not between ranks or resumed runs


@dataclass(frozen=True)
class Policy(abc.ABC):
    """Pickled optimizers name its subclasses and their fields, so they must stay loadable."""

    _grows_by_gradient: ClassVar[bool] = False
    _draws_at_random: ClassVar[bool] = False
    _trains_pruned_entries: ClassVar[bool] = False  # then `_before_step` and `_after_step` run
    _state_names: ClassVar[tuple[str, ...]] = ()  # tensors like the weight, which start as zeros
    _number: ClassVar[int]
    _name: ClassVar[str]

    def __init_subclass__(cls, number: int | None = None) -> None:
        """`number` stands for the policy in saved optimizers. A user's subclass inherits one."""
        if number is not None:
            if BY_NUMBER.setdefault(number, cls) is not cls:
                raise TypeError(f"{cls.__name__} takes {BY_NUMBER[number].__name__}'s number.")
            cls._number, cls._name = number, cls.__name__

    @property
    def _updates(self) -> Updates:
        return vars(self)["_parsed_updates"]  # type: ignore[no-any-return]

    def _amount(self, step: int) -> float:
        """The policy's scheduled hyperparameter."""
        return vars(self)["_schedule"](step)  # type: ignore[no-any-return]

    def _parse(self, update: UpdateSpec, name: str, spec: ScheduleSpec, most: float = 1) -> None:
        updates = parse_updates(update)
        vars(self).update(
            _parsed_updates=updates, _schedule=parse_schedule(name, spec, updates, most)
        )

    def _before_step(  # noqa: B027
        self, weight: Tensor, mask: Mask, state: State, amount: float, grad_scale: Tensor | None
    ) -> None:
        """With the gradients ready. It may fill the pruned entries."""

    def _after_step(self, weight: Tensor, mask: Mask, state: State) -> None:  # noqa: B027
        """With the next mask chosen, and just before it is applied."""

    @abc.abstractmethod
    def _check(self, masks: list[Mask]) -> None:
        """Raise if the policy cannot move these masks."""

    @abc.abstractmethod
    def _choose(self, layer: Layer, amount: float) -> tuple[Tensor, Pattern] | None:
        """The layer's next mask; None to leave it."""
