"""torch's shared libraries, and the schemas of its ops."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch


def libtorch() -> int:
    """A handle through which dlsym finds torch's C functions, and its OpenMP runtime's."""
    return ctypes.CDLL(torch._C.__file__)._handle


def out_tag() -> int:
    """The tag by which Inductor finds an op's `out` variant; -1 where it does not look for one."""
    return getattr(getattr(torch.Tag, "out", None), "value", -1)


def is_op(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def has_result(op: Any) -> bool:
    return bool(op._schema.returns)


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    given = {**dict(zip(argument_names(op), args, strict=False)), **kwargs}
    for argument in op._schema.arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield given.get(argument.name)
