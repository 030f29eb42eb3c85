"""The CUDA backend, which calls cuSPARSELt through torch.

    y[tokens, outputs] = cusparselt_mm(compressed[m, k], x.T[k, n]), transposed

torch does not check the following rules, and breaking one gives wrong results, so this module
enforces them. m and k are multiples of 16, and n is a multiple of 8. The matrix is contiguous and
2:4. x is contiguous or an exact transpose. The bias is contiguous and has length m. All pointers
are aligned to 16 bytes.

The weight matrix has m outputs and k inputs, and x has n rows, which are called *tokens*. To *pack*
the weight is to compress it. An *epilogue* is the bias and the activation that follow the matmul.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from asp._compat.library import cusparselt_compress, cusparselt_mm
from asp.backends.backend import Backend, TuningProblem
from asp.backends.matmul import ACTIVATIONS, LINEAR, Epilogue, Geometry
from asp.formats.format import PackedWeight
from asp.masks.checks import satisfies_pattern
from asp.masks.pattern import NM

KERNEL = "sparse 2:4 (cuSPARSELt)"  # The name that `asp.summary` shows.
# The name of the compressed weights' format. It is left out of asp's table of storable formats
# (formats/table.py), because cuSPARSELt's private layout must never be saved or cast.
FORMAT = "cuSPARSELt"
_DTYPES = (torch.float16, torch.bfloat16)  # For float32, the hardware supports 1:2 instead of 2:4.
_WEIGHT_MULTIPLE, _TOKEN_MULTIPLE, _ALIGNMENT = 16, 8, 16
_MIN_WINNING_SIZE = 4096  # By published figures, sparse wins once m, n and k are this large.


@dataclass(frozen=True)
class CuSparseLt(Backend):
    device: torch.device

    # It has no convolutions, and no weight gradient that skips the pruned entries.
    has_convolutions = has_kept_gradient = False
    # Compare each shape's result with dense, as some cuSPARSELt versions have returned wrong ones.
    needs_verification = True
    needs_stable_addresses = True  # CUDA graphs need packed weights to be updated in place.
    saturating_tokens = 16384  # With more tokens than this, the speed-up over dense stops growing.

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
        """Return None unless the matrix is 2:4. With `is_two_four`, the caller vouches for that."""
        # Check for 2:4 along dimension 1. That reads a result back from the GPU, which is
        # impossible while a CUDA graph is being captured.
        if not is_two_four and (self.is_capturing() or not satisfies_pattern(dense, NM(2, 4), 1)):
            return None
        return PackedWeight(FORMAT, (compress(dense),), tuple(dense.shape))

    def run(
        self, x: Tensor, weight: PackedWeight, geometry: Geometry, epilogue: Epilogue
    ) -> Tensor:
        shape, (outputs, inputs) = LINEAR.output_shape(x, weight.shape), weight.shape
        y = multiply(x.reshape(-1, inputs), weight.tensors[0], outputs, epilogue.bias)
        return ACTIVATIONS[epilogue.activation](y).view(shape)

    def run_transposed(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return multiply(x, weight.tensors[0], weight.shape[0], None, True)  # No bias; transposed.

    def density(self, weight: PackedWeight) -> float:
        return 0.5

    def kernel_name(self, format: str) -> str:
        return KERNEL

    def wins_by_heuristic(self, problem: TuningProblem) -> bool:
        """Predict, without timing, whether the sparse kernel beats the dense one."""
        return min(*problem.shape, problem.tokens) >= _MIN_WINNING_SIZE

    def machine(self) -> Hashable:
        """Identify the hardware and the library for which a cached timing is valid."""
        name = torch.cuda.get_device_name(self.device)
        return name, self.device.index, torch.backends.cusparselt.version()

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()


def compress(matrix: Tensor) -> Tensor:
    """Pad a 2:4 matrix, and convert it to cuSPARSELt's compressed layout."""
    matrix = _padded(matrix, _WEIGHT_MULTIPLE, _WEIGHT_MULTIPLE)
    with torch.cuda.device_of(matrix):  # cuSPARSELt uses the current device.
        return cusparselt_compress(_aligned(matrix.contiguous()))


def multiply(
    x: Tensor, compressed: Tensor, outputs: int, bias: Tensor | None, is_transposed: bool = False
) -> Tensor:
    """Compute `x @ matrix.T + bias`, or its transpose, as a contiguous tensor.

    `compressed` is `compress(matrix)`, and `outputs` is the matrix's row count before padding.
    """
    tokens = len(x)
    x = _padded(x, _TOKEN_MULTIPLE, _WEIGHT_MULTIPLE)
    x = _aligned(x if x.stride() in ((x.shape[1], 1), (1, len(x))) else x.contiguous())
    if bias is not None:
        if bias.shape != (outputs,):
            raise ValueError(f"expected a bias of shape [{outputs}], got {list(bias.shape)}.")
        bias = _aligned(_padded(bias.to(x.dtype)[None], 1, _WEIGHT_MULTIPLE)[0].contiguous())
    with torch.cuda.device_of(x):
        y = cusparselt_mm(compressed, x.T, bias, transposes=not is_transposed)
    rows, columns = (outputs, tokens) if is_transposed else (tokens, outputs)
    if y.shape == (rows, columns):
        return y
    return y.new_empty(rows, columns).copy_(y[:rows, :columns])


def _padded(matrix: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    rows, columns = -matrix.shape[0] % row_multiple, -matrix.shape[1] % column_multiple
    return F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


def _aligned(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy of it if its address is not a multiple of 16 bytes."""
    # A storage always starts at an aligned address, so checking the offset is enough. `data_ptr()`
    # is avoided because it clears the copy-on-write mark by which asp detects writes to a weight.
    offset = tensor.storage_offset() * tensor.element_size()
    return tensor.clone() if offset % _ALIGNMENT else tensor
