"""A policy's hyperparameters as functions of the step `t`."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from asp._compat.pickles import pinned
from asp.optim.policies.updates import Updates

ScheduleSpec = float | Callable[[int], float] | Sequence[float] | Mapping[str, Any]
_ROUNDING = 1e-9
_CHECKED_UPDATES = 1000


@pinned
def constant(t: int, *, value: float) -> float:
    return value


@pinned
def linear(t: int, *, init: float, slope: float) -> float:
    return init + slope * t


@pinned
def exp(t: int, *, init: float, gamma: float, final: float = 1) -> float:
    return final + (init - final) * math.exp(gamma * t)


@pinned
def power(t: int, *, init: float, beta: float) -> float:
    return init * math.pow(beta, t)


@pinned
def cosine(t: int, *, init: float, half_period: float, minimum: float = 0) -> float:
    middle = (init + minimum) / 2
    return middle + (init - middle) * math.cos(math.pi * t / half_period)


@pinned
def cubic(t: int, *, final: float, init: float = 0, start: float, end: float) -> float:
    """Zhu and Gupta (2017): `init` until `start`, and `final` from `end` on."""
    left = 0 if t >= end else 1 if t <= start else (end - t) / (end - start)
    return final + (init - final) * left**3


@pinned
def cycling(updates: Updates, t: int, *, values: Sequence[float]) -> float:
    return values[updates.before(t) % len(values)]


_TYPES: dict[str, Callable[..., float]] = {
    each.__name__: each for each in (constant, linear, exp, power, cosine, cubic, cycling)
}


@pinned
@dataclass(frozen=True)
class Schedule:
    """Gives a number from 0 to `most`, or raises."""

    name: str
    function: Callable[[int], Any]
    most: float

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


def parse_schedule(name: str, spec: ScheduleSpec, updates: Updates, most: float = 1) -> Schedule:
    """Raises for values that are out of range, as far as they can be foreseen."""
    if callable(spec):
        return Schedule(name, spec, most)
    if isinstance(spec, (list, tuple)):
        spec = {"type": "cycling", "values": spec}
    elif _is_number(spec):
        spec = {"type": "constant", "value": spec}
    if not isinstance(spec, Mapping):
        raise TypeError(
            f"{name} must be a number, a function of the step, a list or a dict, got {spec!r}."
        )
    schedule = Schedule(name, _function(name, dict(spec), updates), most)
    # A schedule without an end may leave the range at a step that training never reaches.
    count = len(spec.get("values", ())) or (_CHECKED_UPDATES if updates.has_end else 1)
    for step in [*updates.steps[:count], updates.steps[-1 if updates.has_end else 0]]:
        schedule(step)
    return schedule


def _function(name: str, fields: dict[str, Any], updates: Updates) -> Callable[[int], float]:
    kind = fields.pop("type", None)
    if not isinstance(kind, str) or kind not in _TYPES:
        raise ValueError(f"{name} has the unknown type {kind!r}. Choose one of {list(_TYPES)}.")
    function = _TYPES[kind]
    if function is cubic:
        if "end" not in fields and not updates.has_end:
            raise ValueError(f"the ramp of {name} needs an end: give update a 'stop' or 'steps'.")
        fields = {"start": updates.steps[0], "end": updates.steps[-1], **fields}
    parameters = inspect.signature(function).parameters
    keys = {key: each for key, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    for key, value in fields.items():
        if key not in keys:
            raise ValueError(f"{name} has the unknown key {key!r}. {kind!r} takes {list(keys)}.")
        values = value if key == "values" and isinstance(value, (list, tuple)) else [value]
        if not values or not all(map(_is_number, values)):
            raise ValueError(f"{key!r} of {name} takes finite numbers, got {value!r}.")
        fields[key] = tuple(values) if key == "values" else value
    for key, parameter in keys.items():
        if key not in fields and parameter.default is parameter.empty:
            raise ValueError(f"{name} lacks the key {key!r}. {kind!r} takes {list(keys)}.")
    return functools.partial(function, *[updates] * (function is cycling), **fields)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
