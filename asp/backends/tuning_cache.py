"""Stores the autotuner's decisions on disk, so that later processes need not time again.

Each decision has its own file, so processes never overwrite each other's. If a file is damaged or
cannot be accessed, the kernels are simply timed again.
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

VERSION = 1
_LARGEST_FILE = 1 << 16


def load(key: Hashable) -> Run | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RuntimeError):
        with _path(key).open("rb") as file:
            stored = json.loads(file.read(_LARGEST_FILE))
        run = Run(stored["kernel"], stored["reason"])
        if stored == _content(key, run):
            return run
    return None


def store(key: Hashable, run: Run) -> None:
    with contextlib.suppress(OSError, RuntimeError):  # `Path.home` may raise RuntimeError.
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(json.dumps(_content(key, run)))


def _content(key: Hashable, run: Run) -> dict[str, str]:
    """Return what a decision's file holds. The digest reveals a damaged or outdated file."""
    return {"problem": repr(key), **run._asdict(), "digest": _digest(key, run)}


def _path(key: Hashable) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = os.environ.get("ASP_CACHE_DIR") or Path(caches, "asp")
    return Path(folder, "autotune", f"{_digest(key)}.json")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr((_software(), parts)).encode()).hexdigest()[:32]


@functools.cache
def _software() -> tuple[object, ...]:
    kernels = b"" if _native.extension is None else Path(_native.extension.__file__).read_bytes()
    return VERSION, str(torch.__version__), hashlib.sha256(kernels).hexdigest()
