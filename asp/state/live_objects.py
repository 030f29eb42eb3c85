"""Finds the module, DDP wrapper or optimizer of a parameter, by asking the garbage collector.

torch keeps no reference from a parameter back to the objects that hold it. Tracking those objects
as they are created would need hooks on every module and optimizer in the process, and would still
miss the ones created before asp was imported. A missed object would cause no error, only wrong
results. With a missed DistributedDataParallel (DDP) wrapper, the ranks would keep different masks.
With a missed optimizer, Adam's moments would not be reordered when asp permutes the weights'
channels.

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
        # Free discarded instances. Otherwise one could linger on some ranks but not on others, and
        # the ranks would get different results.
        gc.collect()
    return [instance for reference in references if (instance := reference()) is not None]
