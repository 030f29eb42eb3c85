"""torch's shared libraries, the schemas of its ops, and what it keeps to itself of oneDNN."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def libtorch() -> int:
    """A handle through which dlsym finds torch's C functions, and its OpenMP runtime's."""
    return ctypes.CDLL(torch._C.__file__)._handle


def out_tag() -> int:
    """The tag by which Inductor finds an op's `out` variant; -1 where it does not look for one."""
    return getattr(getattr(torch.Tag, "out", None), "value", -1)


def is_op(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def op_namespace(target: object) -> str | None:
    """ "aten" for `torch.ops.aten.add` and its overloads; None for what is no op."""
    module = getattr(target, "__module__", None) or ""
    return (
        module.removeprefix("torch._ops").lstrip(".") if module.startswith("torch._ops") else None
    )


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def has_result(op: Any) -> bool:
    return bool(op._schema.returns)


def bound_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """By name, with the defaults filled in."""
    given = {each.name: kwargs.get(each.name, each.default_value) for each in op._schema.arguments}
    given.update(zip(given, args, strict=False))
    return given


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    for argument in op._schema.arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield bound_arguments(op, args, kwargs)[argument.name]


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")  # type: ignore[no-any-return]


@functools.cache
def emulated_floats() -> frozenset[torch.dtype]:
    """The 16-bit dtypes that this processor has no instructions to multiply."""
    has_onednn, onednn = torch.backends.mkldnn.is_available(), torch.ops.mkldnn
    # oneDNN claims bfloat16 with any AVX-512, and emulates it where that lacks the instruction.
    is_claimed_only = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    is_native = {
        torch.bfloat16: has_onednn and onednn._is_mkldnn_bf16_supported() and not is_claimed_only,
        torch.float16: has_onednn and onednn._is_mkldnn_fp16_supported(),
    }
    return frozenset(dtype for dtype, has_it in is_native.items() if not has_it)
