"""N:M (2:4) sparsity for PyTorch.

The public API consists of the names in `__all__`, `asp.training` and `asp.hf`.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

from asp._compat import pickles as _pickles

# This makes the module paths of earlier releases importable, so that old pickles still load.
_pickles.register_paths()


def _load_api() -> None:
    """Import the public names into this module."""
    api = _importlib.import_module("asp._api")
    globals().update({name: getattr(api, name) for name in [*api.__all__, "__all__"]})


if _typing.TYPE_CHECKING:
    from asp import hf as hf
    from asp import training as training
    from asp._api import *  # noqa: F403
elif "torch" in _sys.modules:
    _load_api()

if not _typing.TYPE_CHECKING:
    # Importing torch takes seconds, and `asp --help` does not need it. So unless torch is imported
    # already, the API loads on first use.
    def __getattr__(name: str) -> object:
        if name in ("hf", "training"):
            return _importlib.import_module(f"asp.{name}")
        if name == "__all__" or not name.startswith("_"):
            _load_api()
        if name not in globals():
            raise AttributeError(f"module 'asp' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _load_api()
        return list(globals())
