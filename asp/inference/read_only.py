"""A lazy, read-only tensor. It is what `layer.weight` returns for a packed layer.

A *packed* layer stores its weight only in a compact form. The dense weight is rebuilt each time
that it is read, so a write to it would be lost. Writes therefore raise an error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from asp._compat.library import written_arguments
from asp._compat.tensors import tree_leaves, tree_map_only, without_storage
from asp.ops.library import define_composite

READ_ONLY_MESSAGE = "a packed weight cannot be changed. Call asp.unpack(model) first."

# While a model is traced, `layer.weight` returns the result of this op instead of a `ReadOnly`.
# `asp.compile` finds the op in Dynamo's graph, and raises if its result is written to. It is a
# CompositeImplicitAutograd op, so AOTAutograd later decomposes it into `torch.clone`.
read_only = define_composite("read_only(Tensor weight) -> Tensor", torch.clone)


class ReadOnly(Tensor):
    """A tensor without storage, which calls `make` whenever its values are read.

    `make` returns the dense tensor. `like` supplies the dtype and the device.
    """

    make: Callable[[], Tensor]

    @staticmethod
    def __new__(cls, make: Callable[[], Tensor], shape: Sequence[int], like: Tensor) -> ReadOnly:
        tensor: ReadOnly = without_storage(cls, shape, like)
        tensor.make = make
        return tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise RuntimeError(READ_ONLY_MESSAGE)
        super().__setattr__(name, value)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        written = tree_leaves(list(written_arguments(op, args, kwargs)))
        if any(isinstance(tensor, cls) for tensor in written):
            raise RuntimeError(READ_ONLY_MESSAGE)
        if op is torch.ops.aten.detach.default:
            return cls(args[0].make, args[0].shape, args[0])
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.make(), (args, kwargs))
        result = op(*args, **kwargs)
        if op.is_view:  # A write through the view would be lost, so the view is read-only too.
            # The bound method `x.contiguous` serves as the new tensor's `make`.
            return tree_map_only(Tensor, lambda x: cls(x.contiguous, x.shape, x), result)
        return result
