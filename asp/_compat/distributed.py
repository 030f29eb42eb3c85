"""The insides of DTensor and of `fully_shard`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def local_part(sharded: Any) -> Tensor:
    """Unlike `to_local()`, the very tensor, with its version."""
    return sharded._local_tensor  # type: ignore[no-any-return]


def gathered_parameters(fsdp_module: type[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each gathered parameter in the process, and the sharded one that it stands for."""
    from torch.distributed._composable_state import _module_state_mapping

    for module in list(_module_state_mapping):
        if isinstance(module, fsdp_module):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for group in filter(None, groups):
                for each in group.fsdp_params:
                    if hasattr(each, "_unsharded_param"):
                        yield each._unsharded_param, each.sharded_param
