"""The rows of CSV and TSV, as spreadsheets and programs save them."""

from __future__ import annotations

import collections
import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from asp.cli.data.decoding import LONGEST_RECORD
from asp.cli.data.fields import Record, is_number, normal_name

_SEPARATORS, _ONE_COLUMN = "\t;,|", "\x1f"
_SAMPLED_LINES, _TITLE_ROWS, _WORDS_IN_A_NAME = 200, 10, 3
_Row = list[str]


def table_records(pieces: Iterator[str], path: Path, names: Collection[str]) -> Iterator[Record]:
    """`names` are those by which the header is known, below a title."""
    csv.field_size_limit(LONGEST_RECORD)
    lines = _whole_lines(pieces, path)
    head = list(itertools.islice(lines, _SAMPLED_LINES))
    separators = _SEPARATORS
    if head and (stated := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):  # Excel's hint
        separators, head[0] = stated[1], "\n"
    samples = {each: _sample(head, each) for each in separators + _ONE_COLUMN}
    separator, skipped, header = _named_header(samples, names) or _likely_header(samples)
    for name in set(names).intersection(header):
        if header.count(name) > 1:
            raise ValueError(f"{path} has two columns named {name!r}. Rename one.")
    reader = _reader(itertools.chain(head, lines), separator, _has_quoting(head, separator))
    try:
        for row in itertools.islice(filter(_is_filled, reader), skipped, None):
            if _is_filled(row[len(header) :]):
                raise csv.Error(f"{len(row)} cells for {len(header)} columns")
            if not (skipped and list(map(normal_name, row)) == header):  # joined files repeat it
                cells = {name: cell for name, cell in zip(header, row, strict=False) if name}
                yield Record(f"line {reader.line_num}", dict.fromkeys(filter(None, header)) | cells)
    except csv.Error as error:
        raise ValueError(
            f"{path} is not a valid table at line {reader.line_num} ({error}). "
            "Put texts in double quotes, and double the quotes inside them."
        ) from error


def _named_header(
    samples: dict[str, list[_Row]], names: Collection[str]
) -> tuple[str, int, _Row] | None:
    """The separator, the number of rows before the data, and the columns' names."""
    found = [
        (separator, at + 1, header)
        for separator, rows in samples.items()
        for at, row in enumerate(rows[:_TITLE_ROWS])
        if not set(header := list(map(normal_name, row))).isdisjoint(names)
        and (len(row) > 1 or separator == _ONE_COLUMN)
        and (at == 0 or not _is_data(row))
    ]
    return max(found, key=lambda each: (sum(map(bool, each[2])), -each[1]), default=None)


def _likely_header(samples: dict[str, list[_Row]]) -> tuple[str, int, _Row]:
    for separator, rows in samples.items():
        widths = collections.Counter(map(len, rows)).most_common(1)
        width = widths[0][0] if widths else 1
        starts = (
            at
            for at, row in enumerate(rows[:_TITLE_ROWS])
            if len(row) == width and sum(map(bool, row)) > (width > 1)
        )
        start = next(starts, None)
        is_regular = start is not None and all(len(row) == width for row in rows[start:-1])
        if start is not None and is_regular and (width > 1 or separator == _ONE_COLUMN):
            if _is_data(rows[start]) or len(rows) == start + 1:
                return separator, start, [str(number + 1) for number in range(width)]
            return separator, start + 1, list(map(normal_name, rows[start]))
    return _ONE_COLUMN, 0, ["1"]


def _is_data(row: _Row) -> bool:
    return any(
        is_number(cell)
        or len(cell.split()) > _WORDS_IN_A_NAME
        or cell.rstrip().endswith(("!", "?"))
        for cell in row
    )


def _sample(head: list[str], separator: str) -> list[_Row]:
    reader = _reader(head, separator, _has_quoting(head, separator), strict=False)
    return list(filter(_is_filled, reader))


def _has_quoting(head: list[str], separator: str) -> bool:
    """Many TSV files take a quote for text."""
    try:
        collections.deque(_reader(head, separator, True), maxlen=0)
    except csv.Error as error:
        is_cut = len(head) == _SAMPLED_LINES and "end of data" in str(error)
        return is_cut or separator not in ("\t", _ONE_COLUMN)
    return True


def _reader(lines: Iterable[str], separator: str, has_quoting: bool, strict: bool = True) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=separator, quoting=quoting, strict=strict, skipinitialspace=True
    )


def _is_filled(row: _Row) -> bool:
    return any(cell.strip() for cell in row)


def _whole_lines(pieces: Iterator[str], path: Path) -> Iterator[str]:
    line = ""
    for piece in pieces:
        line += piece.replace("\0", "")
        if len(line) > LONGEST_RECORD:
            raise ValueError(f"{path} has a row of over {LONGEST_RECORD:,} characters. Split it.")
        if line.endswith("\n"):
            yield line.rstrip(" \n") + "\n"
            line = ""
    if line:
        yield line
