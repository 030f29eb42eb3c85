"""The base class of the formats that round a weight's values to small integers.

    weight[row, input] = integer[row, input] / max_integer * scales[row] / 2 ** shifts[input]

A row's scale is its largest magnitude, in the weight's dtype. `shifts` are SmoothQuant-style
smoothing exponents: the kernels divide each activation by 2 ** shift before they quantize it. That
tensor is empty for a weight without them. A subclass decides how the integers are chosen and
stored. csrc/core/formats.h has layout diagrams.

The inputs are padded to whole *blocks* of BLOCK (32), and the rows to whole *panels* of PANEL (16).
An N:M format keeps N of every M consecutive inputs, and stores only those values, with their
*indices* within each group of M. All tensors between the scales and the shifts are *paneled*: they
have the shape [lines, PANEL, ...], where a *line* holds the next few bytes of each row of one
panel. A convolution's *matrix* has one row for each filter.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asp.formats import panels
from asp.formats.format import PackedWeight
from asp.formats.nm_indices import LANE, NMIndices
from asp.formats.panels import BLOCK, PANEL, PanelFormat, ceil_div, matrix_shape
from asp.masks.checks import satisfies_pattern
from asp.masks.pattern import NM

# It takes some rows of a matrix, scaled to ±max_integer, and their mask. It returns what the format
# stores for those rows: one matrix for each paneled tensor.
Encoder = Callable[[Tensor, Tensor], Sequence[Tensor]]


class Paneled(NamedTuple):
    """The layout of one paneled tensor."""

    dtype: torch.dtype
    lines: int  # For each block of a panel.
    row_shape: tuple[int, ...] = (LANE,)  # The shape of what one line holds of one row.


class QuantizedFormat(PanelFormat):
    """A format with `bits` bits for each value, and an N:M `pattern`, or None if it is dense.

    `overload` is the overload name of the format's ops in `torch.ops.asp`.
    """

    # The kernels can also add a residual, and can run two or three linears that share an input.
    fusions = (panels.RESIDUAL, panels.PAIR, panels.TRIPLE)
    needs_channels_last = True  # Its convolution would have to copy an input in another layout.
    number_format: str
    bits: int
    max_integer: int
    needs_hessian = False  # Whether it is too coarse to be used without calibration data.
    chunk_entries = 1 << 18  # Quantizing in chunks keeps the temporary tensors small.

    def __init__(self, overload: str, pattern: NM | None = None) -> None:
        super().__init__(overload)
        self.pattern, self.is_sparse = pattern, pattern is not None
        self.number_format = f"int{self.bits}"
        prefix = "dense" if pattern is None else f"{pattern.n}:{pattern.m}"
        self.name = f"{prefix} {self.number_format}"
        self._indices = None if pattern is None else NMIndices(pattern)
        lines = BLOCK // LANE if pattern is None else BLOCK // LANE * pattern.n // pattern.m
        index_layout = {}
        if self._indices is not None:
            bits = self._indices.bits
            index_layout[f"indices_{bits}bit"] = Paneled(torch.uint8, lines * bits // 8)
        self._paneled = self._layout(lines, index_layout)
        self.tensor_names = ("scales", *self._paneled, "shifts")

    @abc.abstractmethod
    def _layout(self, lines: int, indices: dict[str, Paneled]) -> dict[str, Paneled]:
        """Return the paneled tensors by name: the values, then any `indices`, then any others.

        A row of a block has `lines` times LANE (4) values.
        """

    @abc.abstractmethod
    def _encoder(
        self, inputs: int, moments: tuple[Tensor, Tensor] | None, hessian: Tensor | None
    ) -> Encoder:
        """Prepare to round rows of this length. The statistics are those of the smoothed inputs."""

    @abc.abstractmethod
    def _integers(self, stored: Sequence[Tensor]) -> Tensor:
        """Return the dense rows of integers, given what an `Encoder` returned for them."""

    @property
    def bits_per_weight(self) -> float:
        """The bits for each dense entry, not counting the rows' scales, the shifts or padding."""
        sizes = (each.lines * math.prod(each.row_shape) for each in self._paneled.values())
        return 8 * sum(sizes) / BLOCK

    def holds(self, kept: Tensor) -> bool:
        """Return whether a weight with this mask, or with these non-zeros, fits the pattern."""
        if self.pattern is None:
            return True
        return satisfies_pattern(panels.matrix_of(kept), self.pattern, input_dim=1)

    def pack(
        self,
        dense: Tensor,
        kept: Tensor | None = None,
        smoothing: Tensor | None = None,
        moments: tuple[Tensor, Tensor] | None = None,
        hessian: Tensor | None = None,
    ) -> PackedWeight | None:
        """Quantize a weight, or return None if it does not have the format's pattern.

        Args:
            dense: The weight, with its pruned entries set to zero.
            kept: The weight's boolean mask, by default `dense != 0`. A kept entry may be zero.
            smoothing: An exponent for each input channel. The channel's weights are multiplied
                by 2 ** exponent, and the kernels divide its activations by the same factor.
            moments: The mean and the variance of each input channel. With them, 8-bit values are
                rounded up or down so that their errors cancel for the mean input.
            hessian: The positive definite XᵀX of the inputs X of the weight's matrix. With it,
                4-bit values are rounded so that their errors cancel for such inputs.
        """
        shape, dense = tuple(dense.shape), dense.detach()
        if not self.holds(dense if kept is None else kept):
            return None
        scales = dense.new_empty(len(dense))
        paneled = [dense.new_empty(size, dtype=dtype) for dtype, size in self._sizes(shape)]
        shifts = dense.new_empty(0, dtype=torch.int8)
        if moments is not None:
            moments = _per_input(moments[0], shape), _per_input(moments[1], shape)
        if smoothing is not None:
            shifts = _per_input(smoothing, shape).to(torch.int8, copy=True)
            factors = shifts.float().exp2()
            if moments is not None:
                moments = moments[0] / factors, moments[1] / factors**2
            if hessian is not None:
                hessian = (hessian / factors[: len(hessian)]).div_(factors[: len(hessian), None])
        encode = self._encoder(ceil_div(matrix_shape(shape)[1], BLOCK) * BLOCK, moments, hessian)
        rows_per_chunk = PANEL * ceil_div(self.chunk_entries, PANEL * math.prod(shape[1:]))
        for first in range(0, len(dense), rows_per_chunk):
            rows = slice(first, first + rows_per_chunk)
            values = _padded_matrix(dense[rows])
            mask = values.bool() if kept is None else _padded_matrix(kept[rows])
            if smoothing is not None:
                values = values * shifts.to(values.dtype).exp2()
            largest = values.abs().amax(dim=1, keepdim=True)
            scales[rows] = largest[:, 0]
            scaled = (values.float() / largest.masked_fill(largest == 0, 1)).mul_(self.max_integer)
            for tensor, chunk in zip(paneled, encode(scaled, mask), strict=True):
                chunk = F.pad(chunk, (0, 0, 0, -len(chunk) % PANEL)).unflatten(0, (-1, PANEL))
                destination = _by_row(tensor, shape)[first // PANEL :][: len(chunk)]
                destination.copy_(chunk.reshape(destination.shape))
        return PackedWeight(self.name, (scales, *paneled, shifts), shape)

    def expert(
        self, tensors: Sequence[Tensor], index: int, experts: int, outputs: int
    ) -> Sequence[Tensor]:
        """Slice out expert `index` of a stacked MoE weight. All experts share the shifts."""
        scales, *paneled = super().expert(tensors[:-1], index, experts, outputs)
        return [scales[:outputs], *paneled, tensors[-1]]

    def stack(self, experts: Sequence[PackedWeight]) -> PackedWeight:
        """Join weights that have the same shifts. All but the last must fill whole panels."""
        *parts, shifts = zip(*(expert.tensors for expert in experts), strict=True)
        shape = sum(expert.shape[0] for expert in experts), *experts[0].shape[1:]
        return PackedWeight(self.name, (*map(torch.cat, parts), shifts[0]), shape)

    def rows(self, weight: PackedWeight, row_indices: Tensor) -> Tensor:
        """Dequantize some rows of the weight's matrix, as an embedding lookup needs."""
        scales, shifts = weight.tensors[0], weight.tensors[-1]
        steps = F.embedding(row_indices, scales.detach()[:, None]).float() / self.max_integer
        values = self._integers(_stored_rows(weight, row_indices)).float().mul_(steps)
        values = values.div_(shifts.float().exp2()) if shifts.numel() else values
        return values[..., : matrix_shape(weight.shape)[1]].to(scales.dtype).contiguous()

    def unpack(self, weight: PackedWeight) -> Tensor:
        # `weight_of` restores a convolution's shape from the matrix [outputs, inputs].
        return panels.weight_of(self.rows(weight, _all_rows(weight)), weight.shape)

    def kept(self, weight: PackedWeight) -> Tensor:
        # The result is True at the unpruned entries. For a dense format, those are the non-zeros.
        stored, indices = _stored_rows(weight, _all_rows(weight)), self._indices
        kept = self._integers(stored).bool() if indices is None else indices.kept(stored[1])
        return panels.weight_of(kept[:, : matrix_shape(weight.shape)[1]].contiguous(), weight.shape)

    def check(self, weight: PackedWeight) -> None:
        scales, *paneled, shifts = weight.tensors
        outputs, inputs = matrix_shape(weight.shape)
        if not (
            scales.dtype in panels.DTYPES
            and scales.shape == (outputs,)
            and [(tensor.dtype, tensor.shape) for tensor in paneled] == self._sizes(weight.shape)
            and shifts.dtype is torch.int8
            and shifts.shape in ((0,), (ceil_div(inputs, BLOCK) * BLOCK,))
        ):
            raise ValueError(
                f"its {self.number_format} tensors belong to no weight of shape "
                f"{list(weight.shape)}"
            )

    def _sizes(self, shape: Sequence[int]) -> list[tuple[torch.dtype, tuple[int, ...]]]:
        """The dtypes and shapes of the paneled tensors of a weight of this shape."""
        # A tile is one panel of rows by one block of inputs.
        blocks, layouts = panels.count_tiles(shape, BLOCK), self._paneled.values()
        return [(dtype, (blocks * lines, PANEL, *row_shape)) for dtype, lines, row_shape in layouts]


def _all_rows(weight: PackedWeight) -> Tensor:
    return torch.arange(weight.shape[0], device=weight.tensors[0].device)


def _padded_matrix(rows: Tensor) -> Tensor:
    """Flatten rows of a weight to a matrix, and pad its inputs to whole blocks."""
    matrix = panels.matrix_of(rows)
    return F.pad(matrix, (0, -matrix.shape[1] % BLOCK))


def _per_input(per_channel: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeat each channel's value for every kernel position of a convolution, and pad the row."""
    return _padded_matrix(per_channel.view(1, -1, *[1] * (len(shape) - 2)).expand(1, *shape[1:]))[0]


def _by_row(lines: Tensor, shape: Sequence[int]) -> Tensor:
    """View a paneled tensor as [panel, row in the panel, line, ...]."""
    return lines.unflatten(0, (ceil_div(shape[0], PANEL), -1)).transpose(1, 2)


def _stored_rows(weight: PackedWeight, row_indices: Tensor) -> list[Tensor]:
    """Gather what each paneled tensor stores for some rows."""
    paneled = (_by_row(tensor, weight.shape) for tensor in weight.tensors[1:-1])
    rows = (tensor[row_indices // PANEL, row_indices % PANEL] for tensor in paneled)
    return [each.flatten(row_indices.dim()) for each in rows]
