"""Streams the records of a file, a folder or a Hugging Face data set, in any supported format.

A record is a line of text, a table's row as a dict, or a JSON value. It comes with its position,
such as "line 3 of a.csv", for error messages.

In `ReadOptions`, `fields` holds the column or field names that the user gave, if any. `splits`
holds the preferred splits of a data set, such as "train", in order.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asp._optional import require
from asp._text import first_line
from asp.data.fields import ReadOptions
from asp.data.folders import ARROW, CSV, DATA_SUFFIXES, EXCEL, JSON, files_in, suffix_of
from asp.data.json_records import json_records
from asp.data.media import KIND_BY_SUFFIX
from asp.data.samples import Records
from asp.data.tables import csv_records, excel_records, starts_with_header
from asp.data.text_files import CHUNK, open_text

_UNSUPPORTED = (".xls", ".ods", ".doc", ".docx", ".pdf", ".zip", ".tar")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")  # owner/name or owner/name:subset
_JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')  # {"key": or [{"key":
_ROWS_AT_ONCE = 64


def records_of(path: Path, options: ReadOptions) -> Records:
    """Yield the records of `path`, and add the chosen encodings and split to `options.notes`.

    Those notes are shown to the user, to say what was read.
    """
    if path.is_dir():
        for file in files_in(path, options):
            yield from records_of(file, options)
    else:
        records = _file_records(path, options) if path.exists() else _hub_records(path, options)
        yield from ((f"{position} of {path}", record) for position, record in records)


def _file_records(path: Path, options: ReadOptions) -> Records:
    """Yield one file's records, with the reader that its suffix or its content calls for."""
    suffix = suffix_of(path)
    if suffix in _UNSUPPORTED:
        raise ValueError(f"asp does not read {path}. Save it as CSV, .xlsx or plain text.")
    if suffix in KIND_BY_SUFFIX:
        # An image or sound file is one record, whose only field is named "image" or "sound".
        yield "the content", {KIND_BY_SUFFIX[suffix]: path}
    elif suffix in EXCEL:
        yield from excel_records(path, options)
    elif suffix in ARROW:
        yield from _numbered(_arrow_rows(path), f"{path} cannot be read")
    else:
        with open_text(path, options.encoding) as file:
            options.notes.add(file.encoding)
            # JSON and tables are recognized by their content too, as they are often named .txt.
            # `file.head` is a preview of the file's start. A header is a first line with column
            # names that asp knows, such as "text", or that the user gave.
            if suffix in JSON or _JSON_START.match(file.head):
                yield from json_records(file, options)
            elif suffix in CSV or starts_with_header(file.head, options.fields):
                yield from csv_records(file, options.fields)
            else:
                # `end_record` returns the position. Lines over `CHUNK` characters are split.
                yield from ((file.end_record(), line) for line in file.lines(CHUNK))


def _arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows of a Parquet or Arrow file, holding only a few of them in memory."""
    # `require` imports a package, or raises an error that says to install asp's "data" extra.
    arrow = require("pyarrow", "reading Parquet or Arrow", extra="data")
    parquet = require("pyarrow.parquet", "reading Parquet or Arrow", extra="data")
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


def _hub_records(path: Path, options: ReadOptions) -> Records:
    """Read a path that does not exist as a hub data set, unless it looks like a mistyped file."""
    name = _HUB_NAME.fullmatch(path.as_posix())
    if not name or path.parent.is_dir() or suffix_of(path) in (*DATA_SUFFIXES, *KIND_BY_SUFFIX):
        raise FileNotFoundError(f"{str(path)!r}: no such file or folder.")
    failure = f"{name[1]!r} is not a file or folder, and could not be read from the hub"
    return _numbered(_hub_rows(name[1], name[2], options), failure)


def _hub_rows(name: str, subset: str | None, options: ReadOptions) -> Iterator[dict[str, Any]]:
    """Stream the first preferred split that the data set has, or else its first split."""
    datasets = require("datasets", "reading a hub data set", extra="data")
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # It logs each error that it raises.
    splits = datasets.load_dataset(name, subset, streaming=True)
    prefixes = (*options.splits, "")  # A split may have a longer name, such as "train_sft".
    split = next(split for prefix in prefixes for split in splits if split.startswith(prefix))
    options.notes.add(f"{split} split")
    rows = splits[split]
    # asp decodes images and sounds itself. Undecoded, each is {"bytes": ..., "path": ...}.
    for row in rows.decode(False) if rows.features else rows:
        for cell in row.values():
            if isinstance(cell, dict) and cell.keys() == {"bytes", "path"} and not cell["bytes"]:
                # The path may be a URL or lie in an archive, and only datasets can open those.
                with datasets.utils.file_utils.xopen(cell["path"], "rb") as file:
                    cell["bytes"] = file.read()
        yield row


def _numbered(rows: Iterator[dict[str, Any]], failure: str) -> Records:
    """Give each row its position. An error becomes a ValueError that starts with `failure`."""
    try:
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except ModuleNotFoundError:
        raise
    except Exception as error:  # datasets, pyarrow and the network raise many types.
        raise ValueError(f"{failure} ({first_line(error)}).") from error
