"""Fake kernels for the ops in csrc/bindings/torch_ops.cpp. They give torch the output shapes.

An op that takes a packed (compactly stored) weight has one overload for each storage format.
`empty_output(x, weight_shape)` allocates the result of a linear (`LINEAR`), or of a convolution
whose parameters a `Geometry` holds.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from asp import _native
from asp._compat.library import count_results, op_namespace
from asp.backends.matmul import LINEAR, Geometry
from asp.ops.library import LIBRARY


def _like(tensor: Tensor, *_: Any) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _linears(count: int, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Allocate the results of `count` fused linears, which share the input `x`."""
    # Each linear's arguments end with its output size, its input size and its activation.
    ends = range(len(rest) // count, len(rest) + 1, len(rest) // count)
    return tuple(LINEAR.empty_output(x, rest[end - 3 : end - 1]) for end in ends)


# The fake kernel of each op, shared by all of its overloads. The weight's tensors come first in
# `rest`, and their number depends on the format, so the other arguments are indexed from the end. A
# linear's arguments end with (outputs, inputs, activation). A convolution's end with (weight shape,
# stride, padding, dilation, channels_last, activation).
_FAKES: dict[str, Callable[..., Any]] = {
    "packed_linear": lambda x, *rest: LINEAR.empty_output(x, rest[-3:-1]),
    "packed_linear_add": lambda x, *rest: LINEAR.empty_output(x, rest[-3:-1]),
    "packed_linear_pair": functools.partial(_linears, 2),
    "packed_linear_triple": functools.partial(_linears, 3),
    "packed_convolution": lambda x, *rest: Geometry.of(*rest[-5:-1]).empty_output(x, rest[-6]),
    "packed_convolution_in_place": lambda *_: None,
    # `unpacked` rebuilds the dense matrix, whose shape is its last two arguments. `check_packed`
    # raises for damaged tensors. `pack_into` returns whether the format could hold the matrix.
    "unpacked": lambda values, *rest: values.new_empty(rest[-2:]),
    "check_packed": lambda *_: None,
    "pack_into": lambda matrix, *_: matrix.new_empty((), dtype=torch.bool),
    # Attention takes [batch, head, token, width], and returns [batch, token, head, width].
    # `cached_attention` uses a key-value cache. `checked_indices` raises for an invalid index.
    "attention": lambda q, *_: _like(q.transpose(1, 2)),
    "unpadded_attention": lambda q, *_: _like(q.transpose(1, 2)),
    "cached_attention": lambda q, k, v, *_: q.new_empty(1, q.shape[2], q.shape[1], v.shape[3]),
    "checked_indices": lambda indices, *_: indices.new_empty(indices.shape, dtype=torch.int64),
    "layer_norm": _like,
    # `best_two_four` prunes a matrix to 2:4 along both its rows and its columns, and
    # `sparsify_into` packs that result. `kept_entries` computes the gradient of a weight at the
    # entries that its mask keeps.
    "best_two_four": _like,
    "sparsify_into": lambda *_: None,
    "kept_entries": lambda grad, x, kept, *_: x.new_empty(kept.shape, dtype=torch.float32),
}


def is_native(target: object) -> bool:
    """Return whether `target` is one of asp's ops that are written in C++."""
    return op_namespace(target) == "asp" and str(target).split(".")[1] in _FAKES


def _fake(name: str, op: Any, *arguments: Any, out: Tensor | None = None) -> Any:
    """Serve as the fake kernel of `op`, which is one overload of the op called `name`."""
    # torch also calls a fake kernel in eager mode if any argument is on the meta device.
    if len({arg.device for arg in (*arguments, out) if isinstance(arg, Tensor)}) > 1:
        raise ValueError("asp's kernels need all their tensors on the CPU.")
    result = _FAKES[name](*arguments)
    # An overload returns nothing, or a new tensor, or the tensor that was passed as `out`.
    return None if not count_results(op) else result if out is None else out


# The ops exist only if asp's C++ extension has been built.
for _name in _FAKES if _native.extension is not None else ():
    for _overload in getattr(torch.ops.asp, _name).overloads():
        _op = _native.op(_name, _overload)
        torch.library.register_fake(_op, functools.partial(_fake, _name, _op), lib=LIBRARY)
        # Only compiled code calls the `out=` overloads. It needs no autograd, so save that cost.
        if _overload.endswith("out"):
            LIBRARY.impl(_op, torch.library.fallthrough_kernel, "Autograd")
