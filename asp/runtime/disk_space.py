"""Report a full disk as the cause of a failure, whichever tool ran into it."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

_MESSAGES = {code: (os.strerror(code),) for code in (errno.ENOSPC, errno.EDQUOT)} | {
    errno.EFBIG: (os.strerror(errno.EFBIG), "File size limit exceeded")
}


def require_space(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(
            errno.ENOSPC,
            f"{os.strerror(errno.ENOSPC)}: the export needs at least {size / 1e6:,.0f} MB in "
            f"{folder}, and {free / 1e6:,.0f} MB are free.",
        )


@contextlib.contextmanager
def reporting_full_disk(action: str) -> Iterator[None]:
    """Turn a failure for lack of space into an OSError that says which `action` failed.

    The C++ compiler reports a full disk only in its output, which torch wraps in its own error.
    """
    try:
        yield
    except Exception as error:
        for code, messages in _MESSAGES.items():
            if any(message in str(error) for message in messages):
                raise OSError(code, f"{os.strerror(code)} while {action}.") from error
        raise
