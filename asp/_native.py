"""Loads the C++ extension, registers its torch ops, and selects the CPU's instruction set.

asp also works without the extension. `extension` is then None, and `missing` says why.
"""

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
missing: str | None = None  # Why the extension is unavailable, and how to get it.
instruction_set = ""  # The one that the kernels use, such as "avx2".
shares_torchs_threads = False  # Whether the kernels can run on torch's OpenMP thread pool.


def is_plain_tensor(tensor: Tensor) -> bool:
    """Return whether this is an ordinary strided tensor, whose storage holds its values.

    A sparse tensor is not, and neither is a subclass such as a DTensor or a fake tensor.
    """
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided


def is_plain_cpu(tensor: Tensor) -> bool:
    """Return whether this is an ordinary strided CPU tensor, which C++ can read by its pointer."""
    return is_plain_tensor(tensor) and tensor.is_cpu


def can_compute_mask(scores: Tensor) -> bool:
    """Return whether the C++ kernels can compute a mask from these importance scores."""
    return extension is not None and scores.dtype is torch.float32 and is_plain_cpu(scores)


def require(verb: str) -> None:
    """Raise "cannot <verb>: ..." if the extension is unavailable."""
    if missing is not None:
        raise RuntimeError(f"cannot {verb}: {missing}.")


def op(name: str, overload: str = "default") -> Any:
    """Return an op that csrc/bindings/torch_ops.cpp defines.

    Without the extension, return a function that raises, so that modules can still be imported.
    """
    return _missing_op if extension is None else getattr(getattr(torch.ops.asp, name), overload)


def _missing_op(*arguments: object) -> NoReturn:
    # A packed weight is one that is stored in a compact format for the C++ kernels.
    raise RuntimeError(f"a packed weight cannot be read: {missing}.")


def use_instruction_set(name: str) -> None:
    """Switch all kernels to an instruction set, or raise if this CPU does not support it."""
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
    """Make the extension's C functions visible to other shared libraries in the process.

    `asp.export` compiles a model to such a library, which calls these functions by name.
    """
    ctypes.CDLL(extension.__file__, ctypes.RTLD_GLOBAL)


def return_freed_memory() -> None:
    """Ask glibc to give freed memory back to the operating system.

    glibc allocates tensors of up to 32 MB on its heap, and keeps their memory after they are freed
    if a live allocation lies above them. With other C libraries this function does nothing.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _remedy() -> str:
    """Return advice on how to get the CPU kernels on this platform."""
    if sys.platform == "win32":
        return "They cannot be built on Windows. Use WSL instead"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "They need the stable ABI, which free-threaded Python lacks. Use a standard Python"
    return "Install a C++ compiler (GCC or Clang), then reinstall asp"


try:
    # `register_ops` gets a handle to torch's library, and the values of two `torch.Tag`s to put on
    # the ops. It returns whether it found torch's thread pool.
    _module = importlib.import_module("asp._C")
    shares_torchs_threads = _module.register_ops(
        libtorch(), torch.Tag.pt2_compliant_tag.value, out_tag()
    )
except ImportError as error:
    missing = f"asp's CPU kernels are not built ({error}). {_remedy()}"
else:
    extension = _module
    # The extension lists this CPU's instruction sets, best first. Users can set ASP_ISA to another.
    use_instruction_set(os.environ.get("ASP_ISA") or extension.instruction_sets()[0])
    if not shares_torchs_threads and torch.get_num_threads() > 1:
        warnings.warn(
            "this build of torch has no OpenMP pool for asp's kernels to share, so they run on one "
            "thread. A torch from PyPI has one.",
            stacklevel=1,
        )
