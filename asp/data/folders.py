"""Chooses the files of a folder that hold the requested kind of data and the requested split.

A file's *kind* is "image", "sound", or "text" for every other format, including tables. Its *split*
is "train", "validation" or "test" if its path says so, and otherwise None.
"""

from __future__ import annotations

import collections
import glob
import hashlib
import heapq
import os
import re
from collections.abc import Iterator
from pathlib import Path

from asp.data.fields import ReadOptions, list_names
from asp.data.media import KIND_BY_SUFFIX, TEXT
from asp.data.text_files import DECOMPRESSORS

JSON, CSV = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
EXCEL, ARROW = (".xlsx", ".xlsm"), (".arrow", ".feather", ".parquet")
_PLAIN_TEXT = (".txt", ".text", ".md", ".rst", ".raw")
DATA_SUFFIXES = (*_PLAIN_TEXT, *JSON, *CSV, *EXCEL, *ARROW)
# Matches files to ignore: macOS's archive metadata, Excel's lock files, READMEs, licences, and the
# metadata that the datasets library saves.
_NOT_DATA = re.compile(
    r"(^|/)(__macosx/|~\$|(readme|licen[cs]e)(\.\w+)?$|(dataset_(infos?|dict)|state)\.json$)"
)
# Finds the split in "train/", "train2017/", "wiki.train.raw" and "train-00001.parquet", but not in
# "train-journey.txt". Group 2 is the split's word. Group 1 matches if that word ends a longer name.
# Such a match is weaker evidence: "reviews_train.csv" is a split, but "night-train.txt" is not.
_SPLIT = re.compile(
    r"(?:^|[/.]|([_-]))(train|val|dev|test)(?:ing|id|idation)?(?:[_-]?(?:data|set|\d[^/.]*))?[/.]"
)


def suffix_of(path: Path) -> str:
    """Return the format's suffix in lower case: ".csv" for both "a.CSV" and "a.csv.gz"."""
    return (Path(path.stem) if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def is_plain_text(path: Path) -> bool:
    """Tell by their suffixes whether a file, or all the data files in a folder, are plain text."""
    names = (name for name, _, _ in _data_files(path)) if path.is_dir() else [path.name]
    return all(suffix_of(Path(name)) in _PLAIN_TEXT for name in names)


def files_in(folder: Path, options: ReadOptions) -> list[Path]:
    """Return the files of the kind `options.kind`, or else of the folder's commonest kind.

    If the files belong to several splits, only those of the first one found in `options.splits` are
    returned. The folder is walked three times, because a list of millions of names would take much
    memory.
    """
    counts = collections.Counter(kind for _, kind, _ in _data_files(folder))
    if not counts:
        raise ValueError(f"{folder} holds no images, sounds or data files. Name another folder.")
    wanted = options.kind if options.kind in counts else max(sorted(counts), key=counts.__getitem__)
    examples = {split: name for name, kind, split in _data_files(folder) if kind == wanted}
    chosen = _choose_split(examples, options, folder)
    options.notes.update([f"{chosen} split"] if chosen else [])  # Notes are shown to the user.
    files = _data_files(folder)
    names = (name for name, kind, split in files if kind == wanted and chosen in (None, split))
    if wanted == TEXT:
        return [folder / name for name in sorted(names)]
    # Take images and sounds in a fixed pseudorandom order. They often have a subfolder for each
    # class, so the first files by name would all be of one class.
    return [folder / name for name in heapq.nsmallest(options.max_files, names, key=_hash)]


def _choose_split(
    examples: dict[str | None, str], options: ReadOptions, folder: Path
) -> str | None:
    """Return the split to read, or None to read all files.

    `examples` has one file's name for each split. Its key is None for the files in no split.
    """
    if len(examples.keys() - {None}) < 2:
        return None
    if None not in examples:
        return next((split for split in options.splits if split in examples), None)
    # Some files are in no split. If a split's word also merely ends a longer name, as in
    # "night-train.txt", assume that the folder has no splits.
    matches = (_SPLIT.search(name.lower()) for name in examples.values())
    if any(match and match[1] for match in matches):
        return None
    raise ValueError(
        f"{folder} holds splits beside other data: {list_names(sorted(examples.values()))}. "
        "Name the file or the subfolder that you mean."
    )


def _data_files(folder: Path) -> Iterator[tuple[str, str, str | None]]:
    """Yield each data file's relative name, kind and split. Hidden files are left out."""
    for found in glob.iglob("**", root_dir=folder, recursive=True):
        name, suffix = found.replace(os.sep, "/"), suffix_of(Path(found))
        kind = TEXT if suffix in DATA_SUFFIXES else KIND_BY_SUFFIX.get(suffix)
        if kind and not _NOT_DATA.search(name.lower()) and (folder / name).is_file():
            match = _SPLIT.search(name.lower())
            yield name, kind, match and ("validation" if match[2] in ("val", "dev") else match[2])


def _hash(name: str) -> bytes:
    return hashlib.sha256(os.fsencode(name)).digest()
