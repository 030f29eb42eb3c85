"""A text file's characters, a piece at a time."""

from __future__ import annotations

import gzip
import io
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

LONGEST_RECORD = 2**24  # characters
_HEAD, _PIECE, _START = 2**20, 2**16, 2**8
_MOST_CHAOS = 0.2  # charset-normalizer's own bound
# Among all code pages, a short Western text is often taken for another's.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def pieces_of(path: Path, encodings: set[str]) -> Iterator[str]:
    """Lines that end in "\\n"; a very long one comes in parts. It notes the encoding."""
    line = 0
    with path.open("rb", buffering=_HEAD) as file:  # never rewound, as it may be a pipe
        content: Any = file
        try:
            if content.peek().startswith(b"\x1f\x8b"):
                content = io.BufferedReader(gzip.GzipFile(fileobj=file), _HEAD)
            encodings.add(encoding := _encoding_of(content.peek()))
            with io.TextIOWrapper(content, encoding) as stream:
                while piece := stream.readline(_PIECE):
                    if "\0" in piece and piece.count("\0") > 2 + len(piece) // 8:
                        raise UnicodeError
                    yield piece.replace("\ufeff", "")  # joined files have a BOM each
                    line += piece.endswith("\n")
        except UnicodeError as error:
            where = f" after line {line}" if line else ""
            raise ValueError(f"{path} is not readable text{where}. Save it as UTF-8.") from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is a damaged gzip file ({error}). Copy it again.") from error


def _encoding_of(head: bytes) -> str:
    """UTF-8 comes first, also with stray bytes, which as cp1252 would be garbled in silence."""
    valid = head.decode(errors="ignore")
    stray, beyond_ascii = (
        len(head) - len(valid.encode()),
        len(valid) - len(valid.encode("ascii", "ignore")),
    )
    if b"\0" not in head[:_START] and stray <= beyond_ascii:
        return "utf-8"
    if len(head) >= _PIECE:  # it may end inside a character, or between two surrogates
        ends = range(len(head) // 4 * 4, 0, -4)
        head = head[: next((end for end in ends if max(head[end - 2 : end]) < 0xD8), None)]
    matches = from_bytes(
        head, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    if (best := matches.best()) is None or (best.chaos > _MOST_CHAOS and not best.bom):
        raise UnicodeError
    return best.encoding.replace("_", "-")
