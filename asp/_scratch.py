"""Temporary folders that a later process removes if their owner was killed."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".asp-scratch-"
_NAME = re.compile(re.escape(_PREFIX) + "[0-9a-f]{32}")


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield an empty folder in `parent`, which defaults to the system's temporary folder.

    The folder is locked while it is in use. The system releases the lock when its owner dies, so
    any unlocked scratch folder in `parent` is abandoned, and is removed first.
    """
    parent = parent or Path(tempfile.gettempdir())
    for name in filter(_NAME.fullmatch, _list_names(parent)):
        with contextlib.suppress(OSError), _lock(parent / name, wait=False) as is_locked:
            if is_locked:
                shutil.rmtree(parent / name)
    while True:
        folder = parent / (_PREFIX + uuid.uuid4().hex)
        folder.mkdir(mode=0o700)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(FileNotFoundError):
                stack.enter_context(_lock(folder, wait=True))
            if folder.exists():  # Another process may have removed it before it was locked.
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                yield folder
                return


def _list_names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except PermissionError:  # A folder can be writable without being readable.
        return []


@contextlib.contextmanager
def _lock(folder: Path, *, wait: bool) -> Iterator[bool]:
    """Yield whether the lock was taken. Some network file systems cannot lock folders."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        is_locked = False
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)
