"""What an optimizer asks of a policy. A policy holds no state, so optimizers may share one."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from asp.masks.pattern import Pattern
from asp.model.mask import Mask
from asp.optim.policies.schedules import ScheduleSpec, parse_schedule
from asp.optim.policies.updates import Updates, UpdateSpec, parse_updates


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
    _trains_pruned_entries: ClassVar[bool] = False

    @property
    def _name(self) -> str:
        """Of asp's own class, also for a user's subclass."""
        return next(c.__name__ for c in type(self).__mro__ if c.__module__.startswith("asp."))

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

    @abc.abstractmethod
    def _check(self, masks: list[Mask]) -> None:
        """Raise if the policy cannot move these masks."""

    @abc.abstractmethod
    def _choose(self, layer: Layer, amount: float) -> tuple[Tensor, Pattern] | None:
        """The layer's next mask; None to leave it."""
