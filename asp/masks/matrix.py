"""Presents a weight of any layout as an [out, in] matrix, one chunk of rows at a time.

`input_dim` is the dimension of the weight that its matmul sums over. A "chunk" is a view of some of
the weight's rows.

A "tap" is one position of a convolution's kernel. A row of a convolution's matrix has all input
channels of the first tap, then all those of the second, and so on. Each tap's channels are padded
with zeros to a multiple of m, so that no n:m group spans two taps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

# Entries per chunk. On a CPU a chunk should fit in the cache. An accelerator needs enough work to
# hide the cost of launching kernels.
_CPU_CHUNK = 1 << 18
_ACCELERATOR_CHUNK = 1 << 23


def input_last(weight: Tensor, input_dim: int) -> Iterator[Tensor]:
    """Yield the weight as a view [out, *taps, in].

    If `input_dim` is above 1, the weight stacks the matrices of a mixture-of-experts layer along
    dim 0, and there is one view for each expert.
    """
    if input_dim > 1:
        for expert in weight:
            yield from input_last(expert, input_dim - 1)
    else:
        yield weight.movedim(input_dim, -1)


def row_chunks(weight: Tensor, input_dim: int, multiple: int = 1) -> Iterator[Tensor]:
    """Yield views [rows, *taps, in] that cover `weight`, split at multiples of `multiple` rows."""
    if weight.numel() == 0:
        return
    budget = _CPU_CHUNK if weight.device.type == "cpu" else _ACCELERATOR_CHUNK
    for view in input_last(weight, input_dim):
        rows = max(1, budget // (math.prod(view.shape[1:]) * multiple)) * multiple
        yield from view.split(rows)


def to_matrix(chunk: Tensor, m: int = 1) -> Tensor:
    """Flatten [rows, *taps, in] to a matrix, padding each tap's channels to a multiple of `m`."""
    padding = -chunk.shape[-1] % m
    return (F.pad(chunk, (0, padding)) if padding else chunk).flatten(1)


def write_matrix(chunk: Tensor, matrix: Tensor) -> None:
    """Copy `matrix`, which has the layout that `to_matrix` returns, into `chunk`."""
    chunk.copy_(matrix.reshape(*chunk.shape[:-1], -1)[..., : chunk.shape[-1]])


def to_tiles(matrix: Tensor, m: int) -> Tensor:
    """Cut a matrix into m×m tiles, as [row in tile, column in tile, tile]. Rows are zero-padded.

    The tile index comes last so that ops vectorise across tiles.
    """
    if padding := -matrix.shape[0] % m:
        matrix = F.pad(matrix, (0, 0, 0, padding))
    return matrix.reshape(-1, m, matrix.shape[1] // m, m).permute(1, 3, 0, 2).reshape(m, m, -1)


def from_tiles(tiles: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undo `to_tiles`, for a matrix of the given shape."""
    m, (rows, columns) = tiles.shape[0], shape
    return tiles.reshape(m, m, -1, columns // m).permute(2, 0, 3, 1).reshape(-1, columns)[:rows]
