"""Private tensor APIs of torch: write tracking, reference counts, subclasses and pytrees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# The rest of asp imports these private names from here.
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: F401
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten  # noqa: F401

# `is_marked(tensor)` says whether the storage is copy-on-write. That is true from `mark`, below,
# until anything asks for a writable address of the storage.
is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def mark(tensor: Tensor) -> bool:
    """Mark the storage as copy-on-write, so that `is_marked` reveals the next write.

    The mark comes from making a lazy clone. That clone is dropped at once, so the next write has no
    data to copy, and the storage keeps its address. Returns False if the storage cannot be marked,
    because torch's allocator does not own the memory.
    """
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def write_count(tensor: Tensor) -> int:
    """Return autograd's version counter, or -1 for an inference tensor, which has none.

    The counter misses writes through `.data`, and those of fused optimizers.
    """
    return -1 if tensor.is_inference() else tensor._version  # type: ignore[return-value]


def alias_count(tensor: Tensor) -> int:
    """Return how many other tensors use this tensor's storage. A NumPy array counts as one."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 2  # Leave out `tensor` and `storage`.


def has_aliases(tensor: Tensor) -> bool:
    return alias_count(tensor) > 0


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this view was taken from, or None if it is not a view."""
    return tensor._base


def native_references(tensor: Tensor) -> int:
    """Count the C++ references to the tensor, from views, DLPack capsules and autograd graphs."""
    # One reference always belongs to the tensor's Python object, and is not counted.
    if tensor._use_count() == 1 or not (tensor.requires_grad and tensor.is_leaf):  # type: ignore[attr-defined]
        return tensor._use_count() - 1  # type: ignore[attr-defined, no-any-return]
    # A leaf's gradient accumulator refers to the leaf, but exists only while some graph uses it.
    # Making a view guarantees that the accumulator exists, so its reference can be subtracted.
    with torch.inference_mode(False), torch.enable_grad():
        view = tensor.view_as(tensor)
    # Subtract the references from the Python object, from `view`, and from the accumulator.
    return tensor._use_count() - 2 - (view.grad_fn is not None)  # type: ignore[attr-defined, no-any-return]


def without_storage(cls: type[Any], shape: Sequence[int], like: Tensor) -> Any:
    """Return a `cls` tensor that has no memory. Its `__torch_dispatch__` supplies values."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


def quantized_dtype(tensor: Tensor) -> torch.dtype | None:
    """Return the real dtype inside a quantized subclass such as torchao's, or else None."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    # The first inner tensor that the subclass lists is taken to hold its values.
    inner = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return quantized_dtype(inner) or (inner.dtype if inner.dtype != tensor.dtype else None)


def without_subclass_functions() -> Any:
    """Return a context in which tensor subclasses' `__torch_function__` is not called."""
    return torch._C.DisableTorchFunctionSubclass()
