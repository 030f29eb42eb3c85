"""A stand-in for a tensor that is costly to make, and that must not be written to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from asp._compat.library import written_arguments
from asp._compat.tensors import tree_leaves, tree_map_only, without_storage
from asp.ops.library import define_composite

REFUSAL = "a packed weight cannot be changed. Call asp.unpack(model) first."

# Its part in a graph, where the compiler looks for writes to it.
read_only = define_composite("read_only(Tensor weight) -> Tensor", torch.clone)


class ReadOnly(Tensor):
    """Knows its shape, dtype and device, and calls `make` whenever its values are read."""

    make: Callable[[], Tensor]

    @staticmethod
    def __new__(cls, make: Callable[[], Tensor], shape: Sequence[int], like: Tensor) -> ReadOnly:
        tensor: ReadOnly = without_storage(cls, shape, like)
        tensor.make = make
        return tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise RuntimeError(REFUSAL)
        super().__setattr__(name, value)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        written = tree_leaves(list(written_arguments(op, args, kwargs)))
        if any(isinstance(each, cls) for each in written):
            raise RuntimeError(REFUSAL)
        if op is torch.ops.aten.detach.default:
            return cls(args[0].make, args[0].shape, args[0])
        args, kwargs = tree_map_only(cls, lambda each: each.make(), (args, kwargs))
        result = op(*args, **kwargs)
        if op.is_view:  # a write through it would be lost
            return tree_map_only(
                Tensor, lambda view: cls(view.contiguous, view.shape, view), result
            )
        return result
