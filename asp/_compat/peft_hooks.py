"""Wraps methods of PEFT's classes, which offer no hooks. This module does not import PEFT.

In PEFT's terms, a "tuner" (such as `LoraModel`) wraps a model and injects adapters into it, and a
"tuner layer" wraps one adapted layer.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

_waiting: list[Callable[[], None]] = []  # The setup functions that wait for PEFT to be imported.


def when_peft_is_used(setup: Callable[[], None]) -> None:
    """Run `setup` now if PEFT is imported, or else just before PEFT first adapts a model."""
    if setup not in _waiting:
        _waiting.append(setup)
        _watch_modules()
    _run_waiting()


@functools.cache
def _watch_modules() -> None:
    """Install a global hook, once, that notices when PEFT is about to adapt a model."""
    # A tuner registers the model as its submodule "model" before it injects any adapter.
    nn.modules.module.register_module_module_registration_hook(_on_registration)


def _on_registration(module: nn.Module, name: str, submodule: nn.Module | None) -> None:
    if name == "model":
        _run_waiting()


def _run_waiting() -> None:
    while _waiting and hasattr(sys.modules.get("peft"), "PeftModel"):
        _waiting.pop(0)()


def tuner_class() -> Any:
    return sys.modules["peft.tuners.tuners_utils"].BaseTuner


def tuner_layer_class() -> Any:
    return sys.modules["peft.tuners.tuners_utils"].BaseTunerLayer


def wrap_method(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Route a method through `wrapper(call, self, arguments)`. `call()` runs the original.

    `arguments` maps the names of the arguments that were passed to their values.
    """
    original = getattr(cls, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = {**kwargs, **signature.bind(self, *args, **kwargs).arguments}
        return wrapper(functools.partial(original, self, *args, **kwargs), self, arguments)

    setattr(cls, name, method)


def classes_defining(base: type, name: str) -> Iterator[type]:
    """Return those of `base` and its subclasses that define the method `name` themselves."""
    found = [base]
    for cls in found:  # The list grows as it is read, so indirect subclasses are included.
        found += cls.__subclasses__()
    return (cls for cls in dict.fromkeys(found) if name in vars(cls))


def is_targeted(tuner: Any, config: Any, module_name: str) -> bool:
    """Return whether the adapter `config` applies to the module.

    The result is also True if `config` names no modules, and so leaves the choice to PEFT.
    """
    if config.target_modules in (None, "all-linear"):
        return True
    return bool(tuner._check_target_module_exists(config, module_name))


def keep_in_state_dict(
    cls: type, key: str, get: Callable[[Any], object], restore: Callable[[Any, Any], None]
) -> None:
    """Make modules of class `cls` save and load one extra value with their `state_dict`.

    The value is `get(module)`, and loading calls `restore(module, value)`. It is stored under `key`
    in the `state_dict`'s metadata, so the `state_dict`'s own keys do not change.
    """

    def save(call: Callable[[], None], module: Any, arguments: dict[str, Any]) -> None:
        call()
        metadata = getattr(arguments["destination"], "_metadata", None)
        if metadata is not None and (value := get(module)):
            metadata.setdefault(arguments["prefix"].removesuffix("."), {})[key] = value

    def load(call: Callable[[], None], module: Any, arguments: dict[str, Any]) -> None:
        call()
        if value := arguments["local_metadata"].get(key):
            restore(module, value)

    wrap_method(cls, "_save_to_state_dict", save)
    wrap_method(cls, "_load_from_state_dict", load)
