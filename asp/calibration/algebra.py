"""The matrix work that the solvers share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from asp._compat.library import onednn_linear

_LEAST_SHARE = 0.1  # of the usual input, so that a nearly dead one gets no huge weights
FEWEST_ONEDNN_MULTIPLIES = 1 << 24


class Singular(ArithmeticError):
    pass


def times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`. torch sends float32 to MKL, which on AMD is far slower than oneDNN."""
    if (
        left.is_cpu
        and left.dtype is torch.float32
        and left.numel() * len(right) >= FEWEST_ONEDNN_MULTIPLIES
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkl.is_available()
    ):
        return onednn_linear(left, right)
    return left @ right.T


def shifted(matrix: Tensor, shift: float | Tensor) -> Tensor:
    result = matrix.clone()
    result.diagonal().add_(shift)
    return result


def cholesky(matrix: Tensor) -> Tensor:
    factor, failure = torch.linalg.cholesky_ex(matrix)
    if failure:
        raise Singular
    return factor  # type: ignore[no-any-return]


def damped_diagonal(hessian: Tensor, damping: float) -> Tensor:
    """What to add to it. A share of its mean would swamp all but a few outlying inputs."""
    squares = hessian.diagonal()
    return damping * (squares + _LEAST_SHARE * squares[squares > 0].median())


def solved(hessian: Tensor, shift: Tensor, right: Tensor) -> Tensor:
    """`right @ inverse(hessian + shift)`"""
    return torch.cholesky_solve(right.T, cholesky(shifted(hessian, shift))).T


def eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Of a symmetric matrix, whose memory then holds the vectors as rows."""
    values = matrix.new_empty(len(matrix))
    try:
        torch.linalg.eigh(matrix.T, out=(values, matrix.T))
    except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
        raise Singular from error
    if not values[0] > 0:
        raise Singular
    return values, matrix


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
