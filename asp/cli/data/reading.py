"""One pass over a source, and the report of what it gave."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asp.cli.data import media
from asp.cli.data.fields import Fields, Item
from asp.cli.data.records import Records

TEXT, IMAGE, SOUND = "text", "image", "sound"
_JUDGED_RECORDS, _SHOWN = 32, 70


class Reading:
    """Gives lines of text, conversations, or files. Opening it reads the first, to fail early.

    Texts come as their non-empty lines, so that every format gives the same.
    """

    def __init__(
        self,
        path: Path,
        field: str | None,
        *,
        splits: tuple[str, ...],
        most: int,
        may_be_plain: bool = False,
    ) -> None:
        self.path, self._count = path, 0
        self._records = Records(path, field, splits, most)
        records = iter(self._records)
        first = list(itertools.islice(records, _JUDGED_RECORDS))
        if may_be_plain and not any(isinstance(each.value, dict) for each in first):
            field = None  # it is meant for another source
        self._fields = Fields(str(path), field, first)
        items = (
            part
            for record in itertools.chain(first, records)
            for item in self._fields.items(record)
            for part in (lines_of(item) if isinstance(item, str) else [item])
        )
        if (item := next(items, None)) is None:
            raise ValueError(f"{path} holds no text. Name a file with data in it.")
        self._first, self._items = item, itertools.chain([item], items)
        self.kind = (
            TEXT if isinstance(item, (str, list)) else SOUND if media.is_sound(item) else IMAGE
        )

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Item:
        item = next(self._items)
        self._count += 1
        return item

    def starts_as(self, other: Reading) -> bool:
        return self._first == other._first or (self.path == other.path and self.path.is_file())

    def __str__(self) -> str:
        first = self._first
        if isinstance(first, list):
            noun, sample = "conversation", first[0]["content"]
        else:
            noun, sample = (
                ("line", first) if isinstance(first, str) else (self.kind, media.name_of(first))
            )
        details = [f"field {' + '.join(map(repr, self._fields.chosen))}"] * bool(
            self._fields.chosen
        )
        details += sorted(self._records.encodings)
        said = f" ({', '.join(details)})" if details else ""
        cut = sample[:_SHOWN] + "..." * (len(sample) > _SHOWN) if self.kind == TEXT else sample
        return f"Read {self._count:,} {noun}(s) of {str(self.path)!r}{said}. The first: {cut!r}"


def lines_of(text: str) -> Iterator[str]:
    for line in text.replace("\r", "\n").split("\n"):
        # Indentation stays, but not the one space that follows a separator.
        if line := line.rstrip() if line.startswith("  ") else line.lstrip(" ").rstrip():
            yield line.encode(errors="replace").decode()  # JSON may hold half a surrogate pair
