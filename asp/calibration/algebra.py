"""The matrix work that the solvers share."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from asp._compat.library import onednn_linear

_ROWS_AT_ONCE = 4096
_STRIPE = 512
_FEWEST_ONEDNN_MULTIPLIES = 1 << 24


class Singular(ArithmeticError):
    pass


def times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`. torch sends float32 to MKL, which on AMD is far slower than oneDNN."""
    if (
        left.is_cpu
        and left.dtype is torch.float32
        and left.numel() * len(right) >= _FEWEST_ONEDNN_MULTIPLIES
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkl.is_available()
    ):
        return onednn_linear(left, right)
    return left @ right.T


def second_moments(inputs: Iterable[Tensor], dtype: torch.dtype, is_full: bool) -> Tensor | None:
    """The sum of `x.T @ x` over the rows of `inputs`, or only its diagonal. None without rows."""
    total = None
    for rows in _regrouped(inputs):
        columns = rows.to(dtype).T.contiguous()
        size = len(columns)
        if total is None:
            total = columns.new_zeros((size, size) if is_full else size)
        if not is_full:
            total += columns.square().sum(dim=1)
            continue
        for start in range(0, size, _STRIPE):  # the upper half is enough
            stripe = slice(start, start + _STRIPE)
            total[stripe, start:] += times_transposed(columns[stripe], columns[start:])
    if total is not None and is_full:
        total = total.triu_().add_(total.triu(1).T)
    return total


def _regrouped(inputs: Iterable[Tensor]) -> Iterator[Tensor]:
    held: list[Tensor] = []
    count = 0
    for part in (part for rows in inputs for part in rows.split(_ROWS_AT_ONCE) if len(part)):
        held.append(part)
        count += len(part)
        if count >= _ROWS_AT_ONCE:
            yield torch.cat(held)
            held, count = [], 0
    if held:
        yield torch.cat(held)


def shifted(matrix: Tensor, shift: float | Tensor) -> Tensor:
    result = matrix.clone()
    result.diagonal().add_(shift)
    return result


def cholesky(matrix: Tensor) -> Tensor:
    factor, failure = torch.linalg.cholesky_ex(matrix)
    if failure:
        raise Singular
    return factor  # type: ignore[no-any-return]


def inverse(matrix: Tensor) -> Tensor:
    """Of a positive definite matrix, by halves, so that nearly all the work is large products."""
    if len(matrix) <= _STRIPE:
        return torch.cholesky_inverse(cholesky(matrix)).contiguous()
    half = math.ceil(len(matrix) / 2)
    first, below = inverse(matrix[:half, :half]), matrix[half:, :half].contiguous()
    solved = times_transposed(below, first)
    second = inverse(matrix[half:, half:] - times_transposed(solved, below))
    solved = solved.T.contiguous()
    corner = times_transposed(solved, second)
    top = torch.cat([first + times_transposed(corner, solved), -corner], dim=1)
    return torch.cat([top, torch.cat([-corner.T, second], dim=1)])


@contextlib.contextmanager
def exact(device: torch.device) -> Iterator[None]:
    """Without autocast and TF32."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    lowered = {
        each: each.fp32_precision for each in backends if each.fp32_precision in ("tf32", "bf16")
    }
    can_cast = torch.amp.is_autocast_available(device.type)
    try:
        for backend in lowered:
            backend.fp32_precision = "ieee"
        with torch.autocast(device.type if can_cast else "cpu", enabled=False):
            yield
    finally:
        for backend, precision in lowered.items():
            backend.fp32_precision = precision
