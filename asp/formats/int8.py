"""Weights as codes from -127 to 127, dense or N:M. csrc/core/asp.h draws the layouts.

    weight[row, input] = code / 127 * ranges[row] / 2 ** shifts[input]

A range is its row's largest magnitude, in the weight's dtype. The kernels divide each activation by
2 ** shift before they round it. Without calibration there are no shifts.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from asp import _native
from asp.formats.format import PackedWeight
from asp.formats.panels import (
    BLOCK,
    DTYPES,
    PANEL,
    PanelFormat,
    ceil_div,
    count_pieces,
    matrix_of,
    matrix_shape,
    weight_of,
)

_LARGEST_CODE = 127
_LANE = 4  # bytes of one row in a line
_CHUNK = 1 << 18  # entries at once, so that no temporary is as large as the weight


class Int8(PanelFormat):
    """Every entry. The sparse ones below keep half of each group."""

    name, overload = "dense int8", "dense_int8"
    tensor_names: ClassVar[tuple[str, ...]] = ("ranges", "codes", "shifts")
    block_lines: tuple[int, ...] = (8,)  # of the codes, and of the indices

    def __init__(self) -> None:
        super().__init__()
        self.linear_add, self.linear_pair, self.linear_triple = (
            _native.op(f"packed_linear_{name}", self.overload) for name in ("add", "pair", "triple")
        )

    def pack(
        self, dense: Tensor, kept: Tensor | None = None, shifts: Tensor | None = None
    ) -> PackedWeight | None:
        """`kept` may keep zeros too. `shifts` has one for each input channel."""
        shape, dense = tuple(dense.shape), dense.detach()
        ranges, arrays = dense.new_empty(len(dense)), self._empty_lines(shape, dense.device)
        if shifts is not None:
            shifts = _blocks(shifts.view(1, -1, *[1] * (dense.dim() - 2)).expand(1, *shape[1:]))[0]
        step = PANEL * ceil_div(_CHUNK, PANEL * math.prod(shape[1:]))
        for first in range(0, len(dense), step):
            rows = slice(first, first + step)
            values = _blocks(dense[rows])
            occupied = values.bool() if kept is None else _blocks(kept[rows])
            values = values if shifts is None else values * shifts.to(values.dtype).exp2()
            largest = values.abs().amax(dim=1, keepdim=True)
            codes = (values.float() / largest.masked_fill(largest == 0, 1)).mul_(_LARGEST_CODE)
            if (parts := self._compress(codes.round_().to(torch.int8), occupied)) is None:
                return None
            ranges[rows] = largest[:, 0]
            for array, part in zip(arrays, parts, strict=True):
                part = F.pad(part, (0, 0, 0, -len(part) % PANEL)).unflatten(0, (-1, PANEL))
                panels = _by_row(array, shape)[first // PANEL :][: len(part)]
                panels.copy_(part.unflatten(-1, (-1, _LANE)))
        shifts = arrays[0].new_empty(0) if shifts is None else shifts.to(torch.int8, copy=True)
        return PackedWeight(self.name, (ranges, *arrays, shifts), shape)

    def unpack(self, weight: PackedWeight) -> Tensor:
        rows = torch.arange(weight.shape[0], device=weight.tensors[0].device)
        return weight_of(self.rows(weight, rows), weight.shape)

    def part(self, tensors: Sequence[Tensor], at: int, count: int, rows: int) -> Sequence[Tensor]:
        ranges, *arrays = super().part(tensors[:-1], at, count, rows)
        return [ranges[:rows], *arrays, tensors[-1]]

    def rows(self, weight: PackedWeight, rows: Tensor) -> Tensor:
        """Of the weight as a matrix, looked up as `F.embedding` would."""
        ranges, shifts = weight.tensors[0], weight.tensors[-1]
        scales = F.embedding(rows, ranges.detach()[:, None]).float() / _LARGEST_CODE
        values = self._expand(*_look_up(weight, rows)).float().mul_(scales)
        values = values.div_(shifts.float().exp2()) if shifts.numel() else values
        return values[..., : matrix_shape(weight.shape)[1]].to(ranges.dtype).contiguous()

    def kept(self, weight: PackedWeight) -> Tensor:
        """The entries that it stores for a mask, some of which may have been rounded to zero."""
        rows = torch.arange(weight.shape[0], device=weight.tensors[0].device)
        kept = self._occupied(*_look_up(weight, rows))[:, : matrix_shape(weight.shape)[1]]
        return weight_of(kept.contiguous(), weight.shape)

    def check(self, weight: PackedWeight) -> None:
        ranges, *arrays, shifts = weight.tensors
        outputs, inputs = matrix_shape(weight.shape)
        if not (
            ranges.dtype in DTYPES
            and ranges.shape == (outputs,)
            and [(each.dtype, each.shape) for each in arrays] == self._line_types(weight.shape)
            and shifts.dtype is torch.int8
            and shifts.shape in ((0,), (ceil_div(inputs, BLOCK) * BLOCK,))
        ):
            raise ValueError(f"its int8 tensors belong to no weight of shape {list(weight.shape)}")

    def _line_types(self, shape: Sequence[int]) -> list[tuple[torch.dtype, tuple[int, ...]]]:
        return [
            (dtype, (count_pieces(shape, BLOCK) * lines, PANEL, _LANE))
            for dtype, lines in zip((torch.int8, torch.uint8), self.block_lines, strict=False)
        ]

    def _empty_lines(self, shape: Sequence[int], device: torch.device) -> list[Tensor]:
        types = self._line_types(shape)
        return [torch.empty(size, dtype=dtype, device=device) for dtype, size in types]

    def _compress(self, codes: Tensor, occupied: Tensor) -> Sequence[Tensor] | None:
        return (codes,)

    def _expand(self, *parts: Tensor) -> Tensor:
        return parts[0]

    def _occupied(self, *parts: Tensor) -> Tensor:
        return parts[0].bool()


class _SparseInt8(Int8):
    """A group's places rise, and a slot that it does not need repeats the last one, with code 0.

    In an empty group the first two fall. So the indices hold the mask, whatever the codes are.
    """

    group: int
    place_bits: int

    def _compress(self, codes: Tensor, occupied: Tensor) -> Sequence[Tensor] | None:
        powers = 2.0 ** torch.arange(self.group, dtype=torch.float32, device=codes.device)
        patterns = (occupied.reshape(-1, self.group) * powers).sum(dim=1).long()
        counts, places, is_used = (each[patterns] for each in _slots(self.group))
        if counts.amax() > self.group // 2:
            return None
        kept = codes.reshape(-1, self.group).gather(1, places.long()) * is_used
        lines = places.view(len(codes), -1, 8 // self.place_bits, _LANE).unbind(2)
        indices = functools.reduce(
            torch.bitwise_or, (line << at * self.place_bits for at, line in enumerate(lines))
        )
        return kept.view(len(codes), -1), indices.flatten(1)

    def _expand(self, *parts: Tensor) -> Tensor:
        places = self._places(parts[1])
        return self._scatter(parts[0].unflatten(-1, places.shape[-2:]), places)

    def _occupied(self, *parts: Tensor) -> Tensor:
        places = self._places(parts[1])
        is_used = (places[..., 1:2] >= places[..., :1], places[..., 1:] > places[..., :-1])
        return self._scatter(torch.cat(is_used, dim=-1).to(torch.int8), places).bool()

    def _places(self, indices: Tensor) -> Tensor:
        lanes = indices.unflatten(-1, (-1, _LANE))
        lines = [lanes >> at & self.group - 1 for at in range(0, 8, self.place_bits)]
        return torch.stack(lines, dim=-2).flatten(-3).unflatten(-1, (-1, self.group // 2))

    def _scatter(self, slots: Tensor, places: Tensor) -> Tensor:
        groups = slots.new_zeros(*slots.shape[:-1], self.group)
        return groups.scatter_add_(-1, places.long(), slots).flatten(-2)


class TwoFourInt8(_SparseInt8):
    name, overload = "2:4 int8", "two_four_int8"
    tensor_names = ("ranges", "codes", "indices_2bit", "shifts")
    block_lines, group, place_bits = (4, 1), 4, 2


class EightSixteenInt8(_SparseInt8):
    name, overload = "8:16 int8", "eight_sixteen_int8"
    tensor_names = ("ranges", "codes", "indices_4bit", "shifts")
    block_lines, group, place_bits = (4, 2), 16, 4


def _blocks(rows: Tensor) -> Tensor:
    matrix = matrix_of(rows)
    return F.pad(matrix, (0, -matrix.shape[1] % BLOCK))


def _by_row(lines: Tensor, shape: Sequence[int]) -> Tensor:
    """[panel, row, line, lane]"""
    return lines.unflatten(0, (ceil_div(shape[0], PANEL), -1)).transpose(1, 2)


def _look_up(weight: PackedWeight, rows: Tensor) -> list[Tensor]:
    arrays = (_by_row(each, weight.shape) for each in weight.tensors[1:-1])
    return [each[rows // PANEL, rows % PANEL].flatten(-2) for each in arrays]


@functools.cache
def _slots(group: int) -> tuple[Tensor, Tensor, Tensor]:
    """By a group's bitmask: how many it keeps, each slot's place, and whether that is used."""
    with torch.device("cpu"):
        bits = torch.arange(1 << group)[:, None] >> torch.arange(group) & 1
        counts, slots = bits.sum(dim=1, keepdim=True), torch.arange(group // 2)
    rising = bits.argsort(dim=1, descending=True, stable=True)
    places = rising.gather(1, slots.minimum(counts - 1).clamp(min=0))
    places[0, 0] = 1
    return counts[:, 0].to(torch.uint8), places.to(torch.uint8), slots < counts
