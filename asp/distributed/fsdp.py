"""Support for models that were sharded with `fully_shard` (FSDP2).

The optimizer updates the sharded parameters, which are DTensors, and asp's pruning masks belong to
those too. But during a forward pass, and after it if FSDP does not reshard, a module holds
temporary full-size ("gathered") copies instead.
"""

from __future__ import annotations

import sys
from typing import Any, cast

from torch import Tensor, nn

from asp._compat.distributed import gathered_parameters
from asp._compat.modules import forward_hooks, forward_pre_hooks
from asp.distributed.sharding import is_sharded

# The reason that `asp.summary` gives for why a sharded weight does not run on a sparse kernel.
GATHERED = "FSDP gathers it anew for every pass"


def reshard(model: nn.Module) -> None:
    """Put the sharded parameters back into their modules, in place of any gathered copies."""
    for module in filter(_is_fsdp_module, model.modules()):
        cast(Any, module).reshard()


def sharded_by_gathered_id() -> dict[int, Tensor]:
    """Map the `id` of each gathered parameter in the process to its sharded parameter."""
    pairs = gathered_parameters(fsdp_class) if (fsdp_class := _fsdp_class()) else ()
    return {id(gathered): sharded for gathered, sharded in pairs}


def any_shard(model: nn.Module) -> Tensor | None:
    """Return one of the model's sharded parameters, or None if the model is not sharded."""
    return next(filter(is_sharded, model.parameters()), None)


def refuse_sharded(model: nn.Module, action: str) -> None:
    """Raise if the model is sharded. `action` is a participle, such as "packed"."""
    if any_shard(model) is not None:
        raise ValueError(
            f"a sharded model cannot be {action}. Do that before fully_shard, or save the model "
            "and load it into an unsharded one with asp.load_compressed."
        )


def refuse_tensor_parallel(model: nn.Module, action: str) -> None:
    """Raise if the model is sharded other than by FSDP, in which each rank has its own data."""
    has_fsdp = any(map(_is_fsdp_module, model.modules()))
    for shard in filter(is_sharded, model.parameters()):
        split_dims = sum(not placement.is_replicate() for placement in cast(Any, shard).placements)
        if not has_fsdp or split_dims != 1:
            raise ValueError(f"a tensor-parallel model cannot be {action}. Use DDP or fully_shard.")


def weight_and_bias(layer: Any, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the full weight and bias of a linear or convolution, for use outside its `forward`.

    `like` has the dtype and device of the layer's input.
    """
    if not _is_fsdp_module(layer):
        return layer.weight, layer.bias

    def replace_output(*_: object) -> tuple[Tensor, Tensor | None]:
        return layer.weight.clone(), None if layer.bias is None else layer.bias.clone()

    # FSDP gathers the parameters, and later reduces their gradients, only if the layer is called.
    # So call it on an empty batch, and make that call return the parameters.
    with layer.register_forward_hook(replace_output, prepend=True):
        return layer(like.new_empty(0, *layer.weight.shape[1:]))  # type: ignore[no-any-return]


def remove_fsdp_from_clone(clone: nn.Module) -> None:
    """Remove FSDP's class and hooks from a shallow copy, so that running it leaves FSDP alone."""
    if not _is_fsdp_module(clone):
        return
    clone.__class__ = next(cls for cls in type(clone).__mro__ if not issubclass(cls, _fsdp_class()))
    for hooks in (forward_pre_hooks(clone), forward_hooks(clone)):
        for key, hook in list(hooks.items()):
            function = getattr(hook, "func", hook)  # The hook may be a partial.
            if getattr(function, "__module__", "").startswith("torch.distributed.fsdp"):
                del hooks[key]


def _is_fsdp_module(module: nn.Module) -> bool:
    return isinstance(module, _fsdp_class())


def _fsdp_class() -> Any:
    """Return `FSDPModule`. Until the user imports FSDP, return (), which matches no instance."""
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
