"""Every call to cuSPARSELt and to the device. torch checks few of the rules that are kept here.

    y[tokens, outputs] = _cslt_sparse_mm(compressed[m, k], x.T[k, n], transpose_result=True)

m and k are padded to multiples of 16 and n to one of 8. The matrix is contiguous and 2:4. x is
contiguous or an exact transpose, the bias contiguous and of length m, and all start on 16 bytes.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

KERNEL = "sparse 2:4 (cuSPARSELt)"
_DTYPES = (torch.float16, torch.bfloat16)  # in float32 it means 1:2
_WEIGHT_MULTIPLE, _TOKEN_MULTIPLE, _ALIGNMENT = 16, 8, 16


def serves(tensor: Tensor) -> bool:
    return tensor.is_cuda


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in _DTYPES:
        return f"no sparse kernel for {dtype} on a GPU: use float16, bfloat16 or autocast"
    if not torch.backends.cusparselt.is_available() or torch.version.hip:
        return "this build of torch has no cuSPARSELt"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"sparse tensor cores need compute capability 8.0, and this GPU has {major}.{minor}"
    return None


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def wait_for(device: torch.device) -> None:
    torch.cuda.synchronize(device)


def compress(matrix: Tensor) -> Tensor:
    """`matrix` must be 2:4. The result's layout is private: never save or cast it."""
    matrix = _padded(matrix, _WEIGHT_MULTIPLE, _WEIGHT_MULTIPLE)
    return torch._cslt_compress(_aligned(matrix.contiguous()))


def multiply(
    x: Tensor, compressed: Tensor, outputs: int, bias: Tensor | None, is_flipped: bool = False
) -> Tensor:
    """`x @ matrix.T + bias`, or its transpose; contiguous either way."""
    tokens = len(x)
    x = _padded(x, _TOKEN_MULTIPLE, _WEIGHT_MULTIPLE)
    x = _aligned(x if x.stride() in ((x.shape[1], 1), (1, len(x))) else x.contiguous())
    if bias is not None:
        if bias.shape != (outputs,):
            raise ValueError(f"expected a bias of shape [{outputs}], got {list(bias.shape)}.")
        bias = _aligned(_padded(bias.to(x.dtype)[None], 1, _WEIGHT_MULTIPLE)[0].contiguous())
    # Other algorithms than the first have given wrong results.
    y = torch._cslt_sparse_mm(compressed, x.T, bias=bias, transpose_result=not is_flipped, alg_id=0)
    rows, columns = (outputs, tokens) if is_flipped else (tokens, outputs)
    if y.shape == (rows, columns):
        return y
    return y.new_empty(rows, columns).copy_(y[:rows, :columns])


def _padded(matrix: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    rows, columns = -matrix.shape[0] % row_multiple, -matrix.shape[1] % column_multiple
    return F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor
