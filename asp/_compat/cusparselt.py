"""torch's cuSPARSELt calls. They check almost nothing: backends/cusparselt.py keeps their rules."""

from __future__ import annotations

import torch
from torch import Tensor


def compress(matrix: Tensor) -> Tensor:
    return torch._cslt_compress(matrix)


def sparse_mm(compressed: Tensor, b: Tensor, bias: Tensor | None, transposes: bool) -> Tensor:
    # Other algorithms than the first have given wrong results.
    return torch._cslt_sparse_mm(compressed, b, bias=bias, transpose_result=transposes, alg_id=0)
