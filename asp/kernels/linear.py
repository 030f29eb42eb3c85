"""`x @ weight.T + bias` on the sparse kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asp import _native
from asp.kernels.choice import TRIAL, Contender, packed_if_chosen
from asp.kernels.epilogue import ACTIVATIONS, activation_code, address, per_output
from asp.kernels.library import define_composite, define_kernel
from asp.kernels.packing import DTYPES, Packed


def multiply(
    x: Tensor, packed: Packed, bias: Tensor | None = None, activation: str = "none"
) -> Tensor:
    """The kernel itself: validates, then hands over the pointers."""
    outputs, inputs = packed.shape
    shape = x.shape
    if not shape or shape[-1] != inputs or x.dtype is not packed.dtype or not x.is_cpu:
        raise ValueError(
            f"expected a {packed.dtype} input of shape [..., {inputs}] on the CPU, "
            f"got {x.dtype} {list(shape)} on {x.device}."
        )
    x, bias = x.contiguous(), per_output(bias, outputs, "bias")
    y = x.new_empty((*shape[:-1], outputs))
    tokens = x.numel() // inputs
    if tokens:
        _native.extension.linear(
            *packed.words,
            x.data_ptr(),
            y.data_ptr(),
            0,
            address(bias),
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
    _check(x, weight)
    size = x.numel()
    if size and weight.numel() and _native.extension is not None:
        packed = packed_if_chosen(LINEAR, weight, owner, x.dtype, size // weight.shape[1], how)
        if packed is not None:
            return multiply(x, packed, bias, activation)
    y = F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    return ACTIVATIONS[activation](y).contiguous()


def _fake(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    how: str,
    owner: Tensor | None = None,
) -> Tensor:
    _check(x, weight)
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _check(x: Tensor, weight: Tensor) -> None:
    if x.dtype not in DTYPES or weight.dtype not in (x.dtype, torch.float32):
        raise ValueError(
            "expected an input in float32, bfloat16 or float16, and a weight in the same dtype "
            f"or in float32, got {x.dtype} and {weight.dtype}."
        )
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"an input of shape {list(x.shape)} does not fit the weight {list(weight.shape)}."
        )


# A float32 weight is cast to the input's dtype, as autocast does. `owner` is as in `Record`.
fused_linear = define_kernel(
    "fused_linear(Tensor x, Tensor weight, Tensor? bias, str activation, "
    "str how, Tensor? owner=None) -> Tensor",
    _kernel,
    _fake,
)


class _WithDenseGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, how: str, owner: Tensor | None
    ) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        return fused_linear(x, weight, bias, "none", how, owner)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        tokens = grad.numel() // grad.shape[-1]
        rows = grad.reshape(tokens, grad.shape[-1])
        return (
            None if weight is None else grad @ weight.to(grad.dtype),
            None if x is None else rows.T @ x.reshape(tokens, x.shape[-1]),
            rows.sum(dim=0) if ctx.needs_input_grad[2] else None,
            None,
            None,
        )


linear = define_composite(
    "linear(Tensor x, Tensor weight, Tensor? bias, str how, Tensor? owner) -> Tensor",
    _WithDenseGradients.apply,
)
