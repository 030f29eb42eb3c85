"""The int8 storage formats of a weight, dense or N:M. csrc/core/formats.h has layout diagrams.

    weight[row, input] = codes[row, input] / 127 * scales[row] / 2 ** shifts[input]

`codes` are the quantized values, from -127 to 127. A row's scale is its largest magnitude, in the
weight's dtype. `shifts` are SmoothQuant-style smoothing exponents: the kernels divide each
activation by 2 ** shift before they quantize it. That tensor is empty for a weight without them.

The inputs are padded to whole *blocks* of BLOCK (32), and the rows to whole *panels* of PANEL (16).
An N:M format stores only the kept codes, and their *indices* within each group of M inputs. Codes
and indices are *paneled*: they have the shape [lines, PANEL, LANE], where a *line* holds LANE (4)
consecutive bytes of each row of one panel. A convolution's *matrix* has one row for each filter.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from asp.formats import panels
from asp.formats.format import PackedWeight
from asp.formats.nm_indices import LANE, NMIndices
from asp.formats.panels import BLOCK, PANEL, ceil_div, matrix_shape
from asp.formats.quantized import QuantizedFormat, all_rows
from asp.formats.rounding import UnbiasedRounding
from asp.masks.pattern import NM

_MAX_VALUE = 127
_CHUNK_ENTRIES = 1 << 18  # Quantizing in chunks keeps the temporary tensors small.


class Int8(QuantizedFormat):
    """One int8 format. `overload` names its ops in `torch.ops.asp`. No `pattern` means dense."""

    # The kernels can also add a residual, and can run two or three linears that share an input.
    fusions = (panels.RESIDUAL, panels.PAIR, panels.TRIPLE)
    needs_channels_last = True  # Its convolution would have to copy an input in another layout.

    def __init__(self, overload: str, pattern: NM | None = None) -> None:
        super().__init__(overload, bits=8, pattern=pattern)
        self._indices = None if pattern is None else NMIndices(pattern)
        # The dtype and the lines per block of each tensor that is laid out in panels.
        self._paneled = {"codes": (torch.int8, BLOCK // LANE)}
        if self._indices is not None:
            lines, bits = BLOCK // LANE * self._indices.n // self._indices.m, self._indices.bits
            self._paneled["codes"] = torch.int8, lines
            self._paneled[f"indices_{bits}bit"] = torch.uint8, lines * bits // 8
        self.tensor_names = ("scales", *self._paneled, "shifts")

    def pack(
        self,
        dense: Tensor,
        kept: Tensor | None = None,
        smoothing: Tensor | None = None,
        moments: tuple[Tensor, Tensor] | None = None,
    ) -> PackedWeight | None:
        # `kept` is the boolean mask, by default `dense != 0`. `smoothing` has the shift of each
        # input channel, and `moments` its mean and variance. The result is None if the mask does
        # not have this format's pattern.
        shape, dense = tuple(dense.shape), dense.detach()
        scales = dense.new_empty(len(dense))
        paneled = [dense.new_empty(size, dtype=dtype) for dtype, size in self._layouts(shape)]
        shifts = dense.new_empty(0, dtype=torch.int8)
        if smoothing is not None:
            shifts = _per_input(smoothing, shape).to(torch.int8, copy=True)
        rounding: Callable[[Tensor], Tensor] = torch.round
        if moments is not None:
            means, variances = (_per_input(moment, shape) for moment in moments)
            divisors = 1 if smoothing is None else shifts.float().exp2()
            rounding = UnbiasedRounding(means / divisors, variances / divisors**2)
        rows_per_chunk = PANEL * ceil_div(_CHUNK_ENTRIES, PANEL * math.prod(shape[1:]))
        for first in range(0, len(dense), rows_per_chunk):
            rows = slice(first, first + rows_per_chunk)
            values = _padded_matrix(dense[rows])
            mask = values.bool() if kept is None else _padded_matrix(kept[rows])
            if smoothing is not None:
                values = values * shifts.to(values.dtype).exp2()
            largest = values.abs().amax(dim=1, keepdim=True)
            scaled = (values.float() / largest.masked_fill(largest == 0, 1)).mul_(_MAX_VALUE)
            codes = rounding(scaled).to(torch.int8)
            chunks = (codes,) if self._indices is None else self._indices.compress(codes, mask)
            if chunks is None:
                return None
            scales[rows] = largest[:, 0]
            for tensor, chunk in zip(paneled, chunks, strict=True):
                chunk = F.pad(chunk, (0, 0, 0, -len(chunk) % PANEL)).unflatten(0, (-1, PANEL))
                destination = _by_row(tensor, shape)[first // PANEL :][: len(chunk)]
                destination.copy_(chunk.unflatten(-1, (-1, LANE)))
        return PackedWeight(self.name, (scales, *paneled, shifts), shape)

    def expert(
        self, tensors: Sequence[Tensor], index: int, experts: int, outputs: int
    ) -> Sequence[Tensor]:
        """Slice out expert `index` of a stacked MoE weight. All experts share the shifts."""
        scales, *paneled = super().expert(tensors[:-1], index, experts, outputs)
        return [scales[:outputs], *paneled, tensors[-1]]

    def rows(self, weight: PackedWeight, row_indices: Tensor) -> Tensor:
        """Dequantize the given rows of the weight's matrix."""
        scales, shifts = weight.tensors[0], weight.tensors[-1]
        steps = F.embedding(row_indices, scales.detach()[:, None]).float() / _MAX_VALUE
        stored = _stored_rows(weight, row_indices)
        codes = stored[0] if self._indices is None else self._indices.expand(*stored)
        values = codes.float().mul_(steps)
        values = values.div_(shifts.float().exp2()) if shifts.numel() else values
        return values[..., : matrix_shape(weight.shape)[1]].to(scales.dtype).contiguous()

    def kept(self, weight: PackedWeight) -> Tensor:
        # The result is True at the unpruned entries. For the dense format, those are the non-zeros.
        stored = _stored_rows(weight, all_rows(weight))
        kept = stored[0].bool() if self._indices is None else self._indices.kept(stored[1])
        return panels.weight_of(kept[:, : matrix_shape(weight.shape)[1]].contiguous(), weight.shape)

    def check(self, weight: PackedWeight) -> None:
        scales, *paneled, shifts = weight.tensors
        outputs, inputs = matrix_shape(weight.shape)
        if not (
            scales.dtype in panels.DTYPES
            and scales.shape == (outputs,)
            and [(tensor.dtype, tensor.shape) for tensor in paneled] == self._layouts(weight.shape)
            and shifts.dtype is torch.int8
            and shifts.shape in ((0,), (ceil_div(inputs, BLOCK) * BLOCK,))
        ):
            raise ValueError(f"its int8 tensors belong to no weight of shape {list(weight.shape)}")

    def _layouts(self, shape: Sequence[int]) -> list[tuple[torch.dtype, tuple[int, ...]]]:
        """The dtypes and shapes of the values and the indices of a weight of this shape."""
        # A tile is one panel of rows by one block of inputs.
        blocks = panels.count_tiles(shape, BLOCK)
        return [(dtype, (blocks * lines, PANEL, LANE)) for dtype, lines in self._paneled.values()]


def _padded_matrix(rows: Tensor) -> Tensor:
    """Flatten rows of a weight to a matrix, and pad its inputs to whole blocks."""
    matrix = panels.matrix_of(rows)
    return F.pad(matrix, (0, -matrix.shape[1] % BLOCK))


def _per_input(per_channel: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeat each channel's value for every kernel position of a convolution, and pad the row."""
    return _padded_matrix(per_channel.view(1, -1, *[1] * (len(shape) - 2)).expand(1, *shape[1:]))[0]


def _by_row(lines: Tensor, shape: Sequence[int]) -> Tensor:
    """View the values or the indices as [panel, row in the panel, line, byte in the line]."""
    return lines.unflatten(0, (ceil_div(shape[0], PANEL), -1)).transpose(1, 2)


def _stored_rows(weight: PackedWeight, row_indices: Tensor) -> list[Tensor]:
    """Gather the values of some rows and, for a sparse format, their index bytes."""
    paneled = (_by_row(tensor, weight.shape) for tensor in weight.tensors[1:-1])
    return [tensor[row_indices // PANEL, row_indices % PANEL].flatten(-2) for tensor in paneled]
