"""The private Dynamo calls that the compiled step relies on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame

# What compiles new frames in this thread: None outside `torch.compile`. It is a C function, as
# Dynamo would step into a Python one.
current_compiler = eval_frame.get_eval_frame_callback


def call_under(compiler: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` as the enclosing `torch.compile` would, with its backend and options."""
    previous = eval_frame.set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        eval_frame.set_eval_frame(previous)
