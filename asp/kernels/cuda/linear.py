"""Products with a pruned weight on a GPU."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from asp.kernels import choice, records
from asp.kernels.contest import Contest, settle
from asp.kernels.cuda import cusparselt
from asp.kernels.cuda.weights import TRANSPOSABLE, refresh
from asp.kernels.packing import TWO_FOUR, Layout
from asp.kernels.records import DENSE, Run

_NOT_TRANSPOSABLE = Run(DENSE, "the weight's transpose is not 2:4: prune with MASK_2D_BEST")


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, how: str, owner: Tensor | None
) -> Tensor:
    """`x @ weight.T + bias`, for a matrix `x`."""
    known = refresh(weight, owner)
    y, run = _settle(x, weight, bias, how, known.format is not None, known.copies.get(x.dtype))
    records.record_of(weight).note(run)
    return y


def multiply_transposed(
    grad: Tensor, weight: Tensor, how: str, owner: Tensor | None
) -> tuple[Tensor, Run]:
    """`grad @ weight`. The transpose is compressed on each call, so no copy of it is held."""
    if refresh(weight, owner).format != TRANSPOSABLE:
        return grad @ weight.to(grad.dtype), _NOT_TRANSPOSABLE
    return _settle(grad, weight.T, None, how, True, None)


@torch.no_grad()
def trial(weight: Tensor, dtype: torch.dtype, tokens: int, how: str) -> Run:
    """What `multiply` would choose for a weight that is 2:4."""
    if how != choice.FORCED and choice.is_too_small(weight.numel(), tokens):
        return choice.TOO_SMALL
    generator = torch.Generator(weight.device).manual_seed(0)
    x = torch.randn(tokens, weight.shape[1], generator=generator, dtype=dtype, device=weight.device)
    try:
        copy = None if how == choice.TRAINING else cusparselt.compress(weight.to(dtype))
    except RuntimeError:
        copy = None  # the contest meets the same error, and gives it as the reason
    return _settle(x, weight, None, how, True, copy)[1]


def _settle(
    x: Tensor, weight: Tensor, bias: Tensor | None, how: str, is_sparse: bool, copy: Tensor | None
) -> tuple[Tensor, Run]:
    def sparse() -> Tensor:
        compressed = cusparselt.compress(weight.to(x.dtype)) if copy is None else copy
        return cusparselt.multiply(x, compressed, len(weight), bias)

    def dense() -> Tensor:
        return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

    if not is_sparse or x.device != weight.device:
        return dense(), choice.NOT_SPARSE
    name, layout = ("linear", copy is None, bias is None), Layout(TWO_FOUR, x.dtype, 0.5)
    return settle(Contest(name, weight.shape, layout, len(x), sparse, dense), weight, how)
