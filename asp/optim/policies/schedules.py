"""Schedules, which give a policy's hyperparameter as a function of the step `t`.

The user's `{"type": "linear", "init": 0.1, "slope": 0.01}` calls the function `linear` below, with
the other keys as its keyword arguments.

A "policy", such as RigL, changes masks during training. An "update" is a step at which it does so,
and an `Updates` object lists those steps. Its `has_end` is False if the user gave no last step.
"""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from asp._compat.pickles import keep_pickle_path
from asp.optim.policies.updates import Updates

ScheduleSpec = float | Callable[[int], float] | Sequence[float] | Mapping[str, Any]
_ROUNDING = 1e-9  # A value this far out of range is clamped, not rejected.
_CHECKED_UPDATES = 1000  # `parse_schedule` checks the values of this many updates in advance.


def constant(t: int, *, value: float) -> float:
    return value


def linear(t: int, *, init: float, slope: float) -> float:
    return init + slope * t


def exp(t: int, *, init: float, gamma: float, final: float = 1) -> float:
    return final + (init - final) * math.exp(gamma * t)


def power(t: int, *, init: float, beta: float) -> float:
    return init * math.pow(beta, t)


def cosine(t: int, *, init: float, half_period: float, minimum: float = 0) -> float:
    middle = (init + minimum) / 2
    return middle + (init - middle) * math.cos(math.pi * t / half_period)


def cubic(t: int, *, final: float, init: float = 0, start: float, end: float) -> float:
    """Ramp from `init` at step `start` to `final` at step `end`, as Zhu and Gupta (2017) do."""
    remaining = 0 if t >= end else 1 if t <= start else (end - t) / (end - start)
    return final + (init - final) * remaining**3


def cycling(updates: Updates, t: int, *, values: Sequence[float]) -> float:
    """Take the next of `values` at each update, starting again after the last."""
    return values[updates.count_before(t) % len(values)]


_FUNCTIONS: list[Callable[..., float]] = [constant, linear, exp, power, cosine, cubic, cycling]
# `keep_pickle_path` makes pickles name a function or class by the module path under which it was
# released, so that pickled policies stay compatible although the code has moved.
_TYPES = {function.__name__: keep_pickle_path(function) for function in _FUNCTIONS}


@keep_pickle_path
@dataclass(frozen=True)
class Schedule:
    """A function of the step that raises unless its value lies between 0 and `most`."""

    name: str
    function: Callable[[int], Any]
    most: float  # The largest allowed value. Pickles hold this field under this name.

    def __call__(self, step: int) -> float:
        try:
            value = self.function(step)
        except ArithmeticError as error:
            raise ValueError(f"{self.name} has no value at step {step}: {error}.") from error
        value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        if not _is_number(value) or not -_ROUNDING <= value <= self.most + _ROUNDING:
            raise ValueError(
                f"{self.name} must lie in [0, {self.most:g}], but is {value!r} at step {step}."
            )
        return min(max(float(value), 0.0), self.most)


def parse_schedule(name: str, spec: ScheduleSpec, updates: Updates, limit: float = 1) -> Schedule:
    """Return the schedule that the user's `spec` describes for the hyperparameter `name`.

    Unless `spec` is a function, its values are checked against [0, limit] now, so that a bad
    schedule raises before training starts.
    """
    if callable(spec):
        return Schedule(name, spec, limit)
    if isinstance(spec, (list, tuple)):
        spec = {"type": "cycling", "values": spec}
    elif _is_number(spec):
        spec = {"type": "constant", "value": spec}
    if not isinstance(spec, Mapping):
        raise TypeError(
            f"{name} must be a number, a function of the step, a list or a dict, got {spec!r}."
        )
    schedule = Schedule(name, _parse_function(name, dict(spec), updates), limit)
    # Check one update for each value of a list. For other schedules, check the first
    # `_CHECKED_UPDATES` updates and the last. If the updates never end, check only the first, since
    # the schedule may leave the range at a step that training never reaches.
    count = len(spec.get("values", ())) or (_CHECKED_UPDATES if updates.has_end else 1)
    for step in [*updates.steps[:count], updates.steps[-1 if updates.has_end else 0]]:
        schedule(step)  # This raises if the value is out of range.
    return schedule


def _parse_function(name: str, fields: dict[str, Any], updates: Updates) -> Callable[[int], float]:
    """Check the keys of a schedule's dict, and bind them to the function that "type" names."""
    kind = fields.pop("type", None)
    if not isinstance(kind, str) or kind not in _TYPES:
        raise ValueError(f"{name} has the unknown type {kind!r}. Choose one of {list(_TYPES)}.")
    function = _TYPES[kind]
    if function is cubic:
        if "end" not in fields and not updates.has_end:
            raise ValueError(f"the ramp of {name} needs an end: give update a 'stop' or 'steps'.")
        fields = {"start": updates.steps[0], "end": updates.steps[-1], **fields}
    signature = inspect.getfullargspec(function)
    keys = signature.kwonlyargs
    for key, value in fields.items():
        if key not in keys:
            raise ValueError(f"{name} has the unknown key {key!r}. {kind!r} takes {keys}.")
        values = value if key == "values" and isinstance(value, (list, tuple)) else [value]
        if not values or not all(map(_is_number, values)):
            raise ValueError(f"{key!r} of {name} takes finite numbers, got {value!r}.")
        fields[key] = tuple(values) if key == "values" else value
    for key in keys:
        if key not in fields and key not in (signature.kwonlydefaults or {}):
            raise ValueError(f"{name} lacks the key {key!r}. {kind!r} takes {keys}.")
    args = [updates] if function is cycling else []
    return functools.partial(function, *args, **fields)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
