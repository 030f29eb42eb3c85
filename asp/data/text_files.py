"""Decompress and decode a text file, without holding more than one record of it."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

LONGEST_RECORD, PIECE = 2**24, 2**16  # Both are in characters.
OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError)
# The middle of a long ASCII run. Its length is even, so that UTF-16 stays aligned without it.
_ASCII_RUN = re.compile(rb"(?<=[\t-~]{48})(?:[\t-~]{2}){1,2048}(?=[\t-~]{48})")
_LEAST_CONFIDENCE = 0.005  # A file that mixes two encodings scores lower.


class TextFile:
    """An open file that is never rewound, since it may be a pipe. `head` previews its start."""

    def __init__(self, path: Path, content: Any, encoding: str | None) -> None:
        self.path, self.line, self._record_size = path, 0, 0
        self.error: Exception | None = None  # The JSON parser hides the errors of its input.
        content = io.BufferedReader(content, 2**20)
        self.encoding = encoding or _detect_encoding(content.peek())
        preview = io.TextIOWrapper(io.BytesIO(content.peek()), self.encoding, errors="replace")
        self.head = _clean(preview.read(4 * PIECE)).lstrip()
        self._stream = io.TextIOWrapper(content, self.encoding)

    def lines(self, longest: int = LONGEST_RECORD + 1) -> Iterator[str]:
        """Yield the lines. A line of more than `longest` characters comes in pieces."""
        starts_line = True
        try:
            while piece := self._stream.readline(longest):
                self.line, starts_line = self.line + starts_line, piece.endswith("\n")
                self._record_size += len(piece)
                if self._record_size > LONGEST_RECORD:
                    raise ValueError(
                        f"{self.path} has a record of over {LONGEST_RECORD:,} characters at line "
                        f"{self.line}. Split it."
                    )
                yield _clean(piece)
        except Exception as error:
            self.error = error
            raise

    def end_record(self) -> str:
        """Reset the size limit for the next record, and return the position for messages."""
        self._record_size = 0
        return f"line {self.line}"


def _detect_encoding(head: bytes) -> str:
    # ASCII says nothing about the encoding, and much of it would outvote the bytes that do.
    is_ascii = head.isascii() and head.count(0) <= len(head) // 32
    evidence = b"" if is_ascii else _ASCII_RUN.sub(b"", head)
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(evidence, encoding_era=era, prefer_superset=True, compat_names=False)
    if found["encoding"] is None or found["confidence"] < _LEAST_CONFIDENCE:
        raise UnicodeError
    return found["encoding"]


def _clean(text: str) -> str:
    """Remove NUL padding, and the byte-order marks that concatenated files have throughout."""
    return text.replace("\ufeff", "").replace("\0", "")
