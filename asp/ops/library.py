"""Defining ops in Python: those that choose among kernels at run time, and those with gradients.

`Library` costs a fraction of `custom_op` a call. Inductor's disk cache knows an op only by name:
rename one whose schema or decomposition changes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("asp", "FRAGMENT")


def register_fake(op: Any, fake: Callable[..., Any]) -> None:
    torch.library.register_fake(op, fake, lib=_library)


def skip_autograd(op: Any) -> None:
    """For an `out` variant, which only compiled code calls: autograd's fallback costs each call."""
    _library.impl(op, torch.library.fallthrough_kernel, "Autograd")


def define_kernel(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An op without gradients."""
    op = _define(schema, kernel, "CompositeExplicitAutograd")
    register_fake(op, fake)
    return op


def define_composite(schema: str, function: Callable[..., Any]) -> Any:
    """An op that tracing replaces by what it calls, so its autograd costs nothing at run time."""
    return _define(schema, function, "CompositeImplicitAutograd")


def _define(schema: str, function: Callable[..., Any], dispatch_key: str) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, function, dispatch_key)
    return getattr(torch.ops.asp, name).default
