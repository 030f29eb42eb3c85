"""Weights in the kernels' layout, which cpu/problem.h draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from asp import _native
from asp.masks.checks import calculate_density
from asp.masks.matrix import to_matrix, write_matrix
from asp.model.versions import version_of

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
TWO_FOUR, GENERAL = "2:4", "general"

PANEL, BLOCK, BLOCK_LINES, SLAB = 16, 32, 16, 64
_GROUP = 4
# The 2:4 layout multiplies two entries a group, zero or not, so 1:4 runs faster as general.
_SPARSEST_TWO_FOUR = 0.3
_SAMPLED_ROWS = 8
_found_sound = WeakIdKeyDictionary()


class Layout(NamedTuple):
    """What a kernel's speed depends on, beside the shapes."""

    format: str
    dtype: torch.dtype
    density: float


class Packed:
    """A weight [outputs, channels, *taps]. `tensors` are values, indices[, counts, starts]."""

    def __init__(self, shape: Sequence[int], tensors: Sequence[Tensor]) -> None:
        self.shape, self.tensors = tuple(shape), tuple(tensors)
        self.dtype = tensors[0].dtype
        self.format = TWO_FOUR if len(tensors) == 2 else GENERAL
        addresses = [*(tensor.data_ptr() for tensor in tensors), 0, 0][:4]
        # The fields of `Packed` in cpu/problem.h.
        self.words = (self.format == GENERAL, DTYPES[self.dtype], *matrix_shape(shape), *addresses)

    @property
    def density(self) -> float:
        """The share of a dense product's multiplies that remain, padding included."""
        outputs, inputs = matrix_shape(self.shape)
        return self.tensors[0].numel() / (outputs * inputs)

    @property
    def layout(self) -> Layout:
        return Layout(self.format, self.dtype, round(self.density, 1))

    def unpack(self) -> Tensor:
        matrix = torch.zeros(matrix_shape(self.shape), dtype=self.dtype, device="cpu")
        _native.extension.unpack(*self.words, *_dense_words(matrix))
        return weight_of(matrix, self.shape)


def matrix_of(weight: Tensor) -> Tensor:
    return weight if weight.dim() == 2 else to_matrix(weight.movedim(1, -1), _GROUP)


def weight_of(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    if len(shape) == 2:
        return matrix
    weight = matrix.new_empty(shape)
    write_matrix(weight.movedim(1, -1), matrix)
    return weight


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    if len(shape) == 2:
        return shape[0], shape[1]
    return shape[0], _ceil_div(shape[1], _GROUP) * _GROUP * torch.Size(shape[2:]).numel()


def pack(weight: Tensor, densest: float = 1.0) -> Packed | None:
    """None for a weight that is not 2:4, and has a larger share of non-zeros than `densest`."""
    if not _native.is_plain_cpu(weight) or weight.dtype not in DTYPES or weight.numel() == 0:
        raise ValueError(f"cannot pack {weight.dtype} {list(weight.shape)} on {weight.device}.")
    weight = weight.detach()
    matrix = matrix_of(weight)
    sample = weight[:: _ceil_div(len(weight), _SAMPLED_ROWS)]
    if calculate_density(sample) >= _SPARSEST_TWO_FOUR:
        packed = pack_two_four(weight.shape, matrix)
        if packed is not None:
            return packed
    return _pack_general(weight.shape, matrix) if calculate_density(weight) <= densest else None


def checked(shape: Sequence[int], tensors: Sequence[Tensor]) -> Packed:
    """Packed tensors that have been out of asp's hands, and could steer a kernel anywhere."""
    if _native.missing is not None:
        raise RuntimeError(f"a packed weight cannot be read: {_native.missing}.")
    values = tensors[0]
    if values.dtype not in DTYPES or not values.is_cpu:
        raise ValueError(
            "packed weights run on the CPU in float32, bfloat16 or float16, but these are "
            f"{values.dtype} on {values.device}. Convert it back, or call asp.unpack(model)."
        )
    outputs, inputs = matrix_shape(shape)
    is_general = len(tensors) != 2
    pieces = _ceil_div(outputs, PANEL) * _ceil_div(inputs, SLAB if is_general else BLOCK)
    lines = values.numel() // PANEL if is_general else pieces * BLOCK_LINES
    expected: list[tuple[torch.dtype, tuple[int, ...]]] = [(values.dtype, (lines, PANEL))]
    if is_general:
        expected += [(torch.uint8, (lines, PANEL)), (torch.uint8, (pieces, PANEL))]
        expected += [(torch.int64, (pieces + 1,))]
    else:
        expected += [(torch.int32, (pieces, PANEL))]
    found = [(each.dtype, each.shape) for each in tensors if each.is_cpu and each.is_contiguous()]
    if found != expected or min(shape) < 1 or (is_general and not _points_inside(*tensors[1:])):
        raise ValueError(
            f"the packed tensors are damaged, or belong to no weight of shape {list(shape)}."
        )
    return Packed(shape, tensors)


def _points_inside(indices: Tensor, counts: Tensor, starts: Tensor) -> bool:
    """Reads every index, so a verdict stands until one of the tensors is written to."""
    stamp = [(each.data_ptr(), version_of(each)) for each in (indices, counts, starts)]
    if _found_sound.get(starts) == stamp:
        return True
    lines = starts.diff()
    is_sound = (
        starts[0] == 0
        and starts[-1] == len(indices)
        and (starts >= 0).all()
        and ((counts.amax(dim=1) <= lines) & (lines <= SLAB)).all()
        and (len(indices) == 0 or indices.amax() < SLAB)
    )
    if is_sound:
        _found_sound[starts] = stamp
    return bool(is_sound)


def empty_two_four(shape: Sequence[int], dtype: torch.dtype) -> Packed:
    outputs, inputs = matrix_shape(shape)
    blocks = _ceil_div(outputs, PANEL) * _ceil_div(inputs, BLOCK)
    values = torch.empty(blocks * BLOCK_LINES, PANEL, dtype=dtype, device="cpu")
    return Packed(shape, [values, values.new_empty(blocks, PANEL, dtype=torch.int32)])


def pack_two_four(shape: Sequence[int], matrix: Tensor) -> Packed | None:
    packed = empty_two_four(shape, matrix.dtype)
    return packed if _native.extension.pack(*packed.words, *_dense_words(matrix)) else None


def _pack_general(shape: Sequence[int], matrix: Tensor) -> Packed:
    panels, slabs = _ceil_div(matrix.shape[0], PANEL), _ceil_div(matrix.shape[1], SLAB)
    counts = matrix.new_empty(panels * slabs, PANEL, dtype=torch.uint8)
    starts = matrix.new_empty(panels * slabs + 1, dtype=torch.int64)

    def with_lines(lines: int) -> Packed:
        values, indices = matrix.new_empty(lines, PANEL), counts.new_empty(lines, PANEL)
        return Packed(shape, [values, indices, counts, starts])

    _native.extension.count_general(*with_lines(0).words, *_dense_words(matrix))
    packed = with_lines(int(starts[-1]))
    _native.extension.pack(*packed.words, *_dense_words(matrix))
    return packed


def _dense_words(matrix: Tensor) -> tuple[int, ...]:
    return (matrix.data_ptr(), *matrix.stride(), torch.get_num_threads())


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
