"""Keeps old pickles loadable after the classes and functions that they name have moved.

A pickle refers to a class by its module path. A "released path" is one that a published version of
asp wrote into pickles. For each released path that no longer exists, `register_paths` puts an alias
into `sys.modules`. The moved class is also decorated with `@keep_pickle_path`, so that new pickles
keep using the released path and a later move needs no second alias.
"""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any, TypeVar

Pickled = TypeVar("Pickled")

# Maps the path that pickles name to the module that holds the code now.
_CURRENT_PATHS = {
    "asp.calibration.comparison": "asp.evaluation.comparison",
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
    "asp.serving.structure": "asp.runtime.structure",
}
_RELEASED_PATHS = {current: released for released, current in _CURRENT_PATHS.items()}
# The class `Packing` was released in asp.kernels.packed_layers, but is now in a different file from
# the rest of that module. Pickles still find it, because asp.inference.packed_layers imports it.
_RELEASED_PATHS["asp.inference.packing"] = "asp.kernels.packed_layers"
# Python imports a module's package first, so these removed packages need an (empty) alias too.
_REMOVED_PACKAGES = ("asp.kernels", "asp.policies", "asp.serving")


def keep_pickle_path(definition: Pickled) -> Pickled:
    """Make pickles name this class or function by its released module path."""
    current = definition.__module__
    released = definition.__module__ = _RELEASED_PATHS[current]
    # This is false only for `Packing`, whose released path stands for another module.
    if _CURRENT_PATHS[released] == current:
        # inspect and doctest look the source up through sys.modules, and need the real module.
        sys.modules[released] = sys.modules[current]
    return definition


class _Alias(types.ModuleType):
    """A stand-in for a released module path, which forwards to the module that replaced it.

    It imports that module only on first use, because `import asp` must not import torch.
    """

    def __getattr__(self, name: str) -> Any:
        # Tools that scan sys.modules ask for `__file__` and the like, which must import nothing.
        if name.startswith("__") or self.__name__ not in _CURRENT_PATHS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_CURRENT_PATHS[self.__name__]), name)


def register_paths() -> None:
    """Make every released module path importable."""
    for released in (*_CURRENT_PATHS, *_REMOVED_PACKAGES):
        sys.modules.setdefault(released, _Alias(released))
