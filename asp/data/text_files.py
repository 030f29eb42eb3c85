"""Decompresses and decodes a text file, without holding more than one record of it in memory.

A record is the unit that the caller parses: a line, a table's row or a JSON value.
"""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

MAX_RECORD = 2**24  # In characters.
CHUNK = 2**16  # The `max_length` for callers of `lines` that accept a long line in pieces.
DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# Matches the middle of a long run of ASCII. It matches an even number of bytes, so that UTF-16
# stays aligned when the match is removed.
_ASCII_RUN = re.compile(rb"(?<=[\t-~]{48})(?:[\t-~]{2}){1,2048}(?=[\t-~]{48})")
_MIN_CONFIDENCE = 0.005  # chardet's confidence falls below this if a file mixes encodings.


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextFile]:
    """Open a text file, which may be compressed. Errors from reading it become ValueErrors.

    If `encoding` is None, it is detected from the start of the file.
    """
    file = None
    try:
        with DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as content:
            yield (file := TextFile(path, content, encoding))
    except UnicodeError as error:
        where = f" after line {file.line}" if file and file.line else ""
        raise ValueError(
            f"{path} is not readable text{where}. Save it as UTF-8, or pass --encoding."
        ) from error
    except RecursionError:  # The JSON parsers raise this.
        raise ValueError(f"{path} is nested too deeply. Flatten its records.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
        kind = "gzip" if path.suffix.lower() == ".gz" else "compressed"
        raise ValueError(f"{path} is a damaged {kind} file ({error}). Copy it again.") from error


class TextFile:
    """An open text file. It is never rewound, since it may be a pipe.

    Attributes:
        head: A preview of the file's start, for recognizing its format.
        line: The number of the last line that was read, counting from 1.
        error: The error that `lines` raised, if any. It is kept here because a JSON parser that
            reads from `lines` catches it and raises a less helpful error.
    """

    def __init__(self, path: Path, content: Any, encoding: str | None) -> None:
        self.path, self.line, self._record_size = path, 0, 0
        self.error: Exception | None = None
        content = io.BufferedReader(content, 2**20)
        self.encoding = encoding or _detect_encoding(content.peek())
        preview = io.TextIOWrapper(io.BytesIO(content.peek()), self.encoding, errors="replace")
        self.head = _clean(preview.read(4 * CHUNK)).lstrip()
        self._stream = io.TextIOWrapper(content, self.encoding)

    def lines(self, max_length: int = MAX_RECORD + 1) -> Iterator[str]:
        """Yield the lines, splitting any that has more than `max_length` characters.

        Raises a ValueError if over MAX_RECORD characters are read between calls of `end_record`.
        """
        starts_line = True
        try:
            while piece := self._stream.readline(max_length):
                self.line, starts_line = self.line + starts_line, piece.endswith("\n")
                self._record_size += len(piece)
                if self._record_size > MAX_RECORD:
                    raise ValueError(
                        f"{self.path} has a record of over {MAX_RECORD:,} characters at line "
                        f"{self.line}. Split it."
                    )
                yield _clean(piece)
        except Exception as error:
            self.error = error
            raise

    def end_record(self) -> str:
        """Start counting the next record's size, and return the current position for messages."""
        self._record_size = 0
        return f"line {self.line}"


def _detect_encoding(head: bytes) -> str:
    """Return the encoding of a file that starts with `head`, or raise a UnicodeError."""
    # ASCII looks the same in most encodings, and long runs of it would drown out the bytes that
    # reveal the encoding. So those runs are shortened. For pure ASCII chardet gets no bytes, and
    # then answers UTF-8. Text with many NUL bytes is not taken for ASCII, as it is UTF-16 or
    # UTF-32.
    is_ascii = head.isascii() and head.count(0) <= len(head) // 32
    evidence = b"" if is_ascii else _ASCII_RUN.sub(b"", head)
    era = chardet.EncodingEra.MODERN_WEB  # Consider only encodings that are still in common use.
    found = chardet.detect(evidence, encoding_era=era, prefer_superset=True, compat_names=False)
    if found["encoding"] is None or found["confidence"] < _MIN_CONFIDENCE:
        raise UnicodeError
    return found["encoding"]


def _clean(text: str) -> str:
    """Remove NUL padding, and the byte-order marks that concatenated files have throughout."""
    return text.replace("\ufeff", "").replace("\0", "")
