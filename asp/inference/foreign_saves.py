"""Makes the save methods of other libraries, such as `save_pretrained`, raise on a packed model.

A model is *packed* once `asp.pack` or `asp.quantize` has replaced dense weights with compact
tensors. A library such as transformers would save those tensors, but could not load them again.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from asp.state.packed import PackedLayerBase


def save_methods(module: nn.Module) -> list[str]:
    """Return the names of the methods with which the module's own library saves its weights."""
    libraries = {cls.__module__.partition(".")[0] for cls in type(module).__mro__}
    if "peft" in libraries:  # PEFT saves only the adapters, which are never packed.
        return []
    names = ["save_pretrained", *(["save"] if "sentence_transformers" in libraries else [])]
    return [name for name in names if hasattr(type(module), name)]


def guard(module: nn.Module) -> None:
    """Shadow each save method with one that raises while the module has a packed layer."""
    # Unlike a closure, a partial refers to the new module after a deep copy or a pickle.
    for name in save_methods(module):
        vars(module).setdefault(name, functools.partial(save_unless_packed, module, name))


def remove_guard(module: nn.Module) -> None:
    """Undo `guard`."""
    for name in save_methods(module):
        if getattr(vars(module).get(name), "func", None) is save_unless_packed:
            del vars(module)[name]


def save_unless_packed(module: nn.Module, name: str, /, *args: Any, **options: Any) -> Any:
    """Call the save method `name` if no layer is packed. Otherwise raise.

    A pickle of a guarded model refers to this function by name, so it must not be renamed or moved.
    """
    if any(isinstance(layer, PackedLayerBase) for layer in module.modules()):
        raise ValueError(
            f"{type(module).__name__}.{name} could not load a packed model again. Use "
            "asp.save_compressed(model, folder), or call asp.unpack(model) first."
        )
    return getattr(type(module), name)(module, *args, **options)
