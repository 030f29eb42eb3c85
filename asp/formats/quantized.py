"""The base class of the formats that round a weight's values to small integers.

An *N:M pattern* keeps N of every M consecutive inputs. A sparse format stores only those values,
each with its index within the M. A `PackedWeight` holds a format's name, the compact tensors of one
weight in that format, and the weight's shape.
"""

from __future__ import annotations

import abc

import torch
from torch import Tensor

from asp.formats.format import PackedWeight
from asp.formats.panels import PanelFormat, weight_of
from asp.masks.pattern import NM


class QuantizedFormat(PanelFormat):
    """A format with `bits` bits for each value, and an N:M `pattern`, or None if it is dense.

    `overload` is the overload name of the format's ops in `torch.ops.asp`. `PanelFormat` is the
    base class of the formats that asp's CPU kernels read, which store rows in *panels* of 16.
    """

    number_format: str

    def __init__(self, overload: str, bits: int, pattern: NM | None) -> None:
        super().__init__(overload)
        self.bits, self.pattern, self.is_sparse = bits, pattern, pattern is not None
        self.number_format = f"int{bits}"
        prefix = "dense" if pattern is None else f"{pattern.n}:{pattern.m}"
        self.name = f"{prefix} {self.number_format}"

    @property
    def bits_per_weight(self) -> float:
        """The bits of values and indices per dense entry, not counting scales or padding."""
        if self.pattern is None:
            return self.bits
        return (self.bits + (self.pattern.m - 1).bit_length()) * self.pattern.n / self.pattern.m

    @abc.abstractmethod
    def pack(
        self,
        dense: Tensor,
        kept: Tensor | None = None,
        smoothing: Tensor | None = None,
        moments: tuple[Tensor, Tensor] | None = None,
    ) -> PackedWeight | None:
        """Quantize a weight, or return None if it does not have the format's pattern.

        Args:
            dense: The weight, with its pruned entries set to zero.
            kept: The weight's boolean mask, by default `dense != 0`. A kept entry may be zero.
            smoothing: An exponent for each input channel. The channel's weights are multiplied
                by 2 ** exponent, and the kernels divide its activations by the same factor.
            moments: The mean and the variance of each input channel. If they are given, values
                are rounded up or down so that their errors cancel for the mean input.
        """

    @abc.abstractmethod
    def rows(self, weight: PackedWeight, row_indices: Tensor) -> Tensor:
        """Dequantize some rows of the weight's matrix, as an embedding lookup needs."""

    def unpack(self, weight: PackedWeight) -> Tensor:
        # `weight_of` restores a convolution's shape from the matrix [outputs, inputs].
        return weight_of(self.rows(weight, all_rows(weight)), weight.shape)


def all_rows(weight: PackedWeight) -> Tensor:
    """Return the indices of all of the weight's rows."""
    return torch.arange(weight.shape[0], device=weight.tensors[0].device)
