"""The steps at which a policy updates the masks."""

from __future__ import annotations

import bisect
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from asp._compat.pickles import pinned

UpdateSpec = Mapping[str, Any] | None
_NEVER = 1 << 62
_SPELLINGS = '{"freq": 100, "start": 0, "stop": 1000}, {"steps": [...]} or None'


@pinned
@dataclass(frozen=True)
class Updates:
    steps: Sequence[int]  # rising

    @property
    def has_end(self) -> bool:
        return not isinstance(self.steps, range) or self.steps.stop != _NEVER

    def before(self, step: int) -> int:
        """How many updates come before `step`."""
        steps = self.steps
        if isinstance(steps, range):
            return len(range(steps.start, min(step, steps.stop), steps.step))
        return bisect.bisect_left(steps, step)

    def any_within(self, first: int, last: int) -> bool:
        return self.before(last + 1) > self.before(first)


def parse_updates(update: UpdateSpec) -> Updates:
    if update is None:
        return Updates(range(_NEVER))
    if not isinstance(update, Mapping):
        raise TypeError(f"update must be {_SPELLINGS}, got {update!r}.")
    allowed = ("steps",) if "steps" in update else ("freq", "start", "stop")
    for key in update:
        if key not in allowed:
            fault = "conflicts with 'steps'" if key in ("freq", "start", "stop") else "is unknown"
            raise ValueError(f"the key {key!r} of update {fault}. Write {_SPELLINGS}.")
    steps: Sequence[int]
    if "steps" in update:
        listed = update["steps"] if isinstance(update["steps"], Iterable) else [update["steps"]]
        steps = tuple(sorted({_whole(each, "steps", 0) for each in listed}))
    else:
        start, stop = update.get("start"), update.get("stop")
        steps = range(
            0 if start is None else _whole(start, "start", 0),
            _NEVER if stop is None else _whole(stop, "stop", 0),
            _whole(update.get("freq", 1), "freq", 1),
        )
    if not steps:
        raise ValueError(f"update={update!r} holds no step, so the masks would never move.")
    return Updates(steps)


def _whole(value: Any, key: str, least: int) -> int:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not float(value).is_integer() or value < least:
        raise ValueError(f"{key!r} of update takes whole numbers from {least}, got {value!r}.")
    return int(value)
