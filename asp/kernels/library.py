"""The `torch.ops.asp` namespace.

Ops are registered through `Library`, which costs a fraction of `custom_op` a call. Inductor's disk
cache knows an op only by name: rename one whose schema or decomposition changes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

ANY_DEVICE = "CompositeExplicitAutograd"
_library = torch.library.Library("asp", "DEF")


def define_kernel(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    devices: str = "CPU",
    tags: tuple[torch.Tag, ...] = (),
) -> Any:
    """An op without gradients."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _library.impl(name, kernel, devices)
    torch.library.register_fake(f"asp::{name}", fake, lib=_library)
    return getattr(torch.ops.asp, name).default


def define_composite(schema: str, function: Callable[..., Any]) -> Any:
    """An op that tracing replaces by what it calls, so its autograd costs nothing at run time."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.asp, name).default
