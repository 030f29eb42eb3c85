"""The objects that hold a parameter, for a caller that has nothing but the parameter.

torch keeps no way back from a parameter to its module, its DDP wrapper or its optimizer, so this
asks the garbage collector. Watching for them instead would take hooks on every module and optimizer
in the process, and would still miss those made before asp was loaded. A miss is silent: replicas
drift apart, or Adam's moments meet the wrong weights. So it is kept to three one-off events:
masks restored into a model that was never pruned, a distributed job's first step, and permuting.
"""

from __future__ import annotations

import gc
import weakref
from typing import TypeVar

Holder = TypeVar("Holder")


def live_instances(kind: type[Holder]) -> list[Holder]:
    found = [weakref.ref(each) for each in gc.get_objects() if issubclass(type(each), kind)]
    if found:
        gc.collect()  # one that was discarded has no say, and may linger on some ranks only
    return [each for each in (ref() for ref in found) if each is not None]
