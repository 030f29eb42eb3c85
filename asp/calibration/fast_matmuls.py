"""Run a model's products on the CPU the fastest way, forwards and backwards.

Linears go by `times_transposed`. 16-bit operands that the processor cannot multiply are widened to
float32 for one product at a time, as torch's own kernels for them are up to 50 times slower.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from asp._compat.library import emulated_floats
from asp._native import has_memory
from asp.calibration.algebra import FEWEST_ONEDNN_MULTIPLIES, times_transposed

_LINEARS = (F.linear, torch.addmm)
_OTHER_PRODUCTS = (
    *(F.conv1d, F.conv2d, F.conv3d, F.scaled_dot_product_attention),
    *(torch.matmul, Tensor.matmul, torch.bmm),
)
_FEWEST_WIDENED_ROWS = 16  # with fewer, widening the weight costs more than the product


class _Product(torch.autograd.Function):
    """It saves the weight as it is, so that no model is ever held whole in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return times_transposed(x.float(), weight.float())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), grad = ctx.saved_tensors, grad.contiguous()
        of_x = times_transposed(grad, weight.float().T) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return of_x, None
        if weight.is_contiguous():  # a gradient in another layout would be copied
            return of_x, times_transposed(grad.T, x.float().T)
        return of_x, times_transposed(x.float().T, grad.T).T


class FastProducts(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return call_fast(function, args, kwargs or {})


def call_fast(function: Any, args: Any, kwargs: Any) -> Any:
    if function in _LINEARS and not kwargs and (dtype := _shared_dtype(args)):
        operands: Any = [*args, None] if function is F.linear else [args[1], args[2].T, args[0]]
        x, weight, bias = operands[:3]
        if _gains(x, weight) and _may_replace():
            y = _Product.apply(x.flatten(0, -2).contiguous(), weight)
            return (y if bias is None else y + bias).to(dtype).view(*x.shape[:-1], len(weight))
    elif function in _OTHER_PRODUCTS and "out" not in kwargs:
        operands = [*args, *kwargs.values()]
        is_attention = function is F.scaled_dot_product_attention
        dtype = _shared_dtype(operands, has_mask=is_attention)
        if dtype in emulated_floats() and _may_replace():
            named = {name: _widened(each) for name, each in kwargs.items()}
            return function(*map(_widened, args), **named).to(dtype)
    return function(*args, **kwargs)


def is_checkpointed() -> bool:
    """Its second run, in the backward pass, is outside this mode and must save the same tensors."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("probe"):
            return False
    except RuntimeError:
        return True


def _may_replace() -> bool:
    return not (torch.is_autocast_enabled("cpu") or is_checkpointed())


def _gains(x: Tensor, weight: Tensor) -> bool:
    if weight.dim() != 2 or x.dim() < 2 or x.shape[-1] != weight.shape[1]:
        return False
    if x.dtype in emulated_floats():
        return x.shape[:-1].numel() >= _FEWEST_WIDENED_ROWS
    return x.dtype is torch.float32 and x.numel() * len(weight) >= FEWEST_ONEDNN_MULTIPLIES


def _shared_dtype(operands: Any, has_mask: bool = False) -> torch.dtype | None:
    """That of the tensors, if it is one and all are plain and on the CPU."""
    tensors = [each for each in operands if isinstance(each, Tensor)]
    is_plain = all(has_memory(each) and each.is_cpu and not each.is_nested for each in tensors)
    dtypes = {each.dtype for each in tensors if not (has_mask and each.dtype is torch.bool)}
    return dtypes.pop() if is_plain and len(dtypes) == 1 else None


def _widened(operand: Any) -> Any:
    is_float = isinstance(operand, Tensor) and operand.is_floating_point()
    return operand.float() if is_float else operand
