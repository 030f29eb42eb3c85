"""Other libraries' ways to save, which would write packed tensors that they cannot load again."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from asp.state.packed import Packed


def methods_of(module: nn.Module) -> list[str]:
    libraries = {cls.__module__.partition(".")[0] for cls in type(module).__mro__}
    if "peft" in libraries:  # it saves only its adapters
        return []
    names = ["save_pretrained", *["save"] * ("sentence_transformers" in libraries)]
    return [name for name in names if hasattr(type(module), name)]


def guard(module: nn.Module) -> None:
    for name in methods_of(module):  # a partial is bound to the copy, in a copy or a pickle
        vars(module).setdefault(name, functools.partial(save_unless_packed, module, name))


def allow(module: nn.Module) -> None:
    for name in methods_of(module):
        if getattr(vars(module).get(name), "func", None) is save_unless_packed:
            del vars(module)[name]


def save_unless_packed(module: nn.Module, name: str, /, *args: Any, **options: Any) -> Any:
    """Pickled models name this function, so it must stay here."""
    if any(isinstance(each, Packed) for each in module.modules()):
        raise ValueError(
            f"{type(module).__name__}.{name} could not load a packed model again. Use "
            "asp.save_compressed(model, folder), or call asp.unpack(model) first."
        )
    return getattr(type(module), name)(module, *args, **options)
