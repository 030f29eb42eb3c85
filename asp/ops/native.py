"""Fake kernels of the ops in csrc/bindings/torch_ops.cpp, by which torch traces them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from asp import _native
from asp._compat.library import has_result
from asp.backends.product import LINEAR, Geometry
from asp.formats.table import WITH_KERNELS
from asp.ops.library import register_fake


def _linear(x: Tensor, *arguments: Any) -> Tensor:
    return LINEAR.empty_output(x, arguments[-3:-1])


def _convolution(x: Tensor, *arguments: Any) -> Tensor:
    shape, *geometry = arguments[-6:-1]
    return Geometry.of(*geometry).empty_output(x, shape)


def _like(matrix: Tensor) -> Tensor:
    return matrix.new_empty(matrix.shape)


def _on_one_device(
    fake: Callable[..., Any], returns_out: bool, *arguments: Any, out: Tensor | None = None
) -> Any:
    """It serves real tensors too, if one of them is on the meta device."""
    if len({each.device for each in (*arguments, out) if isinstance(each, Tensor)}) > 1:
        raise ValueError("asp's kernels need all their tensors on the CPU.")
    result = fake(*arguments)
    return result if out is None else out if returns_out else None


def _register(name: str, overload: str, fake: Callable[..., Any]) -> None:
    for each in getattr(torch.ops.asp, name).overloads():
        if each in (overload, "out" if overload == "default" else f"{overload}_out"):
            op = _native.op(name, each)
            register_fake(op, functools.partial(_on_one_device, fake, has_result(op)))


_BY_FORMAT: dict[str, Callable[..., Any]] = {
    "packed_linear": _linear,
    "packed_convolution": _convolution,
    "unpacked": lambda *arguments: arguments[0].new_empty(arguments[-2:]),
    "check_packed": lambda *arguments: None,
    "pack_into": lambda matrix, *_: matrix.new_empty((), dtype=torch.bool),
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "best_two_four": _like,
    "sparsify_into": lambda *_: None,
    "kept_entries": lambda grad, x, kept, *_: x.new_empty(kept.shape, dtype=torch.float32),
}

if _native.extension is not None:
    for _name, _fake in _BY_FORMAT.items():
        for _format in WITH_KERNELS.values():
            _register(_name, _format.overload, _fake)
    for _name, _fake in _OTHERS.items():
        _register(_name, "default", _fake)
