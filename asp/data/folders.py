"""Choose the files of a folder that hold the requested data."""

from __future__ import annotations

import collections
import glob
import hashlib
import heapq
import os
import re
from collections.abc import Iterator
from pathlib import Path

from asp.data.fields import Request, listed
from asp.data.media import KINDS, TEXT
from asp.data.text_files import OPENERS

JSON, TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
WORKBOOKS, ARROW = (".xlsx", ".xlsm"), (".arrow", ".feather")
_PLAIN = (".txt", ".text", ".md", ".rst", ".raw")
DATA = (*_PLAIN, *JSON, *TABLES, *WORKBOOKS, *ARROW, ".parquet")
_NOT_DATA = re.compile(
    r"(^|/)(__macosx/|~\$|(readme|licen[cs]e)(\.\w+)?$|(dataset_(infos?|dict)|state)\.json$)"
)
# These match "train/", "train2017/", "wiki.train.raw" and "train-00001.parquet", and with the
# first group also "reviews_train.csv", but never "train-journey.txt".
_SPLIT = re.compile(
    r"(?:^|[/.]|([_-]))(train|val|dev|test)(?:ing|id|idation)?(?:[_-]?(?:data|set|\d[^/.]*))?[/.]"
)


def suffix_of(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in OPENERS else path).suffix.lower()


def is_plain_text(path: Path) -> bool:
    names = (name for name, _, _ in _listing(path)) if path.is_dir() else [path.name]
    return all(suffix_of(Path(name)) in _PLAIN for name in names)


def files_in(folder: Path, request: Request) -> tuple[list[Path], str | None]:
    """Return the files of the kind that the model reads, and their split if there are several."""
    counts = collections.Counter(kind for _, kind, _ in _listing(folder))
    if not counts:
        raise ValueError(f"{folder} holds no images, sounds or data files. Name another folder.")
    commonest = max(sorted(counts), key=counts.__getitem__)
    wanted = request.kind if request.kind in counts else commonest
    examples = {split: name for name, kind, split in _listing(folder) if kind == wanted}
    chosen = None
    if len(examples.keys() - {None}) > 1:
        if None not in examples:
            chosen = next((split for split in request.splits if split in examples), None)
        elif not any(
            found[1] for name in examples.values() if (found := _SPLIT.search(name.lower()))
        ):
            raise ValueError(
                f"{folder} holds splits beside other data: {listed(sorted(examples.values()))}. "
                "Name the file or the subfolder that you mean."
            )
    names = (n for n, kind, split in _listing(folder) if kind == wanted and chosen in (None, split))
    if wanted == TEXT:
        return [folder / name for name in sorted(names)], chosen
    # A fixed pseudorandom order mixes the classes, which sorting by name would keep apart.
    mixed = heapq.nsmallest(
        request.most_files, names, key=lambda name: hashlib.sha256(os.fsencode(name)).digest()
    )
    return [folder / name for name in mixed], chosen


def _listing(folder: Path) -> Iterator[tuple[str, str, str | None]]:
    """Yield each data file's relative name, kind and split. Hidden files are left out."""
    for found in glob.iglob("**", root_dir=folder, recursive=True):
        name, suffix = found.replace(os.sep, "/"), suffix_of(Path(found))
        kind = TEXT if suffix in DATA else KINDS.get(suffix)
        if kind and not _NOT_DATA.search(name.lower()) and (folder / name).is_file():
            match = _SPLIT.search(name.lower())
            yield name, kind, match and ("validation" if match[2] in ("val", "dev") else match[2])
