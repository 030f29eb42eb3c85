"""The layout that all formats with CPU kernels share. csrc/core/formats.h has diagrams of it.

A weight is a matrix [outputs, inputs]. A *panel* is 16 consecutive rows and a *block* is 32
consecutive inputs. A panel is stored as a sequence of *lines*. Each line holds the next stored
values of all 16 rows, which a kernel loads together into a vector register. A *packed* weight is
one that is stored in such a format.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from asp import _native
from asp.formats.format import Format
from asp.masks.matrix import to_matrix, write_matrix

DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # Those that the CPU kernels accept.
PANEL, BLOCK = 16, 32
CHANNEL_MULTIPLE = 4  # A convolution's input channels are padded to a multiple of this.

# The fused linear ops that a format may offer. RESIDUAL adds a residual to the result. PAIR and
# TRIPLE compute two or three linears that share an input in one call.
RESIDUAL, PAIR, TRIPLE = "add", "pair", "triple"


class PanelFormat(Format):
    """A format that the CPU kernels multiply by.

    Each matmul op in `torch.ops.asp` has an overload for each format that supports it. `overload`
    names this format's, such as "two_four" in `torch.ops.asp.packed_linear.two_four`.
    """

    fusions: tuple[str, ...] = ()  # Every format also fuses a bias and an activation function.
    needs_channels_last = False  # True if its convolution copies any input in another layout.

    def __init__(self, overload: str) -> None:
        self.overload = overload
        self.linear = _native.op("packed_linear", overload)
        self.convolution = _native.op("packed_convolution", overload)
        # This op overwrites the residual with the result. It is None if the format lacks it.
        self.convolution_in_place = (
            _native.op("packed_convolution_in_place", overload)
            if RESIDUAL in self.fusions
            else None
        )
        self.fused_linears = {
            fusion: _native.op(f"packed_linear_{fusion}", overload) for fusion in self.fusions
        }

    def expert(
        self, tensors: Sequence[Tensor], index: int, experts: int, outputs: int
    ) -> Sequence[Tensor]:
        """Return the tensors of expert `index` of a packed mixture-of-experts weight.

        That weight concatenates `experts` matrices of `outputs` rows each. Each matrix is padded so
        that the next one starts a new panel.
        """
        return [tensor.unflatten(0, (experts, -1))[index] for tensor in tensors]


def matrix_of(weight: Tensor) -> Tensor:
    """Return a weight as [outputs, inputs]. A linear's weight is returned as it is.

    For a convolution, a row holds the padded input channels of each kernel position in turn.
    """
    # `to_matrix` pads the last dimension with zeros, and flattens all dimensions but the first.
    return weight if weight.dim() == 2 else to_matrix(weight.movedim(1, -1), CHANNEL_MULTIPLE)


def weight_of(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `matrix_of`."""
    if len(shape) == 2:
        return matrix
    weight = matrix.new_empty(shape)
    write_matrix(weight.movedim(1, -1), matrix)
    return weight


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """The shape of `matrix_of` for a weight of this shape."""
    if len(shape) == 2:
        return shape[0], shape[1]
    channels = ceil_div(shape[1], CHANNEL_MULTIPLE) * CHANNEL_MULTIPLE
    return shape[0], channels * math.prod(shape[2:])


def count_tiles(shape: Sequence[int], width: int) -> int:
    """The number of tiles of one panel by `width` inputs that cover a weight of this shape."""
    outputs, inputs = matrix_shape(shape)
    return ceil_div(outputs, PANEL) * ceil_div(inputs, width)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
