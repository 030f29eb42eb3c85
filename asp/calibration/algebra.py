"""Linear algebra that calibration and the pruning solvers share.

A *Hessian* here is XᵀX, where the rows of X are a layer's calibration inputs. *Damping* adds to its
diagonal, so that it can be inverted.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from asp._compat.library import emulated_floats, onednn_linear

MIN_ONEDNN_MULTIPLIES = 1 << 24  # For a smaller matmul, calling oneDNN costs more than it saves.
_MIN_BFLOAT16_SIZE = 256  # For a matrix with a shorter side, converting costs what it saves.
# `damped` also adds `damping` times this fraction of the median diagonal entry. Without that, an
# input that is nearly always zero would be hardly damped, and a solver that refits the layer would
# give it huge weights.
_DAMPING_FLOOR = 0.1


# What the factorisations raise if a matrix is not positive definite. More damping may help.
LinAlgError: type[RuntimeError] = torch.linalg.LinAlgError  # type: ignore[attr-defined]


def times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`, using oneDNN where torch would use MKL, which is slow on AMD."""
    is_large = left.numel() * len(right) >= MIN_ONEDNN_MULTIPLIES
    has_both = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
    if is_large and has_both and left.is_cpu and left.dtype is torch.float32:
        return onednn_linear(left, right)
    return left @ right.T


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device has instructions that multiply matrices in bfloat16."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.bfloat16 not in emulated_floats()


def fast_dtype(matrix: Tensor, exact: torch.dtype) -> torch.dtype:
    """Return bfloat16 if this matrix multiplies faster in it than in float32, or else `exact`."""
    is_worthwhile = exact is torch.float32 and min(matrix.shape) >= _MIN_BFLOAT16_SIZE
    return torch.bfloat16 if is_worthwhile and has_bfloat16(matrix.device) else exact


def mixed_precision(device: torch.device, enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Return a context for bfloat16 autocast, or one that does nothing unless `enabled`."""
    if not enabled:
        return contextlib.nullcontext()
    return torch.autocast(device.type, torch.bfloat16)


def add_to_diagonal(matrix: Tensor, amount: float | Tensor) -> Tensor:
    """Return a copy of `matrix` with `amount` added to its diagonal."""
    result = matrix.clone()
    result.diagonal().add_(amount)
    return result


def damped(hessian: Tensor, damping: float) -> Tensor:
    """Return a copy of the Hessian with each diagonal entry raised by `damping` times itself.

    The usual damping adds a fraction of the mean diagonal entry. A few outlier inputs dominate that
    mean, so the added amount would swamp the entries of all the other inputs.
    """
    diagonal = hessian.diagonal()
    floor = _DAMPING_FLOOR * diagonal[diagonal > 0].median()
    return add_to_diagonal(hessian, damping * (diagonal + floor))


def times_damped_inverse(left: Tensor, hessian: Tensor, damping: float) -> Tensor:
    """Return `left @ inverse(damped(hessian, damping))`."""
    return torch.cholesky_solve(left.T, torch.linalg.cholesky(damped(hessian, damping))).T


def eigh_in_place(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return a positive definite matrix's eigenvalues, and its eigenvectors as rows.

    The eigenvectors overwrite `matrix`, which saves a copy of it.
    """
    eigenvalues = matrix.new_empty(len(matrix))
    torch.linalg.eigh(matrix.T, out=(eigenvalues, matrix.T))
    if not eigenvalues[0] > 0:
        raise LinAlgError("the matrix is not positive definite")
    return eigenvalues, matrix


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast, and the TF32 and bfloat16 shortcuts of float32 matmuls, temporarily."""
    device_type = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
    with contextlib.ExitStack() as stack, torch.autocast(device_type, enabled=False):
        for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            if backend.fp32_precision in ("tf32", "bf16"):
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield
