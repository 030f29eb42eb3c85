"""Stream the records of a file, a folder or a hub data set."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from asp._optional import require
from asp.data.fields import PAIR_STARTS, TEXTS, Request
from asp.data.folders import ARROW, DATA, JSON, TABLES, WORKBOOKS, files_in, suffix_of
from asp.data.json_records import choose_part, json_records
from asp.data.media import KINDS
from asp.data.samples import normal_name
from asp.data.tables import TITLE_ROWS, csv_rows, starts_with_header, table_records
from asp.data.text_files import DAMAGE, OPENERS, PIECE, TextFile

_UNREADABLE = (".xls", ".ods", ".doc", ".docx", ".pdf", ".zip", ".tar")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
_ROWS_AT_ONCE = 64
Records = Iterator[tuple[str, Any]]  # Each record comes with its position, for messages.


def records_of(path: Path, request: Request, notes: set[str]) -> Records:
    """Yield the records, and add the encodings and the split that were chosen to `notes`."""
    hub_name = _HUB_NAME.fullmatch(path.as_posix())
    if path.is_dir():
        files, split = files_in(path, request)
        notes.update([f"{split} split"] if split else [])
        for file in files:
            yield from records_of(file, request, notes)
    elif path.exists():
        yield from ((f"{at} of {path}", record) for at, record in _file(path, request, notes))
    elif hub_name and not path.parent.is_dir() and suffix_of(path) not in (*DATA, *KINDS):
        failure = f"{hub_name[1]!r} is no file or folder, and the hub does not give it either"
        rows = _numbered(_hub_rows(hub_name[1], hub_name[2], request, notes), failure)
        yield from ((f"{at} of {path}", record) for at, record in rows)
    else:
        raise FileNotFoundError(f"{str(path)!r}: no such file or folder.")


def _file(path: Path, request: Request, notes: set[str]) -> Records:
    suffix = suffix_of(path)
    if suffix in _UNREADABLE:
        raise ValueError(f"asp does not read {path}. Save it as CSV, .xlsx or plain text.")
    if suffix in KINDS:
        yield "the content", {KINDS[suffix]: path}
    elif suffix in WORKBOOKS:
        yield from _workbook(path, request)
    elif suffix in (".parquet", *ARROW):
        yield from _numbered(_arrow_rows(path), f"{path} cannot be read")
    else:
        yield from _text_file(path, request, notes)


def _text_file(path: Path, request: Request, notes: set[str]) -> Records:
    suffix, file = suffix_of(path), None
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as content:
            file = TextFile(path, content, request.encoding)
            notes.add(file.encoding)
            if suffix in JSON or re.match(r'(\[\s*)?\{\s*"[^"\n]*"\s*:', file.head):
                yield from json_records(file, request)
            elif suffix in TABLES or starts_with_header(file.head, request.fields):
                yield from table_records(csv_rows(file, request.fields), path, request.fields)
            else:
                yield from ((file.end_record(), line) for line in file.lines(PIECE))
    except UnicodeError as error:
        where = f" after line {file.line}" if file and file.line else ""
        raise ValueError(
            f"{path} is not readable text{where}. Save it as UTF-8, or pass --encoding."
        ) from error
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply. Flatten its records.") from None
    except DAMAGE as error:
        kind = "gzip" if path.suffix.lower() == ".gz" else "compressed"
        raise ValueError(f"{path} is a damaged {kind} file ({error}). Copy it again.") from error


def _workbook(path: Path, request: Request) -> Records:
    openpyxl = require("openpyxl", "reading Excel files", extra="data")
    with path.open("rb") as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except Exception as error:  # openpyxl passes on the errors of zipfile and its XML parser.
            raise ValueError(f"{path} cannot be read ({error}). Save it as CSV.") from error
        for sheet in book:
            sheet.reset_dimensions()  # Some programs write a wrong size, which would hide rows.
        visible = (sheet for sheet in book if sheet.sheet_state == "visible")
        sheets = {
            normal_name(sheet.title): sheet for sheet in visible if any(map(any, sheet.values))
        }
        if not sheets:
            return
        # A sheet of notes beside the data has none of the expected column names.
        expected = set(request.fields or (*TEXTS, *PAIR_STARTS))
        with_header = [
            name
            for name, sheet in sheets.items()
            if any(
                expected & set(map(normal_name, row)) for row in islice(sheet.values, TITLE_ROWS)
            )
        ]
        name = choose_part(with_header or list(sheets), request, str(path))
        fields = [field.removeprefix(f"{name}.") for field in request.fields]
        rows = (
            (f"row {number}", ["" if cell is None else str(cell) for cell in cells])
            for number, cells in enumerate(sheets[name].values, 1)
        )
        for place, record in table_records(rows, path, fields):
            yield place, record if fields == request.fields else {name: record}


def _arrow_rows(path: Path) -> Iterator[Any]:
    arrow, parquet = (
        require(name, "reading Parquet or Arrow", extra="data")
        for name in ("pyarrow", "pyarrow.parquet")
    )
    with arrow.memory_map(str(path)) as file:
        if suffix_of(path) == ".parquet":
            reader = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
            batches = reader.iter_batches(_ROWS_AT_ONCE)
        elif file.read_at(6, 0) == b"ARROW1":  # Arrow has a file format and a stream format.
            reader = arrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = arrow.ipc.open_stream(file)
        for batch in batches:
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                yield from batch.slice(start, _ROWS_AT_ONCE).to_pylist()


def _hub_rows(name: str, subset: str | None, request: Request, notes: set[str]) -> Iterator[Any]:
    datasets = require("datasets", "reading a hub data set", extra="data")
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # It logs each error that it raises.
    splits = datasets.load_dataset(name, subset, streaming=True)
    split = next(s for wanted in (*request.splits, "") for s in splits if s.startswith(wanted))
    notes.add(f"{split} split")
    rows = splits[split]
    for row in rows.decode(False) if rows.features else rows:
        for cell in row.values():
            if isinstance(cell, dict) and cell.keys() == {"bytes", "path"} and not cell["bytes"]:
                with datasets.utils.file_utils.xopen(
                    cell["path"], "rb"
                ) as file:  # It may be a URL.
                    cell["bytes"] = file.read()
        yield row


def _numbered(rows: Iterator[Any], failure: str) -> Records:
    try:
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except ModuleNotFoundError:
        raise
    except Exception as error:  # datasets, pyarrow and the network raise many types.
        raise ValueError(f"{failure} ({str(error).strip().partition(chr(10))[0]}).") from error
