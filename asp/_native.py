"""Loads the C++ extension, if it was built, and picks its instruction set."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
from typing import Any

import torch
from torch import Tensor, nn

extension: Any = None
missing: str | None = None  # why there is no extension
instruction_set = ""


def is_plain_cpu(tensor: Tensor) -> bool:
    """Whether `data_ptr()` and the strides describe real memory of this process."""
    return (
        type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided
    )


def takes_scores(scores: Tensor) -> bool:
    """Whether the mask kernels can read them."""
    return extension is not None and scores.dtype is torch.float32 and is_plain_cpu(scores)


def use_instruction_set(name: str) -> None:
    global instruction_set
    available = extension.instruction_sets()
    if name not in available:
        raise ValueError(
            f"ASP_ISA={name!r} is not an instruction set of this CPU. "
            f"Choose one of {', '.join(available)}, or unset it."
        )
    extension.use_instruction_set(name)
    instruction_set = name


def team_launcher() -> int:
    """The address of GOMP_parallel in torch's OpenMP runtime; 0, for one thread, without one."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


def return_freed_memory() -> None:
    """glibc keeps freed tensors of up to 32 MB resident when a lasting one lies behind them."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


try:
    extension = importlib.import_module("asp._C")
except ImportError as error:
    missing = (
        f"asp's CPU kernels are not built ({error}). "
        "Install a C++ compiler (GCC or Clang), then reinstall asp"
    )
else:
    extension.use_team_launcher(team_launcher())
    use_instruction_set(os.environ.get("ASP_ISA") or extension.instruction_sets()[0])
