"""`x @ weight.T + bias` on the sparse kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asp import _native
from asp.kernels.choice import TRIAL, Contender, packed_if_chosen
from asp.kernels.cuda import cusparselt
from asp.kernels.cuda import linear as cuda_linear
from asp.kernels.epilogue import ACTIVATIONS, activation_code, per_output
from asp.kernels.gradients import input_gradient, kept_gradient
from asp.kernels.library import ANY_DEVICE, define_composite, define_kernel
from asp.kernels.packing import DTYPES, Packed


def multiply(
    x: Tensor, packed: Packed, bias: Tensor | None = None, activation: str = "none"
) -> Tensor:
    if x.dtype is not packed.dtype or not x.is_cpu:
        raise ValueError(
            f"expected a {packed.dtype} input on the CPU, got {x.dtype} on {x.device}."
        )
    tokens, shape = _cached_sizes(x.shape, packed.dtype, packed.shape, packed.dtype)
    return _launch(x, packed, bias, activation, tokens, x.new_empty(shape))


def _sizes(
    x: Sequence[int], dtype: torch.dtype, weight: Sequence[int], weight_dtype: torch.dtype
) -> tuple[int, tuple[int, ...]]:
    """The token count and the output's shape, for operands that fit each other."""
    if dtype not in DTYPES or weight_dtype not in (dtype, torch.float32):
        raise ValueError(
            "expected an input in float32, bfloat16 or float16, and a weight in the same dtype "
            f"or in float32, got {dtype} and {weight_dtype}."
        )
    if len(weight) != 2 or not x or x[-1] != weight[1]:
        raise ValueError(f"an input of shape {list(x)} does not fit the weight {list(weight)}.")
    return math.prod(x[:-1]), (*x[:-1], weight[0])


# Decoding makes hundreds of calls a token, each with the interpreter pushed out of the cache.
_cached_sizes = functools.lru_cache(maxsize=256)(_sizes)


def _launch(
    x: Tensor, packed: Packed, bias: Tensor | None, activation: str, tokens: int, y: Tensor
) -> Tensor:
    x = x.contiguous()
    if bias is not None:
        bias = per_output(bias, packed.shape[0], "bias")
    if tokens:
        _native.extension.linear(
            *packed.words,
            x.data_ptr(),
            y.data_ptr(),
            0,
            0 if bias is None else bias.data_ptr(),
            0,
            activation_code(activation),
            tokens,
            torch.get_num_threads(),
        )
    return y


class _Linear:
    def contenders(self, weight: Tensor, dtype: torch.dtype, tokens: int) -> Sequence[Contender]:
        x = torch.ones(tokens, weight.shape[1], dtype=dtype, device="cpu")
        return [
            lambda each: fused_linear(x, each, None, "none", TRIAL),
            lambda each: F.linear(x, each if each.dtype is dtype else each.to(dtype)),
        ]


LINEAR = _Linear()


def _kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    how: str,
    owner: Tensor | None = None,
) -> Tensor:
    dtype, weight_shape = x.dtype, weight.shape
    tokens, shape = _cached_sizes(x.shape, dtype, weight_shape, weight.dtype)
    is_empty = not tokens or 0 in weight_shape
    if cusparselt.serves(weight) and not is_empty:
        y = cuda_linear.multiply(x.reshape(tokens, -1), weight, bias, how, owner)
        return ACTIVATIONS[activation](y).view(shape)
    if not is_empty and x.is_cpu and weight.is_cpu and _native.extension is not None:
        packed = packed_if_chosen(LINEAR, weight, owner, dtype, tokens, how)
        if packed is not None:
            return _launch(x, packed, bias, activation, tokens, x.new_empty(shape))
    y = F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    return ACTIVATIONS[activation](y).contiguous()


def multiply_into(
    x: Tensor,
    weight: Tensor,
    owner: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str,
    how: str,
    out: Tensor,
) -> None:
    """The op below for Inductor's code, which has checked the operands and made `out`."""
    entries = out.numel()
    if entries and x.numel() and not cusparselt.serves(weight) and out.is_contiguous():
        tokens = entries // weight.shape[0]
        packed = packed_if_chosen(LINEAR, weight, owner, x.dtype, tokens, how)
        if packed is not None:
            _launch(x, packed, bias, activation, tokens, out)
            return
    out.copy_(_kernel(x, weight, bias, activation, how, owner))


def _fake(x: Tensor, weight: Tensor, *options: Any) -> Tensor:
    return x.new_empty(_sizes(x.shape, x.dtype, weight.shape, weight.dtype)[1])


# A float32 weight is cast to the input's dtype, as autocast does. `owner` is as in `Record`.
fused_linear = define_kernel(
    "fused_linear(Tensor x, Tensor weight, Tensor? bias, str activation, "
    "str how, Tensor? owner=None) -> Tensor",
    _kernel,
    _fake,
    ANY_DEVICE,
)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
        ctx.how, owner, ctx.is_weight_grad_sparse = options
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, owner)
        return fused_linear(x, weight, bias, "none", ctx.how, owner)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, owner = ctx.saved_tensors
        tokens = grad.numel() // grad.shape[-1]
        rows = grad.reshape(tokens, grad.shape[-1])
        of_x = of_weight = None
        if ctx.needs_input_grad[0]:
            of_x = input_gradient(rows, weight, [], ctx.how, owner)
            of_x = of_x.view(*grad.shape[:-1], weight.shape[1])
        if x is not None:
            x = x.reshape(tokens, x.shape[-1])
            is_sparse = ctx.is_weight_grad_sparse
            of_weight = kept_gradient(rows, x, weight, [], ctx.how) if is_sparse else rows.T @ x
        return of_x, of_weight, rows.sum(dim=0) if ctx.needs_input_grad[2] else None, *[None] * 3


linear = define_composite(
    "linear(Tensor x, Tensor weight, Tensor? bias, "
    "str how, Tensor? owner, bool sparse_weight_grad) -> Tensor",
    _Differentiable.apply,
)
