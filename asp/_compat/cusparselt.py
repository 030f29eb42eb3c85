"""torch's private bindings of cuSPARSELt, NVIDIA's library for 2:4 sparse matmuls.

They return garbage for operands that break their rules, so backends/cusparselt.py checks first.
"""

from __future__ import annotations

import torch
from torch import Tensor


def compress(matrix: Tensor) -> Tensor:
    """Return a contiguous 2:4 matrix in cuSPARSELt's own layout, which must never be saved."""
    return torch._cslt_compress(matrix)


def sparse_mm(compressed: Tensor, b: Tensor, bias: Tensor | None, transposes: bool) -> Tensor:
    """Return `compressed @ b` plus the bias of each row, transposed if `transposes` is true."""
    # Every `alg_id` but 0 has been reported to give wrong results.
    return torch._cslt_sparse_mm(compressed, b, bias=bias, transpose_result=transposes, alg_id=0)
