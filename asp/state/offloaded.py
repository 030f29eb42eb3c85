"""Give the weights that accelerate has offloaded values that last, without loading the model.

accelerate makes new parameters for each call and drops them afterwards, so a change would be lost.
Here they are mapped from files: the system reads the block in use, and drops what it has no room
for.
"""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from asp._compat.accelerate import offload_folder, placing_hook, remove_hook
from asp._compat.modules import buffers_in, parameters_in
from asp._native import has_memory, return_freed_memory


def map_weights(model: nn.Module, on_failure: Callable[[Callable[[], object]], None]) -> None:
    """`on_failure` is a `Transaction`'s, and undoing that offloads them again."""
    hooks = {each: hook for each in model.modules() if (hook := placing_hook(each)) is not None}
    if not any(hook.offload for hook in hooks.values()):
        return
    made: dict[int, Tensor] = {}  # by the placeholder, which tied weights share
    is_on_cpu = all(str(hook.execution_device) in ("cpu", "None") for hook in hooks.values())
    for module, hook in hooks.items():
        if hook.offload:
            on_failure(functools.partial(vars(hook).update, dict(vars(hook))))
            with torch.inference_mode(False):
                _map_module(module, hook, made)
        if is_on_cpu:  # it has nothing left to move, and would keep the layer from being packed
            remove_hook(module)


def stored_like(weight: Tensor, values: Tensor) -> Tensor:
    """`values`, moved to a file if the weight is in one."""
    folder = _folder_of(weight)
    return _in_file(values, folder) if folder and not _folder_of(values) else values


def _folder_of(tensor: Tensor) -> str | None:
    return getattr(tensor.untyped_storage(), "asp_folder", None) if has_memory(tensor) else None


def _map_module(module: nn.Module, hook: Any, made: dict[int, Tensor]) -> None:
    for prefix, own in module.named_modules() if hook.place_submodules else [("", module)]:
        for held in (parameters_in(own), buffers_in(own)):
            for name, old in [(name, each) for name, each in held.items() if each is not None]:
                if id(old) not in made and old.is_meta:
                    values = hook.weights_map[f"{prefix}.{name}".lstrip(".")].to(old.dtype)
                    new = _in_file(values, str(offload_folder(hook) or tempfile.gettempdir()))
                    is_parameter = isinstance(old, nn.Parameter)
                    made[id(old)] = nn.Parameter(new, old.requires_grad) if is_parameter else new
                held[name] = made[id(old)] if old.is_meta else old.cpu()
    hook.offload, hook.execution_device, hook.io_same_device = False, "cpu", True


def _in_file(values: Tensor, folder: str) -> Tensor:
    if not values.numel():
        return values.cpu()
    return_freed_memory()  # or the copies of the earlier ones stay, as large as the model
    layout = torch.empty_like(values, device="meta")
    with tempfile.NamedTemporaryFile(dir=folder if os.path.isdir(folder) else None) as file:
        file.write(bytes(values.nbytes))  # a full disk raises here, and is no bus error later
        file.flush()
        flat = torch.from_file(file.name, shared=True, size=values.numel(), dtype=values.dtype)
    vars(flat.untyped_storage())["asp_folder"] = folder
    return flat.as_strided(layout.shape, layout.stride()).copy_(values.detach())
