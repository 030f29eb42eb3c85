"""Parses the `update` argument of a sparse-training policy: the steps at which masks change.

The policies are RigL, SET, GMP (gradual magnitude pruning) and SR-STE.
"""

from __future__ import annotations

import bisect
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from asp._compat.pickles import keep_pickle_path

UpdateSpec = Mapping[str, Any] | None
_NEVER = 1 << 62  # The `stop` of updates that have no end.
_EXAMPLES = '{"freq": 100, "start": 0, "stop": 1000}, {"steps": [...]} or None'


@keep_pickle_path  # Pickles name this class by the module path that it was first released in.
@dataclass(frozen=True)
class Updates:
    """The optimizer steps at which the masks are updated. Pickled optimizers name this class."""

    steps: Sequence[int]  # In ascending order.

    @property
    def has_end(self) -> bool:
        return not isinstance(self.steps, range) or self.steps.stop != _NEVER

    def count_before(self, step: int) -> int:
        """Return the number of updates before `step`."""
        return bisect.bisect_left(self.steps, step)

    def any_within(self, first: int, last: int) -> bool:
        """Return whether there is an update from step `first` to step `last`, inclusive."""
        return self.count_before(last + 1) > self.count_before(first)


def parse_updates(update: UpdateSpec) -> Updates:
    """Return the steps that `update` describes, in one of the forms in `_EXAMPLES`.

    None means every step. As in `range`, the step `stop` is left out.
    """
    if update is None:
        return Updates(range(_NEVER))
    if not isinstance(update, Mapping):
        raise TypeError(f"update must be {_EXAMPLES}, got {update!r}.")
    allowed = ("steps",) if "steps" in update else ("freq", "start", "stop")
    for key in update:
        if key not in allowed:
            problem = "conflicts with 'steps'" if key in ("freq", "start", "stop") else "is unknown"
            raise ValueError(f"the key {key!r} of update {problem}. Write {_EXAMPLES}.")
    steps: Sequence[int]
    if "steps" in update:
        listed = update["steps"] if isinstance(update["steps"], Iterable) else [update["steps"]]
        steps = tuple(sorted({_as_integer(step, "steps", minimum=0) for step in listed}))
    else:
        start, stop = update.get("start"), update.get("stop")
        steps = range(
            0 if start is None else _as_integer(start, "start", minimum=0),
            _NEVER if stop is None else _as_integer(stop, "stop", minimum=0),
            _as_integer(update.get("freq", 1), "freq", minimum=1),
        )
    if not steps:
        raise ValueError(f"update={update!r} holds no step, so the masks would never change.")
    return Updates(steps)


def _as_integer(value: Any, key: str, minimum: int) -> int:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not float(value).is_integer() or value < minimum:
        raise ValueError(f"{key!r} of update takes whole numbers from {minimum}, got {value!r}.")
    return int(value)
