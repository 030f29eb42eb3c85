"""Speeds up a model's dense matmuls on the CPU during calibration, forwards and backwards.

Large float32 linears go through oneDNN, because torch's default, MKL, is slow on AMD processors. If
the processor cannot multiply a 16-bit dtype natively, the operands are converted to float32 for one
matmul at a time, because torch's own kernels for that dtype are up to 50 times slower.
`emulated_floats()` lists the 16-bit dtypes that this processor cannot multiply natively. Under
autocast, attention runs in float32, which is several times as fast as torch's 16-bit CPU kernel.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from asp._compat.library import emulated_floats
from asp._native import is_plain_tensor
from asp.calibration.algebra import MIN_ONEDNN_MULTIPLIES, times_transposed
from asp.graph.matmuls import matmul_operands

_ATTENTION = F.scaled_dot_product_attention
_OTHER_MATMULS = (F.conv1d, F.conv2d, F.conv3d, _ATTENTION, torch.matmul, Tensor.matmul, torch.bmm)
_MIN_ROWS_TO_CONVERT = 16  # With fewer input rows, converting costs more than it saves.


class _Float32Linear(torch.autograd.Function):
    """`x @ weight.T` in float32. It saves the 16-bit weight, so no float32 copy stays alive."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        # `times_transposed(a, b)` is `a @ b.T`, through oneDNN if the operands are large.
        return times_transposed(x.float(), weight.float())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), grad = ctx.saved_tensors, grad.contiguous()
        x_grad = times_transposed(grad, weight.float().T) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return x_grad, None
        # The gradient gets the weight's memory layout, or autograd would copy it into that layout.
        if weight.is_contiguous():
            return x_grad, times_transposed(grad.T, x.float().T)
        return x_grad, times_transposed(x.float().T, grad.T).T


class FastMatmuls(TorchFunctionMode):
    """A context in which every torch call goes through `call_fast`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_fast(func, args, kwargs or {})


def call_fast(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return `func(*args, **kwargs)`, computed in a faster way if it is a slow CPU matmul."""
    if func in (F.linear, torch.addmm) and not kwargs and (dtype := _common_dtype(args)):
        x, weight, bias, _ = matmul_operands(func.__name__, args, {})
        weight = weight if func is F.linear else weight.T
        if _is_worth_replacing(x, weight) and _may_replace():
            y = _Float32Linear.apply(x.flatten(0, -2).contiguous(), weight)
            return (y if bias is None else y + bias).to(dtype).view(*x.shape[:-1], len(weight))
    elif func is _ATTENTION and _is_under_autocast(args) and not is_checkpointed():
        with torch.autocast("cpu", enabled=False):
            return func(*map(_to_float32, args), **{k: _to_float32(v) for k, v in kwargs.items()})
    elif func in _OTHER_MATMULS and "out" not in kwargs:
        dtype = _common_dtype([*args, *kwargs.values()], has_mask=func is _ATTENTION)
        if dtype in emulated_floats() and _may_replace():
            kwargs = {name: _to_float32(value) for name, value in kwargs.items()}
            return func(*map(_to_float32, args), **kwargs).to(dtype)
    return func(*args, **kwargs)


def is_checkpointed() -> bool:
    """Return whether activation checkpointing, or another saved-tensors hook, is active."""
    try:
        # Entering this context raises if such a hook is active.
        with torch.autograd.graph.disable_saved_tensors_hooks("probe"):
            return False
    except RuntimeError:
        return True


def _is_under_autocast(args: Any) -> bool:
    return bool(args) and args[0].is_cpu and torch.is_autocast_enabled("cpu")


def _may_replace() -> bool:
    """Return False under autocast or activation checkpointing, where torch's own op must run."""
    # A checkpointed block runs again in the backward pass, outside `FastMatmuls`, and both runs
    # must save the same tensors.
    return not (torch.is_autocast_enabled("cpu") or is_checkpointed())


def _is_worth_replacing(x: Tensor, weight: Tensor) -> bool:
    """Return whether `_Float32Linear` can compute this linear, and faster than torch would."""
    if weight.dim() != 2 or x.dim() < 2 or x.shape[-1] != weight.shape[1]:
        return False
    if x.dtype in emulated_floats():
        return x.shape[:-1].numel() >= _MIN_ROWS_TO_CONVERT
    return x.dtype is torch.float32 and x.numel() * len(weight) >= MIN_ONEDNN_MULTIPLIES


def _common_dtype(operands: Iterable[object], has_mask: bool = False) -> torch.dtype | None:
    """Return the tensors' dtype if all are ordinary CPU tensors of one dtype, else None.

    An ordinary (plain) tensor is strided, and is not a subclass such as a DTensor.
    With `has_mask`, a boolean tensor is taken for an attention mask and its dtype is ignored.
    """
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    are_ordinary = all(is_plain_tensor(t) and t.is_cpu and not t.is_nested for t in tensors)
    dtypes = {t.dtype for t in tensors if not (has_mask and t.dtype is torch.bool)}
    return dtypes.pop() if are_ordinary and len(dtypes) == 1 else None


def _to_float32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
