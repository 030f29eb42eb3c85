"""Makes weights that accelerate has offloaded modifiable, without loading them all into memory.

accelerate creates an offloaded layer's parameters for each forward pass and drops them afterwards,
so pruning them would have no lasting effect. Here each such weight becomes a lasting parameter that
is memory-mapped from a temporary file. The operating system then pages in the layers that are in
use, and pages out the others when memory is short.
"""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from asp._compat.accelerate import device_hook, offload_folder, remove_hook
from asp._compat.modules import buffers_in, parameters_in
from asp._native import is_plain_tensor, return_freed_memory


def memory_map_weights(
    model: nn.Module, on_failure: Callable[[Callable[[], object]], None]
) -> None:
    """Replace the model's offloaded weights with memory-mapped ones. Do nothing if it has none.

    `on_failure` registers a callback with the caller's `Transaction`, which undoes changes to the
    model if a later step fails. The callbacks registered here turn accelerate's offloading on
    again.
    """
    hooks = {module: hook for module in model.modules() if (hook := device_hook(module))}
    if not any(hook.offload for hook in hooks.values()):
        return
    mapped: dict[int, Tensor] = {}  # By the id of the meta placeholder, which tied weights share.
    is_on_cpu = all(str(hook.execution_device) in ("cpu", "None") for hook in hooks.values())
    for module, hook in hooks.items():
        if hook.offload:
            on_failure(functools.partial(vars(hook).update, dict(vars(hook))))
            with torch.inference_mode(False):
                _map_module(module, hook, mapped)
        # On the CPU the hook has nothing left to move. It must go, because `asp.pack`, which
        # compacts pruned weights for inference, cannot convert a layer that has such a hook.
        if is_on_cpu:
            remove_hook(module)
    # Offloading a whole model unties its weights. A transformers model knows which were tied.
    parameters = {k: v for k, v in model.named_parameters(remove_duplicate=False) if v.is_cpu}
    for name, source in getattr(model, "all_tied_weights_keys", {}).items():
        if (
            name in parameters
            and source in parameters
            and parameters[name].equal(parameters[source])
        ):
            holder, _, attribute = name.rpartition(".")
            parameters_in(model.get_submodule(holder))[attribute] = parameters[source]


def stored_like(weight: Tensor, values: Tensor) -> Tensor:
    """Return `values`, moved to a memory-mapped file if `weight` lives in such a file."""
    folder = _folder_of(weight)
    return _copy_to_file(values, folder) if folder and not _folder_of(values) else values


def _folder_of(tensor: Tensor) -> str | None:
    """Return the folder that `_copy_to_file` used for the tensor, or None for other tensors."""
    # A sparse tensor or a subclass, such as DTensor, is not "plain", and has no storage to look at.
    storage = tensor.untyped_storage() if is_plain_tensor(tensor) else None
    return getattr(storage, "asp_folder", None)


def _map_module(module: nn.Module, hook: Any, mapped: dict[int, Tensor]) -> None:
    """Memory-map the tensors that accelerate's `hook` loads, and turn its offloading off.

    `mapped` holds the tensors that are mapped already, by the id of their meta placeholder. This
    function adds to it.
    """
    folder = str(offload_folder(hook) or tempfile.gettempdir())
    for prefix, submodule in module.named_modules() if hook.place_submodules else [("", module)]:
        for tensors in (parameters_in(submodule), buffers_in(submodule)):
            for name, old in [(name, old) for name, old in tensors.items() if old is not None]:
                if id(old) not in mapped and old.is_meta:
                    values = hook.weights_map[f"{prefix}.{name}".lstrip(".")].to(old.dtype)
                    new = _copy_to_file(values, folder)
                    is_parameter = isinstance(old, nn.Parameter)
                    mapped[id(old)] = nn.Parameter(new, old.requires_grad) if is_parameter else new
                tensors[name] = mapped[id(old)] if old.is_meta else old.cpu()
    # From now on the hook runs the module on the CPU, and returns outputs on the inputs' device.
    hook.offload, hook.execution_device, hook.io_same_device = False, "cpu", True


def _copy_to_file(values: Tensor, folder: str) -> Tensor:
    """Return a copy of `values` that is memory-mapped from an already deleted file in `folder`."""
    if not values.numel():
        return values.cpu()
    # Otherwise malloc keeps the freed copies of earlier weights, which add up to the whole model.
    return_freed_memory()
    layout = torch.empty_like(values, device="meta")
    with tempfile.NamedTemporaryFile(dir=folder if os.path.isdir(folder) else None) as file:
        # Writing real zeros makes a full disk raise here, instead of causing a SIGBUS later.
        file.write(bytes(values.nbytes))
        file.flush()
        flat = torch.from_file(file.name, shared=True, size=values.numel(), dtype=values.dtype)
    vars(flat.untyped_storage())["asp_folder"] = folder
    return flat.as_strided(layout.shape, layout.stride()).copy_(values.detach())
