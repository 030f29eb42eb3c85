"""Turns an intercepted call of a torch function into weight matrices and their input rows.

Calibration treats every layer as `rows @ matrix.T`. This file derives that form from a linear, a
matmul, a convolution (whose rows are image patches), a stacked mixture-of-experts weight or torch's
attention.

A *row* is the input vector of one token or pixel. `Padding` knows the current batch's padding
tokens, and `padding.rows(x)` flattens `x` to rows without them. `to_matrix(x, m)` flattens all
dimensions but the first, after zero-padding the last one to a multiple of `m`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from asp.calibration.batches import Padding
from asp.graph.matmuls import matmul_operands
from asp.masks.matrix import to_matrix

_MAX_PATCH_ENTRIES = 1 << 24  # A convolution's patches are built in chunks of about this size.
ATTENTION = F.multi_head_attention_forward


class WeightUse(NamedTuple):
    """One multiplication of a weight, or of a slice of it, with some inputs."""

    # Views of the weight that all multiply the same inputs, each [outputs, *kernel_size, inputs].
    # Only a transposed convolution has more than one.
    views: Sequence[Tensor]
    # Takes the m of an N:M pattern, and yields the input rows in chunks. Their columns are ordered
    # and padded like those of `to_matrix(view, m)`.
    inputs: Callable[[int], Iterator[Tensor]]
    # The last two fields are set only for a linear. `source` is its input tensor. `rows_of`
    # flattens a tensor with the same tokens, such as the output, to rows and drops padding tokens.
    source: Tensor | None = None
    rows_of: Callable[[Tensor], Tensor] | None = None

    def with_copied_inputs(self) -> WeightUse:
        """Copy a linear's input rows, so that later in-place ops of the model cannot alter them."""
        if self.source is None:
            return self
        return self._replace(inputs=_matrix_use(self.views[0], next(self.inputs(1)).clone()).inputs)


def uses_in_call(
    name: str, args: Any, kwargs: Any, is_wanted: Callable[[Any], bool], padding: Padding
) -> Iterator[WeightUse]:
    """Yield the uses of a weight in one call of the matmul function `name`.

    `is_wanted` says whether an operand is a weight that is being calibrated. `padding` knows which
    tokens of the current batch are padding.
    """
    # In a linear or a convolution, `right` is the weight. `options` has the other arguments by
    # name.
    left, right, _, options = matmul_operands(name, args, kwargs)
    if name.startswith("conv"):
        if is_wanted(right):
            yield from _convolution_uses(left, right, options, "transpose" in name)
    elif "grouped" in name:  # In `grouped_mm`, `offs` holds the row where each expert's tokens end.
        if is_wanted(right) and left.dim() == 2 and options.get("offs") is not None:
            ends = options["offs"].tolist()
            for matrix, start, end in zip(right, [0, *ends], ends, strict=False):
                yield _matrix_use(matrix.T, left[start:end])
    elif is_wanted(right) and right.dim() == left.dim() == 3 and len(right) == len(left):
        # A batched matmul with a stack of experts.
        for matrix, rows in zip(right, left, strict=True):
            # Llama 4 passes every token to every expert, but zeroes the tokens that were routed
            # elsewhere. Those zero rows are dropped.
            yield _matrix_use(matrix.T, rows[rows.any(dim=1)])
    elif is_wanted(right) and right.dim() == 2:
        yield linear_use(right if name == "linear" else right.T, left, padding.rows)
    elif is_wanted(left) and left.dim() == 2 and name != "linear":  # `weight @ x`.
        yield _matrix_use(left, padding.rows(right.mT if right.dim() > 1 else right))


def _matrix_use(matrix: Tensor, rows: Tensor) -> WeightUse:
    """Describe `rows @ matrix.T`.

    If the shapes do not fit, the use has no views and is ignored. torch then raises its own error
    when the matmul runs.
    """
    fits = rows.shape[1] == matrix.shape[-1]
    return WeightUse([matrix] if fits else [], lambda m: iter([to_matrix(rows, m)]))


def linear_use(matrix: Tensor, x: Tensor, rows_of: Callable[[Tensor], Tensor]) -> WeightUse:
    """Describe `F.linear(x, matrix)`, where `rows_of(x)` gives the rows that are not padding."""
    return _matrix_use(matrix, rows_of(x))._replace(source=x, rows_of=rows_of)


def projection_uses(arguments: dict[str, Any], padding: Padding) -> Iterator[WeightUse]:
    """Yield the query, key and value projections, given `ATTENTION`'s arguments by name."""
    if arguments.get("use_separate_proj_weight"):
        weights = [arguments[f"{letter}_proj_weight"] for letter in "qkv"]
    else:
        weights = arguments["in_proj_weight"].chunk(3)
    for weight, name in zip(weights, ("query", "key", "value"), strict=True):
        yield _matrix_use(weight, padding.rows(arguments[name], is_batch_first=False))


def _convolution_uses(
    x: Tensor, weight: Tensor, options: dict[str, Any], is_transposed: bool
) -> Iterator[WeightUse]:
    """Yield one use for each group of a convolution, or nothing if the shapes do not fit."""
    groups = options.get("groups", 1)
    channels = len(weight) if is_transposed else groups * weight.shape[1]
    x = x if x.dim() == weight.dim() else x[None]
    if x.dim() != weight.dim() or x.shape[1] != channels:
        return
    for group_input, filters in zip(x.chunk(groups, dim=1), weight.chunk(groups), strict=True):
        if is_transposed:
            # Each kernel position is treated as a separate matmul with every input pixel. That is
            # exact if the outputs of neighbouring pixels do not overlap.
            views = [filters.movedim(0, -1)]
            while views[0].dim() > 2:
                views = [position for view in views for position in view.unbind(1)]
            pixels = group_input.movedim(1, -1).flatten(0, -2)
            yield _matrix_use(views[0], pixels)._replace(views=views)
        else:
            patches = functools.partial(_patches, group_input, weight.shape[2:], options)
            yield WeightUse([filters.movedim(1, -1)], patches)


def _patches(x: Tensor, kernel: Sequence[int], options: dict[str, Any], m: int) -> Iterator[Tensor]:
    """Yield the convolution's input patches in chunks, one row for each output pixel (im2col).

    The channels of each kernel position are zero-padded to a multiple of `m`.
    """

    def per_axis(name: str, default: int) -> Sequence[int]:
        value = options.get(name, default)
        values = [value] if isinstance(value, int) else list(value)
        return values * (len(kernel) // len(values))

    strides, dilations = per_axis("stride", 1), per_axis("dilation", 1)
    # The distance from the first to the last input pixel that the kernel touches, along each axis.
    spans = [dilation * (size - 1) for dilation, size in zip(dilations, kernel, strict=True)]
    if isinstance(options.get("padding"), str):
        totals = spans if options["padding"] == "same" else [0] * len(kernel)
    else:
        totals = [2 * side for side in per_axis("padding", 0)]
    sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    for images in x.split(max(1, _MAX_PATCH_ENTRIES // (x[0].numel() * math.prod(kernel)))):
        windows = F.pad(images, sides)
        for axis, span in enumerate(spans):
            windows = windows.unfold(2 + axis, span + 1, strides[axis])[..., :: dilations[axis]]
        yield to_matrix(windows.movedim(1, -1).flatten(0, len(kernel)), m)
