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


def has_aliases(tensor: Tensor) -> bool:
    """Whether another tensor, or a NumPy array, uses its storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # `tensor`, and `storage` itself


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
