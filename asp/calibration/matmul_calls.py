"""Read a torch call as matrices of a weight and the inputs that they multiply."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from asp.calibration.batches import Padding
from asp.masks.matrix import to_matrix

_PATCH_ENTRIES = 1 << 24
_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups")
_OPERANDS = {
    "linear": ("input", "weight"),
    "addmm": ("bias", "mat1", "mat2"),
    "matmul": ("input", "other"),
    "__matmul__": ("input", "other"),
    "mm": ("input", "mat2"),
    "bmm": ("input", "mat2"),
    "_grouped_mm": ("input", "mat2", "offs"),
    "grouped_mm": ("input", "mat2", "offs"),
}
ATTENTION = F.multi_head_attention_forward


class Use(NamedTuple):
    """`views` are [outputs, *taps, inputs] of one weight's memory, and share their inputs."""

    views: Sequence[Tensor]
    inputs: Callable[[int], Iterator[Tensor]]  # m -> rows, as `to_matrix(view, m)` orders them
    # Of a linear alone: its input, and what turns a tensor of its tokens into rows.
    source: Tensor | None = None
    rows_of: Callable[[Tensor], Tensor] | None = None

    def kept(self) -> Use:
        """With inputs that the rest of the pass cannot write to."""
        if self.source is None:
            return self
        return self._replace(inputs=product_use(self.views[0], next(self.inputs(1)).clone()).inputs)


def is_product(name: str) -> bool:
    return name in _OPERANDS or (name.startswith("conv") and name.endswith(("1d", "2d", "3d")))


def uses_of(
    name: str, args: Any, kwargs: Any, is_wanted: Callable[[Any], bool], padding: Padding
) -> Iterator[Use]:
    """`name` is that of a torch function which `is_product`."""
    if name in _OPERANDS:
        given: Any = {**dict(zip(_OPERANDS[name], args, strict=False)), **kwargs}
        left, right = (given.get(each) for each in _OPERANDS[name][name == "addmm" :][:2])
        if "grouped" in name:
            if is_wanted(right) and left.dim() == 2 and given.get("offs") is not None:
                ends = given["offs"].tolist()
                for matrix, start, end in zip(right, [0, *ends], ends, strict=False):
                    yield product_use(matrix.T, left[start:end])
        elif is_wanted(right) and right.dim() == left.dim() == 3 and len(right) == len(left):
            for matrix, rows in zip(right, left, strict=True):
                # Llama 4 gives each expert every token, as zeros if it is routed elsewhere.
                yield product_use(matrix.T, rows[rows.any(dim=1)])
        elif is_wanted(right) and right.dim() == 2:
            yield linear_use(right if name == "linear" else right.T, left, padding.rows)
        elif is_wanted(left) and left.dim() == 2 and name != "linear":
            yield product_use(left, padding.rows(right.mT if right.dim() > 1 else right))
    else:
        names = _TRANSPOSED if "transpose" in name else _CONVOLUTION
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if is_wanted(given.get("weight")):
            yield from _convolution_uses(given, "transpose" in name)


def product_use(matrix: Tensor, rows: Tensor) -> Use:
    fits = rows.shape[1] == matrix.shape[-1]  # or else torch is left to raise its own error
    return Use([matrix] if fits else [], lambda m: iter([to_matrix(rows, m)]))


def linear_use(matrix: Tensor, x: Tensor, rows_of: Callable[[Tensor], Tensor]) -> Use:
    return product_use(matrix, rows_of(x))._replace(source=x, rows_of=rows_of)


def attention_arguments(args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(inspect.signature(ATTENTION).bind(*args, **kwargs).arguments)


def projection_uses(given: dict[str, Any], padding: Padding) -> Iterator[Use]:
    """Of the attention's query, key and value."""
    inputs = [given[name] for name in ("query", "key", "value")]
    if given.get("use_separate_proj_weight"):
        weights = [given[f"{letter}_proj_weight"] for letter in "qkv"]
    else:
        weights = given["in_proj_weight"].chunk(3)
    for weight, x in zip(weights, inputs, strict=True):
        yield product_use(weight, padding.rows(x, is_batch_first=False))


def _convolution_uses(given: dict[str, Any], is_transposed: bool) -> Iterator[Use]:
    x, weight, groups = given["input"], given["weight"], given.get("groups", 1)
    x = x if x.dim() == weight.dim() else x[None]
    if x.dim() != weight.dim() or x.shape[1] != (
        len(weight) if is_transposed else groups * weight.shape[1]
    ):
        return
    for own, part in zip(x.chunk(groups, dim=1), weight.chunk(groups), strict=True):
        if is_transposed:  # each tap as a product of its own, which is exact where none overlap
            rows = own.movedim(1, -1).flatten(0, -2)
            taps = [part.movedim(0, -1)]
            while taps[0].dim() > 2:
                taps = [tap for each in taps for tap in each.unbind(1)]
            yield Use(taps, product_use(taps[0], rows).inputs)
        else:
            yield Use([part.movedim(1, -1)], lambda m, own=own: _patches(own, given, m))  # type: ignore[misc]


def _patches(x: Tensor, given: dict[str, Any], m: int) -> Iterator[Tensor]:
    kernel = given["weight"].shape[2:]

    def per_axis(name: str, default: int) -> Sequence[int]:
        value = given.get(name, default)
        values = [value] if isinstance(value, int) else list(value)
        return values * (len(kernel) // len(values))

    strides, dilations = per_axis("stride", 1), per_axis("dilation", 1)
    spans = [dilation * (size - 1) for dilation, size in zip(dilations, kernel, strict=True)]
    if isinstance(given.get("padding"), str):
        totals = spans if given["padding"] == "same" else [0] * len(kernel)
    else:
        totals = [2 * each for each in per_axis("padding", 0)]
    edges = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    for part in x.split(max(1, _PATCH_ENTRIES // (x[0].numel() * math.prod(kernel)))):
        windows = F.pad(part, edges)
        for axis, (span, stride, dilation) in enumerate(
            zip(spans, strides, dilations, strict=True)
        ):
            windows = windows.unfold(2 + axis, span + 1, stride)[..., ::dilation]
        yield to_matrix(windows.movedim(1, -1).flatten(0, len(kernel)), m)
