"""Finds the module, DDP wrapper or optimizer of a parameter, by asking the garbage collector.

torch keeps no reference from a parameter back to the objects that hold it. Tracking those objects
as they are created would need hooks on every module and optimizer in the process, and would still
miss the ones created before asp was imported. A miss would be silent: replicas would drift apart,
or Adam's moments would belong to the wrong weights.

The search is slow, so only one-off events use it: restoring masks into a model that was never
pruned, the first step of a distributed job, and permuting channels.
"""

from __future__ import annotations

import gc
import weakref
from typing import TypeVar

Instance = TypeVar("Instance")


def live_instances(cls: type[Instance]) -> list[Instance]:
    """Return every reachable instance of `cls` in the process."""
    references = [weakref.ref(item) for item in gc.get_objects() if issubclass(type(item), cls)]
    if references:
        gc.collect()  # A discarded instance may linger on some ranks only, and must not count.
    return [instance for reference in references if (instance := reference()) is not None]
