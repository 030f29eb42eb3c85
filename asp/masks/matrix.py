"""A weight of any layout as an [out, in] matrix, a bounded number of rows at a time.

A convolution's matrix has the input channels of one tap side by side, then those of the next
tap. Each tap is padded with zeros to whole groups, so no group straddles two taps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

# A CPU chunk should stay in cache; an accelerator needs enough work to hide its launches.
_CPU_CHUNK = 1 << 18
_ACCELERATOR_CHUNK = 1 << 23


def input_last(weight: Tensor, input_dim: int) -> Iterator[Tensor]:
    """Views [out, *taps, in]: one, or one per matrix of a stack such as [experts, out, in]."""
    if input_dim > 1:
        for member in weight:
            yield from input_last(member, input_dim - 1)
    else:
        yield weight.movedim(input_dim, -1)


def row_chunks(weight: Tensor, input_dim: int, multiple: int = 1) -> Iterator[Tensor]:
    """Views [rows, *taps, in] that cover `weight`, cut at multiples of `multiple` rows."""
    if weight.numel() == 0:
        return
    budget = _CPU_CHUNK if weight.device.type == "cpu" else _ACCELERATOR_CHUNK
    for view in input_last(weight, input_dim):
        rows = max(1, budget // (math.prod(view.shape[1:]) * multiple)) * multiple
        yield from view.split(rows)


def to_matrix(chunk: Tensor, m: int = 1) -> Tensor:
    padding = -chunk.shape[-1] % m
    return (F.pad(chunk, (0, padding)) if padding else chunk).flatten(1)


def write_matrix(chunk: Tensor, matrix: Tensor) -> None:
    """Undo `to_matrix` into `chunk`."""
    chunk.copy_(matrix.reshape(*chunk.shape[:-1], -1)[..., : chunk.shape[-1]])


def to_tiles(matrix: Tensor, m: int) -> Tensor:
    """[row in tile, column in tile, tile]: with tiles last, every op on them vectorises."""
    padding = -matrix.shape[0] % m
    if padding:
        matrix = F.pad(matrix, (0, 0, 0, padding))
    return matrix.reshape(-1, m, matrix.shape[1] // m, m).permute(1, 3, 0, 2).reshape(m, m, -1)


def from_tiles(tiles: Tensor, shape: tuple[int, ...]) -> Tensor:
    m, (rows, columns) = tiles.shape[0], shape
    return tiles.reshape(m, m, -1, columns // m).permute(2, 0, 3, 1).reshape(-1, columns)[:rows]
