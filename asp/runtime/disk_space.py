"""Reports a full disk as the cause of a failure, whichever tool ran into it."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

# The error code for each text that means a lack of space. The last is how a program that was
# killed by SIGXFSZ is reported.
_CODES = {os.strerror(code): code for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)}
_CODES["File size limit exceeded"] = errno.EFBIG


@contextlib.contextmanager
def reporting_full_disk(action: str) -> Iterator[None]:
    """Turn a failure for lack of space into an OSError that says which `action` failed.

    The C++ compiler reports a full disk only in its output, which torch wraps in its own error. So
    the cause is recognized by its text.
    """
    try:
        yield
    except Exception as error:
        for text, code in _CODES.items():
            if text in str(error):
                raise OSError(code, f"{os.strerror(code)} while {action}.") from error
        raise
