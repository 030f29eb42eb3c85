"""Loads the C++ extension, if it was built: its torch ops, and its instruction set."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import sys
import sysconfig
import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from asp._compat.library import libtorch, out_tag

extension: Any = None
missing: str | None = None  # why there is no extension
instruction_set = ""
shares_torchs_threads = False


def has_memory(tensor: Tensor) -> bool:
    """Whether its storage and strides describe its values."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided


def is_plain_cpu(tensor: Tensor) -> bool:
    return has_memory(tensor) and tensor.is_cpu


def takes_scores(scores: Tensor) -> bool:
    """Whether the mask kernels can read them."""
    return extension is not None and scores.dtype is torch.float32 and is_plain_cpu(scores)


def require(verb: str) -> None:
    if missing is not None:
        raise RuntimeError(f"cannot {verb}: {missing}.")


def op(name: str, overload: str = "default") -> Any:
    """One of the ops in csrc/bindings/torch_ops.cpp."""
    return _refuse if extension is None else getattr(getattr(torch.ops.asp, name), overload)


def _refuse(*arguments: object) -> NoReturn:
    raise RuntimeError(f"a packed weight cannot be read: {missing}.")


def use_instruction_set(name: str) -> None:
    global instruction_set
    available = extension.instruction_sets()
    if name not in available:
        raise ValueError(
            f"ASP_ISA={name!r} is not an instruction set of this CPU. "
            f"Choose one of {', '.join(available)}, or unset it."
        )
    extension.use_instruction_set(available.index(name))
    instruction_set = name


def share_symbols() -> None:
    """An exported model's code calls the extension's C functions by name."""
    ctypes.CDLL(extension.__file__, ctypes.RTLD_GLOBAL)


def return_freed_memory() -> None:
    """glibc keeps freed tensors of up to 32 MB resident when a lasting one lies behind them."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _remedy() -> str:
    if sys.platform == "win32":
        return "They do not build on Windows: use WSL for them"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "They use the stable ABI, which free-threaded Python lacks: use the usual build"
    return "Install a C++ compiler (GCC or Clang), then reinstall asp"


try:
    _module = importlib.import_module("asp._C")
    shares_torchs_threads = _module.register_ops(
        libtorch(), torch.Tag.pt2_compliant_tag.value, out_tag()
    )
except ImportError as error:
    missing = f"asp's CPU kernels are not built ({error}). {_remedy()}"
else:
    extension = _module
    use_instruction_set(os.environ.get("ASP_ISA") or extension.instruction_sets()[0])
    if not shares_torchs_threads and torch.get_num_threads() > 1:
        warnings.warn(
            "this build of torch has no OpenMP pool for asp's kernels to share, so they run on one "
            "thread. A torch from PyPI has one.",
            stacklevel=1,
        )
