"""Read CSV, TSV and Excel files, and find their header among titles and empty rows."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from asp.data.fields import METADATA, PAIR_ENDS, PAIR_STARTS, TEXTS, is_number, is_prose
from asp.data.samples import normal_name
from asp.data.text_files import LONGEST_RECORD, TextFile

_SEPARATORS, _ONE_COLUMN = "\t;|,", "\x1f"
TITLE_ROWS, _SAMPLED_ROWS = 10, 30
_COLUMN_NAMES = {*TEXTS, *PAIR_STARTS, *PAIR_ENDS, "review", "comment", "message", "tweet"}
_COLUMN_NAMES |= {"title", "description", "summary", "abstract", "caption", "feedback", "article"}
Row = tuple[str, list[str]]  # A position for messages, and the cells.


def starts_with_header(head: str, fields: list[str]) -> bool:
    """Tell a table from plain text. Excel saves its "Unicode text" tables as .txt."""
    first_line = head.partition("\n")[0].replace('"', "")
    names = list(map(normal_name, re.split(f"[{_SEPARATORS}]", first_line)))
    known = {name for name in names if _is_known(name, fields)}
    has_names = len(known) > 1 or (len(names) > 1 and not known.isdisjoint((*TEXTS, *fields)))
    return has_names and not any(map(_is_value, names))


def csv_rows(file: TextFile, fields: list[str]) -> Iterator[Row]:
    csv.field_size_limit(LONGEST_RECORD)
    separator, lines = _separator(file.head, fields), file.lines()
    while True:
        lines, rewound = itertools.tee(lines)
        try:
            cells = next(csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True))
        except StopIteration:
            return
        except csv.Error as error:
            lines, line = rewound, next(rewound)
            # Most TSV files have no quoting, so a quote that encloses no cell is text.
            if separator not in ("\t", _ONE_COLUMN):
                raise ValueError(
                    f"{file.path} is not a valid table at line {file.line} ({error}). Put texts in "
                    "double quotes, and double the quotes inside them."
                ) from error
            cells = line.rstrip("\n").split(separator)
        place = file.end_record()
        if not re.fullmatch(r"sep=.?|```\w*", "".join(cells)):  # Excel's hint, or a code fence.
            yield place, cells


def table_records(
    rows: Iterable[Row], source: Path, fields: list[str]
) -> Iterator[tuple[str, Any]]:
    """Name each row's cells by the header, or "1", "2" and so on if there is none."""
    rows = (row for row in rows if _width(row[1]))
    head = list(itertools.islice(rows, _SAMPLED_ROWS))
    start = _find_header([cells for _, cells in head], fields)
    if start is None:
        header = [""] * max((len(cells) for _, cells in head), default=0)
    else:
        header, head = list(map(normal_name, head[start][1])), head[start + 1 :]
    names = [name or str(number) for number, name in enumerate(header, 1)]
    if twice := [name for name in names if names.count(name) > 1 and name in (*TEXTS, *fields)]:
        raise ValueError(f"{source} has two columns named {twice[0]!r}. Rename one.")
    names = [f"{name} {i + 1}" if name in names[:i] else name for i, name in enumerate(names)]
    for place, cells in itertools.chain(head, rows):
        if _width(cells[len(names) :]):
            raise ValueError(
                f"{source} is not a valid table at {place} ({len(cells)} cells for {len(names)} "
                "columns). Put texts that contain the separator in double quotes."
            )
        if list(map(normal_name, cells)) != header:  # Concatenated files repeat their header.
            yield place, dict(itertools.zip_longest(names, cells[: len(names)]))


def _separator(head: str, fields: list[str]) -> str:
    """Sniff the header alone if its names are known, and otherwise the rows below any title."""
    top = head.split("\n")[:TITLE_ROWS]
    lines = [line for line in top if starts_with_header(line, fields)][:1]
    if not lines:
        # Quoted cells and the punctuation of prose would mislead the sniffer.
        bare = re.sub(r"(?<!\d)[,;|] (?!\d)", " ", re.sub(r'"[^"]*"', "0", head))
        lines = [line for line in bare.split("\n")[:200] if line.strip()]
        lines = lines[min(TITLE_ROWS, len(lines) // 3) : max(TITLE_ROWS, len(lines) - 1)]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        skeleton = re.sub(f"[^{_SEPARATORS}\n]+", "x", "\n".join(lines))
        return sniffer.sniff(skeleton, _SEPARATORS).delimiter
    except csv.Error:
        return _ONE_COLUMN


def _find_header(rows: list[list[str]], fields: list[str]) -> int | None:
    """Return the header's index. A row is data unless its names or its columns show otherwise."""
    rows, scores = [list(map(normal_name, row)) for row in rows], {}
    for index, row in enumerate(rows[:TITLE_ROWS]):
        below = (other for other in rows[index + 1 :] if other != row)
        columns = {  # A cell that recurs in its column is a value, such as a label.
            name: list(filter(None, values))
            for name, *values in itertools.zip_longest(row, *below)
            if name and name not in values
        }
        known = [name for name in columns if _is_known(name, fields)]
        if any(map(_is_value, row)):  # A survey's header has whole questions beside its names.
            is_header = any(is_prose(columns[name]) for name in known)
        else:
            is_header = bool(known) or _differ_from_names(columns.values())
        is_certain = len(known) > 1 or not {"text", *fields}.isdisjoint(known)
        has_only_titles_above = all(_width(above) < _width(row) for above in rows[:index])
        if is_header and (is_certain or has_only_titles_above):
            scores[index] = (_width(row), len(known), -index)
    return max(scores, key=scores.__getitem__, default=None)


def _differ_from_names(columns: Collection[list[str]]) -> bool:
    """Tell whether a column holds numbers, or at least two columns hold prose or categories."""
    has_numbers = any(values and all(map(is_number, values)) for values in columns)
    unlike = sum(is_prose(values) or len(set(values)) < len(values) / 2 for values in columns)
    return has_numbers or unlike > 1


def _is_known(name: str, fields: list[str]) -> bool:
    is_common = name in _COLUMN_NAMES or (" " not in name and bool(METADATA.fullmatch(name)))
    is_identifier = name.isidentifier() and "_" in name and not re.search(r"\d\d", name)
    return is_common or is_identifier or (name in fields and not name.isdigit())


def _is_value(cell: str) -> bool:
    return is_number(cell) or len(cell.split()) > 3 or cell.endswith(("!", "?"))


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
