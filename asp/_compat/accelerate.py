"""Access to the hooks with which accelerate loads an offloaded module's weights for each call."""

from __future__ import annotations

from typing import Any

from torch import nn


def device_hook(module: nn.Module) -> Any:
    """Return the module's `AlignDevicesHook` or None, without importing accelerate.

    If a `SequentialHook` chains several, one that offloads is preferred.
    """
    outer = getattr(module, "_hf_hook", None)
    # Only an `AlignDevicesHook` has a `weights_map`.
    hooks = [hook for hook in getattr(outer, "hooks", [outer]) if hasattr(hook, "weights_map")]
    return max(hooks, key=lambda hook: hook.offload, default=None)


def remove_hook(module: nn.Module) -> None:
    """Remove accelerate's hook, and the instance attributes that accelerate leaves behind."""
    from accelerate.hooks import remove_hook_from_module  # type: ignore[import-untyped]

    remove_hook_from_module(module)
    vars(module).pop("hf_device_map", None)
    # accelerate restores `forward` as an instance attribute. Drop it if it is just the class's own.
    if getattr(module.forward, "__func__", None) is type(module).forward:
        vars(module).pop("forward", None)


def offload_folder(hook: Any) -> str | None:
    """Return the folder that holds the hook's offloaded weights, or None if it has no folder."""
    loader = getattr(hook.weights_map, "dataset", hook.weights_map)
    return getattr(loader, "save_folder", None)
