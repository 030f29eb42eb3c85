"""The interface between a decorated optimizer and a policy, which changes masks during training.

An optimizer is *decorated* by `asp.decorate`, which makes it keep pruned entries at zero.

A policy is an immutable description. The optimizer holds the step count and any tensors that the
policy needs, so several optimizers can share one policy. The interface's names start with an
underscore only to hide them from users. Their caller is `MaskUpdater`, which `asp.decorate`
attaches to the optimizer.

Each policy has one scheduled hyperparameter, such as RigL's `drop_fraction`. Its value at the
current step is called `amount`.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from asp.masks.pattern import Pattern
from asp.optim.policies.schedules import Schedule, ScheduleSpec, parse_schedule
from asp.optim.policies.updates import Updates, UpdateSpec, parse_updates
from asp.state.mask import Mask

State = dict[str, Tensor]  # A policy's tensors for one weight, keyed by its `_state_names`.
BY_NUMBER: dict[int, type[Policy]] = {}  # Each policy class, by the number that checkpoints store.


class Layer(NamedTuple):
    """One masked weight, unsharded, just after the optimizer has updated it."""

    weight: Tensor
    mask: Mask
    gradient: Tensor | None  # From before the update. None unless `_grows_by_gradient`.
    seed: int  # Unique to this layer and step, but the same on every rank and after resuming.


@dataclass(frozen=True)
class Policy(abc.ABC):
    """The base class of policies.

    Pickled optimizers name its subclasses and their attributes, so they must stay loadable.
    """

    # Whether it unprunes ("grows") entries by their gradients. If so, `_choose` gets the gradient.
    _grows_by_gradient: ClassVar[bool] = False
    # Whether its masks are random. If so, all ranks use the first rank's choice.
    _draws_at_random: ClassVar[bool] = False
    # Whether it keeps training the pruned entries, whose values it holds outside the weight, as
    # SR-STE does. Only then do `_before_step` and `_after_step` run.
    _trains_pruned_entries: ClassVar[bool] = False
    # The names of the tensors in its `State`. Each has the weight's shape, and starts as zeros.
    _state_names: ClassVar[tuple[str, ...]] = ()
    _number: ClassVar[int]  # Identifies the policy in checkpoints.
    _name: ClassVar[str]  # The name of the class that registered `_number`.
    # `_parse` sets `_parsed_updates` and `_schedule` on each instance. They are declared as
    # `ClassVar` only so that they do not become dataclass fields.
    _parsed_updates: ClassVar[Updates]  # The steps at which the masks change.
    _schedule: ClassVar[Schedule]  # Maps a step to the `amount` that the methods below get.

    def __init_subclass__(cls, number: int | None = None) -> None:
        """Register the `number` that identifies a policy in checkpoints. Subclasses inherit it."""
        if number is not None:
            if BY_NUMBER.setdefault(number, cls) is not cls:
                raise TypeError(f"number={number} is taken by {BY_NUMBER[number].__name__}.")
            cls._number, cls._name = number, cls.__name__

    def _parse(self, update: UpdateSpec, name: str, spec: ScheduleSpec, limit: float = 1) -> None:
        """Set `_parsed_updates` from the user's `update`, and `_schedule` from `spec`.

        `update` says at which steps the masks change. `spec` is the user's value for the scheduled
        hyperparameter, and `name` is the name of that argument. The hyperparameter must lie in
        [0, limit].
        """
        updates = parse_updates(update)
        schedule = parse_schedule(name, spec, updates, limit)
        vars(self).update(_parsed_updates=updates, _schedule=schedule)  # The dataclass is frozen.

    def _before_step(  # noqa: B027
        self, weight: Tensor, mask: Mask, state: State, amount: float, grad_scale: Tensor | None
    ) -> None:
        """Run between the backward pass and the optimizer's update. It may fill in pruned entries.

        `grad_scale` is the factor by which GradScaler has left the gradients scaled, or None.
        """

    def _after_step(self, weight: Tensor, mask: Mask, state: State) -> None:  # noqa: B027
        """Run after the optimizer's update, when the next mask is chosen but not yet applied."""

    @abc.abstractmethod
    def _check(self, masks: list[Mask]) -> None:
        """Raise if the policy cannot work with these masks."""

    @abc.abstractmethod
    def _choose(self, layer: Layer, amount: float) -> tuple[Tensor, Pattern] | None:
        """Return the layer's next mask and its pattern, or None to keep the current mask."""
