"""From a file, a folder or a hub name to its records."""

from __future__ import annotations

import hashlib
import heapq
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from asp._optional import require
from asp.cli.data.decoding import pieces_of
from asp.cli.data.fields import KNOWN_NAMES, Record, normal_name
from asp.cli.data.json_records import json_records, starts_with_record
from asp.cli.data.tables import table_records

IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
SOUNDS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".aif")
_JSON, _TABLES, _COLUMNAR = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".parquet", ".arrow")
_OFFICE = (".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip")
_SPLITS = {"train": "train(ing)?", "validation": "val|valid|validation|dev", "test": "test(ing)?"}
_ROWS_AT_ONCE = 64
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")


class Records:
    """Iterate once. `most` bounds the images or sounds that are listed."""

    def __init__(self, path: Path, field: str | None, splits: Iterable[str], most: int) -> None:
        self._path, self._field, self._splits, self._most = path, field, splits, most
        self.encodings: set[str] = set()

    def __iter__(self) -> Iterator[Record]:
        path = self._path
        if path.is_dir():
            return self._of_folder(path)
        if path.exists():
            return self._of_file(path)
        name = _HUB_NAME.fullmatch(path.as_posix())
        if (
            name is None
            or path.parent.is_dir()
            or _suffix(path) in (".txt", *_JSON, *_TABLES, *_COLUMNAR)
        ):
            raise FileNotFoundError(f"{str(path)!r}: no such file or folder.")
        return self._of_hub(name[1], name[2])

    def _of_folder(self, folder: Path) -> Iterator[Record]:
        suffixes: tuple[str, ...]
        parts = _in_split(folder, self._splits)
        for suffixes in (SOUNDS, IMAGES):
            # Scattered, as the first by name would all be of one class.
            files = heapq.nsmallest(
                self._most,
                _files_in(parts, suffixes),
                key=lambda file: hashlib.sha256(os.fsencode(file.relative_to(folder))).digest(),
            )
            if files:
                return (Record(str(file), file) for file in files)
        for suffixes in (_COLUMNAR, (".txt", *_JSON, *_TABLES)):
            if files := sorted(_files_in(parts, suffixes)):
                return itertools.chain.from_iterable(map(self._of_file, files))
        raise ValueError(f"{folder} holds no images, sounds or data files. Name another folder.")

    def _of_file(self, path: Path) -> Iterator[Record]:
        suffix = _suffix(path)
        if suffix in (*IMAGES, *SOUNDS):
            return iter([Record(str(path), path)])
        if suffix in _OFFICE:
            raise ValueError(f"{path} is no text file. Save it as CSV or plain text.")
        if suffix == ".parquet":
            return _rows(_parquet_rows(path), f"{path} cannot be read")
        if suffix == ".arrow":
            return _rows(_arrow_rows(path), f"{path} cannot be read")
        pieces, blank = pieces_of(path, self.encodings), 0
        while (first := next(pieces, "")).isspace():
            blank += 1
        pieces = itertools.chain(itertools.repeat("\n", blank), [first], pieces)
        if suffix in _JSON or starts_with_record(first):
            return json_records(pieces, path, may_be_wrapped=suffix == ".json")
        names = [normal_name(self._field)] if self._field else KNOWN_NAMES
        is_tabbed = "\t" in first and not set(map(normal_name, first.split("\t"))).isdisjoint(names)
        if suffix in _TABLES or is_tabbed:  # a spreadsheet's "Unicode text" ends in .txt
            return table_records(pieces, path, names)
        return (Record("a line", piece) for piece in pieces)

    def _of_hub(self, name: str, subset: str | None) -> Iterator[Record]:
        def rows() -> Iterator[Any]:
            splits = _datasets().load_dataset(name, subset, streaming=True)
            chosen = next(each for each in (*self._splits, *splits) if each in splits)
            yield from splits[chosen].decode(False)

        return _rows(rows(), f"{name!r} is no file or folder, and the hub does not give it either")


def _datasets() -> Any:
    datasets = require("datasets", "reading Arrow or a hub data set", extra="data")
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs what it then raises
    return datasets


def _parquet_rows(path: Path) -> Iterator[Any]:
    """datasets would hold a whole row group, which may be the whole file."""
    parquet = require("pyarrow.parquet", "reading Parquet", extra="data")
    with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        for batch in file.iter_batches(_ROWS_AT_ONCE):
            yield from batch.to_pylist()


def _arrow_rows(path: Path) -> Iterator[Any]:
    yield from _datasets().IterableDataset.from_file(str(path)).decode(False)


def _rows(rows: Iterator[Any], failure: str) -> Iterator[Record]:
    try:
        for number, row in enumerate(rows, 1):
            yield Record(f"row {number}", row)
    except ModuleNotFoundError:
        raise
    except Exception as error:  # of datasets, pyarrow or the network
        raise ValueError(f"{failure} ({str(error).strip().partition(chr(10))[0]}).") from error


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _in_split(folder: Path, wanted: Iterable[str]) -> list[Path]:
    """Its entries of the first wanted split, if it has several; one class may be named "train"."""
    entries = list(folder.glob("[!.]*"))
    named = {
        split: [e for e in entries if re.search(f"(?<![a-z])({words})(?![a-z])", e.name.lower())]
        for split, words in _SPLITS.items()
    }
    if sum(map(bool, named.values())) < 2:
        return [folder]
    return next((named[split] for split in wanted if named[split]), [folder])


def _files_in(paths: Iterable[Path], suffixes: tuple[str, ...]) -> Iterator[Path]:
    for path in paths:
        if path.is_file() and _suffix(path) in suffixes:
            yield path
        for parent, subfolders, names in os.walk(path):
            subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
            files = (Path(parent, name) for name in names if not name.startswith("."))
            yield from (file for file in files if _suffix(file) in suffixes)
