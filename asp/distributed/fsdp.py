"""What asp must know of `fully_shard`.

During and after a forward pass, a module holds gathered stand-ins instead of the sharded
parameters that the optimizer updates.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn

from asp._compat.distributed import gathered_parameters
from asp._compat.modules import forward_hooks, forward_pre_hooks
from asp.distributed.sharding import is_sharded

GATHERED = "FSDP gathers it anew for every pass"


def reshard(model: nn.Module) -> None:
    """Put the sharded parameters back in their modules."""
    if (mixin := _mixin()) is not None:
        for module in model.modules():
            if isinstance(module, mixin):
                module.reshard()


def sharded_behind() -> dict[int, Tensor]:
    """The sharded parameter that each gathered one in the process stands for, by its `id`."""
    pairs = () if (mixin := _mixin()) is None else gathered_parameters(mixin)
    return {id(gathered): sharded for gathered, sharded in pairs}


def any_shard(model: nn.Module) -> Tensor | None:
    return next(filter(is_sharded, model.parameters()), None)


def refuse_sharded(model: nn.Module, action: str) -> None:
    if any_shard(model) is not None:
        raise ValueError(
            f"a sharded model cannot be {action}. Do that before fully_shard, or on a whole model "
            "that asp.load_compressed has filled."
        )


def own_parameters(layer: nn.Module, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of a linear or convolution, for a product that does not call it."""
    own: Any = layer
    if (mixin := _mixin()) is None or not isinstance(layer, mixin):
        return own.weight, own.bias

    def give(*_: object) -> tuple[Tensor, Tensor | None]:
        return own.weight.clone(), None if own.bias is None else own.bias.clone()

    # Only a call gathers a unit's parameters, and has their gradients reduced.
    with layer.register_forward_hook(give, prepend=True):
        return layer(like.new_empty(0, *own.weight.shape[1:]))  # type: ignore[no-any-return]


def release(twin: nn.Module) -> None:
    """Make a shallow copy of a module plain, so that running it leaves FSDP's state alone."""
    if (mixin := _mixin()) is None or not isinstance(twin, mixin):
        return
    twin.__class__ = next(each for each in type(twin).__mro__ if not issubclass(each, mixin))
    for hooks in (forward_pre_hooks(twin), forward_hooks(twin)):
        for key, hook in list(hooks.items()):
            if _is_fsdps(hook):
                del hooks[key]


def _is_fsdps(hook: Any) -> bool:
    function = getattr(hook, "func", hook)
    return getattr(function, "__module__", "").startswith("torch.distributed.fsdp")


def _mixin() -> Any:
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
