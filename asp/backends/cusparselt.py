"""The CUDA backend. torch checks few of the rules that are kept here.

    y[tokens, outputs] = sparse_mm(compressed[m, k], x.T[k, n]), transposed

m and k are padded to multiples of 16 and n to one of 8. The matrix is contiguous and 2:4. x is
contiguous or an exact transpose, the bias contiguous and of length m, and all start on 16 bytes.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from asp._compat import cusparselt as calls
from asp.backends.backend import Backend, Problem
from asp.backends.matmul import ACTIVATIONS, LINEAR, Epilogue, Geometry
from asp.formats.format import PackedWeight
from asp.masks.checks import holds
from asp.masks.pattern import NM

KERNEL = "sparse 2:4 (cuSPARSELt)"
FORMAT = "cuSPARSELt"  # not in the table: its layout is private, and must never be saved or cast
_DTYPES = (torch.float16, torch.bfloat16)  # in float32 it means 1:2
_WEIGHT_MULTIPLE, _TOKEN_MULTIPLE, _ALIGNMENT = 16, 8, 16
_WINS_FROM = 4096  # in every dimension, by published figures


@dataclass(frozen=True)
class CuSparseLt(Backend):
    device: torch.device

    has_convolutions = has_kept_gradient = False
    needs_checking = replays_addresses = True  # it has given wrong results; CUDA graphs
    saturating_tokens = 16384

    def unsupported_reason(self, dtype: torch.dtype) -> str | None:
        if dtype not in _DTYPES:
            return f"no sparse kernel for {dtype} on a GPU: use float16, bfloat16 or autocast"
        if not torch.backends.cusparselt.is_available() or torch.version.hip:
            return "this build of torch has no cuSPARSELt"
        major, minor = torch.cuda.get_device_capability(self.device)
        if major < 8:
            return (
                f"sparse tensor cores need compute capability 8.0, and this GPU has {major}.{minor}"
            )
        return None

    def pack(self, dense: Tensor, is_two_four: bool = False) -> PackedWeight | None:
        if is_two_four or (not self.is_capturing() and holds(dense, NM(2, 4), input_dim=1)):
            return PackedWeight(FORMAT, (compress(dense),), tuple(dense.shape))
        return None

    def run(
        self, x: Tensor, weight: PackedWeight, geometry: Geometry, epilogue: Epilogue
    ) -> Tensor:
        shape, (outputs, inputs) = LINEAR.output_shape(x, weight.shape), weight.shape
        y = multiply(x.reshape(-1, inputs), weight.tensors[0], outputs, epilogue.bias)
        return ACTIVATIONS[epilogue.activation](y).view(shape)

    def run_flipped(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return multiply(x, weight.tensors[0], weight.shape[0], None, True)

    def density(self, weight: PackedWeight) -> float:
        return 0.5

    def kernel_name(self, format: str) -> str:
        return KERNEL

    def wins_by_rule(self, problem: Problem) -> bool:
        return min(*problem.shape, problem.tokens) >= _WINS_FROM

    def machine(self) -> Hashable:
        name = torch.cuda.get_device_name(self.device)
        return name, self.device.index, torch.backends.cusparselt.version()

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()


def compress(matrix: Tensor) -> Tensor:
    matrix = _padded(matrix, _WEIGHT_MULTIPLE, _WEIGHT_MULTIPLE)
    with torch.cuda.device_of(matrix):  # the library plans for the current device
        return calls.compress(_aligned(matrix.contiguous()))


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
    with torch.cuda.device_of(x):
        y = calls.sparse_mm(compressed, x.T, bias, transposes=not is_flipped)
    rows, columns = (outputs, tokens) if is_flipped else (tokens, outputs)
    if y.shape == (rows, columns):
        return y
    return y.new_empty(rows, columns).copy_(y[:rows, :columns])


def _padded(matrix: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    rows, columns = -matrix.shape[0] % row_multiple, -matrix.shape[1] % column_multiple
    return F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


def _aligned(tensor: Tensor) -> Tensor:
    # By the offset, as `data_ptr()` would count as a write. torch's allocator aligns a storage.
    offset = tensor.storage_offset() * tensor.element_size()
    return tensor.clone() if offset % _ALIGNMENT else tensor
