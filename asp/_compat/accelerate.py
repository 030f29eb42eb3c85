"""The hooks by which accelerate loads an offloaded module's weights for each call."""

from __future__ import annotations

from typing import Any

from torch import nn


def placing_hook(module: nn.Module) -> Any:
    """Its `AlignDevicesHook`, or None. It imports nothing."""
    hook = getattr(module, "_hf_hook", None)
    placing = [each for each in getattr(hook, "hooks", [hook]) if hasattr(each, "weights_map")]
    return max(placing, key=lambda each: each.offload, default=None)


def remove_hook(module: nn.Module) -> None:
    from accelerate.hooks import remove_hook_from_module  # type: ignore[import-untyped]

    remove_hook_from_module(module)
    vars(module).pop("hf_device_map", None)
    if getattr(module.forward, "__func__", None) is type(module).forward:
        vars(module).pop("forward", None)


def offload_folder(hook: Any) -> str | None:
    loader = getattr(hook.weights_map, "dataset", hook.weights_map)
    return getattr(loader, "save_folder", None)
