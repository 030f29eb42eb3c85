"""Functions that define `torch.ops.asp` ops in Python.

They use `torch.library.Library`, because calling such an op is much cheaper than calling a
`custom_op`.

Rename an op when its schema or its decomposition changes. Inductor's disk cache identifies an op
only by name, and would otherwise reuse code that was compiled for the old op.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

LIBRARY = torch.library.Library("asp", "FRAGMENT")


def define_kernel(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define an op that has no gradient and stays opaque to the compiler.

    `kernel` computes the result. `fake` only allocates it, and is what tracing calls.
    """
    op = _define(schema, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=LIBRARY)
    return op


def define_composite(schema: str, function: Callable[..., Any]) -> Any:
    """Define an op that tracing decomposes, so that it costs nothing in compiled code."""
    return _define(schema, function, "CompositeImplicitAutograd")


def _define(schema: str, function: Callable[..., Any], dispatch_key: str) -> Any:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, function, dispatch_key)
    return getattr(torch.ops.asp, name).default
