"""Applies the best transposable 2:4 mask on a GPU, by launching a Triton kernel.

That mask keeps 2 entries in each row and column of every 4x4 tile, with the largest sum of
magnitudes. Triton is imported on first use, and may be absent.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import warnings

import torch
from torch import Tensor

TILES_PER_PROGRAM = 128  # The 4x4 tiles that each instance of the kernel handles.
_has_failed = False  # After one failure, Triton is not tried again.


@functools.cache
def is_available() -> bool:
    return importlib.util.find_spec("triton") is not None


def masked_if_possible(matrix: Tensor) -> Tensor | None:
    """Like `masked`, but return None if Triton is missing or lacks the C compiler it needs."""
    global _has_failed
    if _has_failed or not is_available():
        return None
    try:
        return masked(matrix)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A failed build can raise many kinds of error.
        _has_failed = True
        warnings.warn(
            f"Triton failed, so masks are chosen by torch's slower ops instead: {error}",
            stacklevel=2,
        )
        return None


def masked(matrix: Tensor) -> Tensor:
    """Return a copy of a contiguous matrix, with zeros where its best mask prunes."""
    from asp.backends.triton_mask_kernel import keep_best

    rows, columns = matrix.shape
    result = matrix.new_empty(rows, columns)
    tiles = -(-rows // 4) * -(-columns // 4)
    with torch.cuda.device(matrix.device) if matrix.is_cuda else contextlib.nullcontext():
        keep_best[(-(-tiles // TILES_PER_PROGRAM),)](
            matrix, result, rows, columns, TILES=TILES_PER_PROGRAM
        )
    return result
