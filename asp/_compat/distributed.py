"""The private attributes of DTensor and of `fully_shard` (FSDP2)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def local_part(sharded: Any) -> Tensor:
    """Return the very tensor that holds a DTensor's local shard.

    The public `to_local()` may return a new view of that tensor instead.
    """
    return sharded._local_tensor  # type: ignore[no-any-return]


def gathered_parameters(fsdp_module: type[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (gathered, sharded) for every parameter in the process that FSDP has gathered.

    "Gathered" is the temporary full-size copy of a sharded parameter. `fsdp_module` is the class
    `FSDPModule`. It is an argument so that this file need not import FSDP.
    """
    from torch.distributed._composable_state import _module_state_mapping

    for module in list(_module_state_mapping):
        if isinstance(module, fsdp_module):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for group in filter(None, groups):
                for parameter in group.fsdp_params:
                    if hasattr(parameter, "_unsharded_param"):
                        yield parameter._unsharded_param, parameter.sharded_param
