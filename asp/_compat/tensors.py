"""What torch knows about a tensor's writes and its storage, and tensors without a storage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = [
    "TorchDispatchMode",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

# True from `mark` until the next write to the storage, by any route that asks for its address.
is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def mark(tensor: Tensor) -> bool:
    """Make the storage copy-on-write. With the clone dropped, nothing is ever copied or moved.

    False for memory that torch's allocator does not own.
    """
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def write_count(tensor: Tensor) -> int:
    """Autograd's counter. It misses `.data` and fused optimizers; inference tensors have none."""
    return -1 if tensor.is_inference() else tensor._version  # type: ignore[return-value]


def alias_count(tensor: Tensor) -> int:
    """How many other tensors use its storage. A NumPy array holds one."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 2  # `tensor`, and `storage` itself


def has_aliases(tensor: Tensor) -> bool:
    return alias_count(tensor) > 0


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that a view was taken from."""
    return tensor._base


def native_references(tensor: Tensor) -> int:
    """How often C++ refers to this tensor: from its views, DLPack capsules and saved inputs."""
    if tensor._use_count() == 1 or not (tensor.requires_grad and tensor.is_leaf):  # type: ignore[attr-defined]
        return tensor._use_count() - 1  # type: ignore[attr-defined, no-any-return]
    # A leaf's gradient accumulator refers to it only while a graph holds the accumulator. Making
    # a view ensures that there is one, so that it can be left out of the count.
    with torch.inference_mode(False), torch.enable_grad():
        view = tensor.view_as(tensor)
    return tensor._use_count() - 2 - (view.grad_fn is not None)  # type: ignore[attr-defined, no-any-return]


def without_storage(cls: type[Any], shape: Sequence[int], like: Tensor) -> Any:
    """An instance of a subclass whose `__torch_dispatch__` supplies the values."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


def quantized_dtype(tensor: Tensor) -> torch.dtype | None:
    """What a subclass such as torchao's really holds, while it poses as floats."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    inner = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return quantized_dtype(inner) or (inner.dtype if inner.dtype != tensor.dtype else None)


def without_subclass_functions() -> Any:
    """A context in which tensor subclasses' `__torch_function__` is not called."""
    return torch._C.DisableTorchFunctionSubclass()
