"""One pass over a data source, and the report of what was read."""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Iterator
from pathlib import Path

from asp.data.fields import Request, choose
from asp.data.media import TEXT, kind_of, name_of
from asp.data.records import records_of
from asp.data.samples import Columns, Item, Pair, columns_of, items_of, normal_name

_SAMPLED_RECORDS, _SHOWN_CHARACTERS = 32, 70


class Reading:
    """An iterator over lines of text, conversations, text pairs, token ids or media files.

    The first records are read at once, so that a bad file fails before the model is loaded. With
    `may_be_plain`, a source of plain text ignores `field`, which then belongs to another source.
    """

    def __init__(
        self,
        path: Path,
        field: str | None,
        *,
        splits: tuple[str, ...],
        most: int,
        encoding: str | None = None,
        may_be_plain: bool = False,
    ) -> None:
        try:
            encoding = encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"--encoding {encoding!r} is unknown. Try utf-8 or cp1252.") from None
        fields = [normal_name(name) for name in field.split(",")] if field else []
        self.path, self._request = path, Request(fields, splits, most, encoding)
        self._notes: set[str] = set()
        self._choices: dict[tuple[str, ...], list[str]] = {}
        self._first: Item | None = None
        self._count = 0
        self._open(may_be_plain)
        if self._request.fields:
            self._choose(*self._head[0])

    def _open(self, may_be_plain: bool = False) -> None:
        records = records_of(self.path, self._request, self._notes)
        records = (entry for entry in records if entry[1] != "\n")
        head = list(itertools.islice(records, _SAMPLED_RECORDS))
        if not head:
            raise ValueError(f"{self.path} holds no text. Name a file with data in it.")
        if may_be_plain and all(isinstance(record, str) for _, record in head):
            self._request.fields = ["text"] if len(self._request.fields) == 1 else []
        self._head = [(place, columns_of(record)) for place, record in head]
        rest = ((place, columns_of(record)) for place, record in records)
        self._items = self._read(itertools.chain(self._head, rest))

    def start(self, kind: str, wants_pairs: bool) -> Item:
        """Choose the files and fields for a model that reads `kind`, and preview the first item."""
        self._request.kind, self._request.wants_pairs = kind, wants_pairs
        if self.path.is_dir():  # A folder may hold several kinds of file.
            self._notes.clear()
            self._open()
        first = next(self._items)
        self._items = itertools.chain([first], self._items)
        return first

    def _choose(self, place: str, columns: Columns) -> list[str]:
        """Judge by the sampled records that have this record's fields, since it may lack some."""
        if (key := tuple(columns)) not in self._choices:
            sample: Columns = {}
            for _, other in [*self._head, (place, columns)]:
                if self._request.fields or other.keys() >= columns.keys():
                    for name, values in other.items():
                        sample.setdefault(name, []).extend(values)
            self._choices[key] = choose(sample, self._request, place)
        return self._choices[key]

    def _read(self, records: Iterator[tuple[str, Columns]]) -> Iterator[Item]:
        is_pair = bool(self._request.fields) or self._request.wants_pairs
        for place, columns in records:
            if any(columns.values()):
                for item in items_of(columns, self._choose(place, columns), is_pair, place):
                    for part in lines_of(item) if isinstance(item, str) else [item]:
                        self._first = self._first or part
                        yield part
        if self._first is None:
            raise ValueError(f"{self.path} holds no text. Name a file with data in it.")

    def __iter__(self) -> Reading:
        return self

    def __next__(self) -> Item:
        item = next(self._items)
        self._count += 1
        return item

    def starts_as(self, other: Reading) -> bool:
        """Tell whether both sources begin with the same record, in whichever format."""
        ours, theirs = (
            {str(value).strip() for values in reading._head[0][1].values() for value in values}
            for reading in (self, other)
        )
        return bool(ours and theirs) and (ours <= theirs or theirs <= ours)

    def __str__(self) -> str:
        first, noun = self._first, "line"
        if isinstance(first, list):
            first, noun = first[0]["content"], "conversation"
        elif isinstance(first, Pair):
            first, noun = " | ".join(text[: _SHOWN_CHARACTERS // 2] for text in first), "pair"
        elif isinstance(first, dict):
            first, noun = str(first["input_ids"]), "tokenized record"
        elif first is not None and not isinstance(first, str):
            first, noun = name_of(first), kind_of(first)
        sample = first or ""
        if kind_of(self._first) == TEXT and sample[_SHOWN_CHARACTERS + 3 :]:
            sample = sample[:_SHOWN_CHARACTERS] + "..."
        names = dict.fromkeys(name for choice in self._choices.values() for name in choice)
        details = ", ".join([f"field {' + '.join(map(repr, names))}", *sorted(self._notes)])
        source = f"{str(self.path)!r} ({details})"
        return f"Read {self._count:,} {noun}(s) of {source}. The first: {sample!r}"


def lines_of(text: str) -> Iterator[str]:
    """Yield the non-empty lines, so that the same texts give the same samples in every format."""
    for line in text.split("\n"):
        # Indentation stays, but the single space that follows a separator does not.
        if line := line.rstrip() if line.startswith("  ") else line.lstrip(" ").rstrip():
            yield line
