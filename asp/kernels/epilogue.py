"""What the kernels can apply to a product before they store it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# In the order of `Activation` in cpu/problem.h.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}


def activation_code(name: str) -> int:
    code = _CODES.get(name)
    if code is None:
        raise ValueError(f"unknown activation {name!r}. Choose one of {', '.join(_CODES)}.")
    return code


def per_output(vector: Tensor | None, outputs: int, name: str) -> Tensor | None:
    """A bias or scale as the kernels read it."""
    if vector is None:
        return None
    if vector.shape != (outputs,) or not vector.is_cpu:
        raise ValueError(
            f"expected a {name} of shape [{outputs}] on the CPU, "
            f"got {list(vector.shape)} on {vector.device}."
        )
    return (vector if vector.dtype is torch.float32 else vector.float()).contiguous()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
