"""Writing files safely: temporary folders, folder locks, atomic replacement and full disks.

A *scratch folder* is a temporary folder that a later process removes if its owner was killed.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".asp-scratch-"
# Maps each error text that means a lack of space to its errno. "File size limit exceeded" is how a
# program that was killed by SIGXFSZ is reported.
_NO_SPACE_CODES = {os.strerror(code): code for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)}
_NO_SPACE_CODES["File size limit exceeded"] = errno.EFBIG


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block succeeds.

    A reader sees the whole old file or the whole new one. The folder of `path` must exist. If
    `path` is a symbolic link, the file that it points to is replaced.
    """
    path = path.resolve()
    with scratch_folder(path.parent) as folder:
        yield (draft := folder / "draft")
        flush_to_disk(draft)
        draft.replace(path)


def flush_to_disk(path: Path) -> None:
    """Wait until the file is on the disk. Otherwise a power cut can empty it after a rename."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield an empty folder in `parent`, which defaults to the system's temporary folder.

    The folder is locked while it is in use. The system releases the lock when its owner dies, so
    any unlocked scratch folder in `parent` is abandoned, and is removed first.
    """
    parent = parent or Path(tempfile.gettempdir())
    for abandoned in parent.glob(_PREFIX + "[0-9a-f]" * 32):
        with contextlib.suppress(OSError), locked(abandoned, wait=False) as is_locked:
            if is_locked:
                shutil.rmtree(abandoned)
    # Another process may take the new folder for abandoned before it is locked. Then try again.
    while True:
        folder = parent / (_PREFIX + uuid.uuid4().hex)
        folder.mkdir(mode=0o700)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(FileNotFoundError):
                stack.enter_context(locked(folder))
            if folder.exists():  # Once it is locked, no other process removes it.
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                yield folder
                return


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Lock a folder against other processes and threads, and yield whether that succeeded.

    Windows and some network file systems cannot lock folders. `folder` must not be a symbolic link.
    """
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


@contextlib.contextmanager
def reporting_full_disk(action: str) -> Iterator[None]:
    """Turn a failure for lack of space into an OSError that says which `action` failed.

    The C++ compiler reports a full disk only in its output, which torch wraps in its own error. So
    the cause is recognized by its text.
    """
    try:
        yield
    except Exception as error:
        for text, code in _NO_SPACE_CODES.items():
            if text in str(error):
                raise OSError(code, f"{os.strerror(code)} while {action}.") from error
        raise
