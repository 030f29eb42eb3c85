"""The module paths that pickles name. They never change, wherever the code moves.

A pickled class or function whose file has moved is `@pinned` to the path that it was released
under, and has a row here.
"""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any, TypeVar

Pickled = TypeVar("Pickled")

_MOVED = {
    "asp.kernels.packed_layers": "asp.inference.packed_layers",
    "asp.layers.mask": "asp.state.mask",
    "asp.layers.state": "asp.state.model_state",
    "asp.optim.mover": "asp.optim.mask_updater",
    "asp.policies.gmp": "asp.optim.policies.gmp",
    "asp.policies.regrowth": "asp.optim.policies.regrowth",
    "asp.policies.schedules": "asp.optim.policies.schedules",
    "asp.policies.srste": "asp.optim.policies.srste",
    "asp.policies.updates": "asp.optim.policies.updates",
    "asp.pruning.summary": "asp._summary",
}
# A module that was cut out of one of those, which still imports its names.
_SPLIT_OFF = {"asp.inference.packing": "asp.kernels.packed_layers"}
_REMOVED_PACKAGES = ("asp.kernels", "asp.policies")


def pinned(definition: Pickled) -> Pickled:
    if (released := _SPLIT_OFF.get(definition.__module__)) is None:
        (released,) = (old for old, new in _MOVED.items() if new == definition.__module__)
        sys.modules[released] = sys.modules[definition.__module__]
    definition.__module__ = released
    return definition


class _Alias(types.ModuleType):
    """Imports the real module on first use: `import asp` must not import torch."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or self.__name__ not in _MOVED:  # tools look through sys.modules
            raise AttributeError(name)
        return getattr(importlib.import_module(_MOVED[self.__name__]), name)


def register_paths() -> None:
    for released in (*_MOVED, *_REMOVED_PACKAGES):
        sys.modules.setdefault(released, _Alias(released))
