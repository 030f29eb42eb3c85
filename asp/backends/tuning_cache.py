"""Stores the autotuner's decisions on disk, so that later processes need not time again.

Each decision has its own file, so processes never overwrite each other's. If a file is damaged or
cannot be accessed, the kernels are simply timed again.

The autotuner times a matmul's sparse kernel against the dense one. Its decision is a `Run`: the
name of the chosen kernel, and the reason. A `key` identifies the matmul and the machine.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Hashable
from pathlib import Path

import torch

from asp import _native
from asp._scratch import replacing
from asp.state.runs import Run

VERSION = 1  # Increasing it invalidates all stored decisions.
_MAX_FILE_BYTES = 1 << 16


def load(key: Hashable) -> Run | None:
    """Return the stored decision, or None if there is no valid one."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RuntimeError):
        with _path(key).open("rb") as file:
            stored = json.loads(file.read(_MAX_FILE_BYTES))
        run = Run(stored["kernel"], stored["reason"])
        if stored == _content(key, run):
            return run
    return None


def store(key: Hashable, run: Run) -> None:
    """Write the decision to disk. A failure to write is ignored."""
    with contextlib.suppress(OSError, RuntimeError):  # `Path.home` may raise RuntimeError.
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:  # A temporary file, which then replaces `path` atomically.
            draft.write_text(json.dumps(_content(key, run)))


def _content(key: Hashable, run: Run) -> dict[str, str]:
    """Return what a decision's file holds. The digest reveals a damaged or outdated file."""
    return {"problem": repr(key), **run._asdict(), "digest": _digest(key, run)}


def _path(key: Hashable) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = os.environ.get("ASP_CACHE_DIR") or Path(caches, "asp")
    return Path(folder, "autotune", f"{_digest(key)}.json")


def _digest(*parts: object) -> str:
    """Hash the `parts` together with the software versions."""
    return hashlib.sha256(repr((_software(), parts)).encode()).hexdigest()[:32]


@functools.cache
def _software() -> tuple[object, ...]:
    """Identify the code that was timed: this file format, torch, and asp's C++ extension."""
    # `_native.extension` is None if the extension is unavailable.
    kernels = b"" if _native.extension is None else Path(_native.extension.__file__).read_bytes()
    return VERSION, str(torch.__version__), hashlib.sha256(kernels).hexdigest()
