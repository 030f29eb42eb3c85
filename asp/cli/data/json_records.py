"""The records of JSON and JSON Lines, without holding the file."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asp.cli.data.decoding import LONGEST_RECORD
from asp.cli.data.fields import Record, is_turn

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN = re.compile(r"[\s,]*")
_LISTS = "data|rows|records|items|examples|instances|samples|documents|texts|train"
_SCALAR = r'(?:"(?:[^"\\]|\\.)*"|[\w.+-]+)'
_WRAPPER = re.compile(
    rf'\{{\s*(?:{_SCALAR}\s*:\s*{_SCALAR}\s*,\s*)*"(?:{_LISTS})"\s*:\s*(?=\[)', re.I
)
_AHEAD = 2**12


def starts_with_record(line: str) -> bool:
    if line.startswith('{"') and not line.endswith("\n"):
        return True  # the first part of a long one
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def json_records(pieces: Iterator[str], path: Path, *, may_be_wrapped: bool) -> Iterator[Record]:
    """A record may span lines. An array stands for its elements, as does `{"data": [...]}`."""
    text, in_array = _Text(pieces, path), False
    is_wrapped = may_be_wrapped and not text.has_second_line() and text.skip(_WRAPPER)
    while character := text.next_character():
        if character == "[" and not in_array and not text.starts_with_turns():
            in_array = text.skip(re.compile(r"\["))
        elif character == "]" and in_array:
            in_array = not text.skip(re.compile("]"))
            if is_wrapped:
                return
        else:
            yield Record(f"line {text.line}", text.value())
    if in_array:
        raise ValueError(f"{path} is cut short: its array has no end. Copy it again.")


class _Text:
    def __init__(self, pieces: Iterator[str], path: Path) -> None:
        self._pieces, self._path = pieces, path
        self._held, self._at, self.line = "", 0, 1

    def next_character(self) -> str:
        while self.skip(_BETWEEN) and len(self._held) - self._at < _AHEAD and self._read_more():
            pass
        return self._held[self._at : self._at + 1]

    def skip(self, pattern: re.Pattern[str]) -> bool:
        if found := pattern.match(self._held, self._at):
            self._advance(found.end())
        return bool(found)

    def has_second_line(self) -> bool:
        """Whether it starts as JSON Lines do."""
        self.next_character()
        self._read_more()
        first, _, rest = self._held[self._at :].partition("\n")
        return bool(rest.strip()) and starts_with_record(first + "\n")

    def starts_with_turns(self) -> bool:
        """Whether the array that starts here is one conversation."""
        try:
            return is_turn(_DECODER.raw_decode(self._held[self._at + 1 :][:_AHEAD].lstrip())[0])
        except (ValueError, RecursionError):
            return False

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._held, self._at)
            except RecursionError:
                raise ValueError(
                    f"{self._path} is nested too deeply at line {self.line}."
                ) from None
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(self._held) - error.pos < 16
                line = self.line + self._held.count("\n", self._at, error.pos)
                if not (is_cut and self._read_more()):
                    raise ValueError(
                        f"{self._path} is not valid JSON at line {line}: "
                        f"{error.msg.removesuffix(' at')}. Mend or remove that record."
                    ) from error
            else:
                self._advance(end)
                return value

    def _advance(self, end: int) -> None:
        self.line += self._held.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        """As much again as is held, so that a long record is not parsed over and over."""
        rest, added, size = self._held[self._at :], [], 0
        if len(rest) > LONGEST_RECORD:
            raise ValueError(
                f"{self._path}: the record at line {self.line} has over {LONGEST_RECORD:,} "
                "characters. Save it as JSON Lines, a text to a line."
            )
        for piece in self._pieces:
            added.append(piece)
            if (size := size + len(piece)) >= max(len(rest), _AHEAD):
                break
        self._held, self._at = rest + "".join(added), 0
        return bool(added)
