"""Reads CSV, TSV and Excel files as spreadsheets save them.

Such a table may have any of four separators, titles and empty rows above its header, or no header
at all. Throughout this file, `fields` holds the column names that the user asked for, if any, as
with the command line's --field. `TEXT_NAMES` are the usual names of a text column, such as "text".

A *known* column name is a common one, one in snake_case, or one of `fields`. `normalize_name`
strips and lowercases a cell. A column is *prose* if its median text has at least three words.

The readers yield each row with its position, such as "row 3", for error messages. `file.head` is a
preview of a text file's start.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from asp._optional import require
from asp.data.fields import TEXT_NAMES, ReadOptions, is_column_name, is_number, is_prose
from asp.data.samples import Records, normalize_name
from asp.data.text_files import MAX_RECORD, TextFile

_SEPARATORS = "\t;|,"  # In order of preference.
_NO_SEPARATOR = "\x1f"  # A character that text never has, for reading a table of one column.
_TITLE_ROWS = 10  # The header, and any titles above it, must be within this many rows of the top.
_HEAD_ROWS = 30  # How many rows are read to judge which of the top rows is the header.
_Row = tuple[str, list[str]]  # A position for messages, and the cells.


def starts_with_header(text: str, fields: list[str]) -> bool:
    """Tell whether the first line is clearly a header of several columns, and not running text.

    It needs two known names, or one from `TEXT_NAMES` or `fields`, and no number or sentence.
    """
    first_line = text.partition("\n")[0].replace('"', "")
    names = list(map(normalize_name, re.split(f"[{_SEPARATORS}]", first_line)))
    known = {name for name in names if is_column_name(name, fields)}
    has_names = len(known) > 1 or (len(names) > 1 and not known.isdisjoint((*TEXT_NAMES, *fields)))
    return has_names and not any(map(_looks_like_value, names))


def csv_records(file: TextFile, fields: list[str]) -> Records:
    """Yield each row below the header as a dict."""
    return _named_rows(_csv_rows(file, _find_separator(file.head, fields)), file.path, fields)


def excel_records(path: Path, options: ReadOptions) -> Records:
    """Choose the sheet that holds the data, and yield each row below its header as a dict."""
    openpyxl = require("openpyxl", "reading Excel files", extra="data")
    with path.open("rb") as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except Exception as error:  # openpyxl passes on the errors of zipfile and its XML parser.
            raise ValueError(f"{path} cannot be read ({error}). Save it as CSV.") from error
        sheets, with_header = {}, []
        for sheet in book:
            sheet.reset_dimensions()  # Some programs write a wrong size, which would hide rows.
            if sheet.sheet_state == "visible" and any(map(any, sheet.values)):
                sheets[name := normalize_name(sheet.title)] = sheet
                top = itertools.chain(*itertools.islice(sheet.values, _TITLE_ROWS))
                # Prefer sheets with a column name that the user gave, or that usually holds text.
                # This rules out a sheet of remarks beside the data.
                if any(options.may_read(normalize_name(cell)) for cell in top):
                    with_header.append(name)
        if not sheets:
            return
        # This picks the sheet that --field names, or else one that is named after a split such as
        # "train". It raises if the choice is unclear.
        name = options.choose_part(with_header or list(sheets), path)
        rows = (
            (f"row {number}", ["" if cell is None else str(cell) for cell in cells])
            for number, cells in enumerate(sheets[name].values, 1)
        )
        # --field reviews.text means the column "text" of the sheet "reviews". So look for "text" in
        # the header, and nest each record under the sheet's name to give it the full name.
        fields = [field.removeprefix(f"{name}.") for field in options.fields]
        for position, record in _named_rows(rows, path, fields):
            yield position, record if fields == options.fields else {name: record}


def _csv_rows(file: TextFile, separator: str) -> Iterator[_Row]:
    """Yield each row's position and cells, and raise for invalid quoting."""
    csv.field_size_limit(MAX_RECORD)
    lines = file.lines()
    while True:
        # A row with a stray quote must be read again, so keep an iterator at its first line.
        lines, rewound = itertools.tee(lines)
        try:
            cells = next(csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True))
        except StopIteration:
            return
        except csv.Error as error:
            lines, line = rewound, next(rewound)
            # Most TSV files have no quoting, so in a TSV file or a single column, a stray quote is
            # read as ordinary text.
            if separator not in ("\t", _NO_SEPARATOR):
                raise ValueError(
                    f"{file.path} is not a valid table at line {file.line} ({error}). Put texts in "
                    "double quotes, and double the quotes inside them."
                ) from error
            cells = line.rstrip("\n").split(separator)
        position = file.end_record()
        # Skip Excel's "sep=;" hint, and the Markdown code fence around a pasted table.
        if not re.fullmatch(r"sep=.?|```\w*", "".join(cells)):
            yield position, cells


def _named_rows(rows: Iterable[_Row], path: Path, fields: list[str]) -> Records:
    """Name each row's cells by the header, or "1", "2" and so on if there is no header."""
    rows = (row for row in rows if _count_filled(row[1]))
    head = list(itertools.islice(rows, _HEAD_ROWS))
    start = _find_header([cells for _, cells in head], fields)
    if start is None:
        header = [""] * max((len(cells) for _, cells in head), default=0)
    else:
        header, head = list(map(normalize_name, head[start][1])), head[start + 1 :]
    names = [name or str(number) for number, name in enumerate(header, 1)]
    # A repeated name is an error if that column may be read. Otherwise it gets its column's number.
    if twice := [name for name in (*TEXT_NAMES, *fields) if names.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {twice[0]!r}. Rename one.")
    names = [f"{name} {i + 1}" if name in names[:i] else name for i, name in enumerate(names)]
    for position, cells in itertools.chain(head, rows):
        if _count_filled(cells[len(names) :]):
            raise ValueError(
                f"{path} is not a valid table at {position} ({len(cells)} cells for {len(names)} "
                "columns). Put texts that contain the separator in double quotes."
            )
        if list(map(normalize_name, cells)) != header:  # Concatenated files repeat their header.
            yield position, dict(itertools.zip_longest(names, cells[: len(names)]))


def _find_separator(head: str, fields: list[str]) -> str:
    """Detect the separator from a line that `starts_with_header` accepts, or else from the rows."""
    top = head.split("\n")[:_TITLE_ROWS]
    lines = [line for line in top if starts_with_header(line, fields)][:1]
    if not lines:
        # Remove quoted cells, and punctuation that is followed by a space as in a sentence. Both
        # would mislead `csv.Sniffer`.
        bare = re.sub(r"(?<!\d)[,;|] (?!\d)", " ", re.sub(r'"[^"]*"', "0", head))
        lines = [line for line in bare.split("\n")[:200] if line.strip()]
        # The first lines may be titles, and the last may be cut short.
        lines = lines[min(_TITLE_ROWS, len(lines) // 3) : max(_TITLE_ROWS, len(lines) - 1)]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        separators_only = re.sub(f"[^{_SEPARATORS}\n]+", "x", "\n".join(lines))
        return sniffer.sniff(separators_only, _SEPARATORS).delimiter
    except csv.Error:
        return _NO_SEPARATOR


def _find_header(rows: list[list[str]], fields: list[str]) -> int | None:
    """Return the index of the header row, or None if the table seems to have no header.

    A row is judged by its own cells and by the values below them. If several rows qualify, the one
    with the most filled cells wins, then the one with the most known column names, then the first.
    """
    rows, scores = [list(map(normalize_name, row)) for row in rows], {}
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        below = (other for other in rows[index + 1 :] if other != row)
        # Map each cell of the row to the values below it. A cell that recurs in its column is left
        # out, because it is a value such as a class label, and not a column name.
        columns = {
            name: list(filter(None, values))
            for name, *values in itertools.zip_longest(row, *below)
            if name and name not in values
        }
        known = [name for name in columns if is_column_name(name, fields)]
        # A row that looks like data can still be a header, since a survey's header has whole
        # questions. It then needs a known column name with sentences below it.
        if any(map(_looks_like_value, row)):
            is_header = any(is_prose(columns[name]) for name in known)
        else:
            is_header = bool(known) or _hold_typed_values(columns.values())
        is_certain = len(known) > 1 or not {"text", *fields}.isdisjoint(known)
        width = _count_filled(row)
        has_only_titles_above = all(_count_filled(above) < width for above in rows[:index])
        if is_header and (is_certain or has_only_titles_above):
            scores[index] = (width, len(known), -index)
    return max(scores, key=scores.__getitem__, default=None)


def _hold_typed_values(columns: Collection[list[str]]) -> bool:
    """Tell whether a column holds numbers, or at least two columns hold prose or categories.

    A column holds categories if it has less than half as many distinct values as cells. A row of
    short words above such columns is unlike the data, and so is probably the header.
    """
    has_numbers = any(values and all(map(is_number, values)) for values in columns)
    typed = sum(is_prose(values) or len(set(values)) < len(values) / 2 for values in columns)
    return has_numbers or typed > 1


def _looks_like_value(cell: str) -> bool:
    """Tell whether a cell is a number or a sentence, and so is unlikely to be a column name."""
    return is_number(cell) or len(cell.split()) > 3 or cell.endswith(("!", "?"))


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
