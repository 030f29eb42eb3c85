"""A stand-in for a tensor that is costly to make, and that must not be written to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_REFUSAL = "a packed weight cannot be changed. Call asp.unpack(model) first."


class ReadOnly(Tensor):
    """Knows its shape, dtype and device, and calls `make` whenever its values are read."""

    make: Callable[[], Tensor]

    @staticmethod
    def __new__(cls, make: Callable[[], Tensor], shape: Sequence[int], like: Tensor) -> ReadOnly:
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        tensor.make = make
        return tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise RuntimeError(_REFUSAL)
        super().__setattr__(name, value)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(_REFUSAL)
        if op is torch.ops.aten.detach.default:
            return cls(args[0].make, args[0].shape, args[0])
        args, kwargs = tree_map_only(cls, lambda each: each.make(), (args, kwargs))
        result = op(*args, **(kwargs or {}))
        if op.is_view:  # a write through it would be lost
            return tree_map_only(
                Tensor, lambda view: cls(view.contiguous, view.shape, view), result
            )
        return result
