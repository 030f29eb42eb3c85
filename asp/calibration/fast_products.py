"""Run a model's float32 products on the CPU by `times_transposed`, forwards and backwards."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from asp._native import has_memory
from asp.calibration.algebra import FEWEST_ONEDNN_MULTIPLIES, times_transposed


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return times_transposed(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), grad = ctx.saved_tensors, grad.contiguous()
        of_x = times_transposed(grad, weight.T) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return of_x, None
        if weight.is_contiguous():  # a gradient in another layout would be copied
            return of_x, times_transposed(grad.T, x.T)
        return of_x, times_transposed(x.T, grad.T).T


class FastProducts(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return call_fast(function, args, kwargs or {})


def call_fast(function: Any, args: Any, kwargs: Any) -> Any:
    if function in (F.linear, torch.addmm) and not kwargs and all(map(_is_plain, args)):
        operands: Any = [*args, None] if function is F.linear else [args[1], args[2].T, args[0]]
        x, weight, bias = operands[:3]
        fits = weight.dim() == 2 and x.dim() > 1 and x.shape[-1] == weight.shape[1]
        gains = fits and x.numel() * len(weight) >= FEWEST_ONEDNN_MULTIPLIES
        if gains and not (torch.is_autocast_enabled("cpu") or is_checkpointed()):
            y = _Product.apply(x.flatten(0, -2).contiguous(), weight)
            return (y if bias is None else y + bias).view(*x.shape[:-1], len(weight))
    return function(*args, **kwargs)


def is_checkpointed() -> bool:
    """Its second run, in the backward pass, is outside this mode and must save the same tensors."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("probe"):
            return False
    except RuntimeError:
        return True


def _is_plain(operand: Tensor | None) -> bool:
    return operand is None or (
        has_memory(operand)
        and operand.is_cpu
        and operand.dtype is torch.float32
        and not operand.is_nested
    )
