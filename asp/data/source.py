"""`DataSource`, which streams the samples of a file, a folder or a hub data set.

A *record* is a line of text, a table's row or a JSON value. Its *fields* are its columns or keys. A
*sample* is one input for a model, made from the chosen fields. The *head* is the first few records,
each with a position for error messages, such as "line 3 of a.csv".
"""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Iterator
from pathlib import Path

from asp.data.fields import ReadOptions, choose_fields
from asp.data.media import kind_of, name_of
from asp.data.records import records_of
from asp.data.samples import Fields, Pair, Sample, flatten, normalize_name, samples_of

_HEAD_RECORDS = 32  # How many records are examined to choose the fields.
_SHOWN_CHARACTERS = 70


class DataSource(Iterator[Sample]):
    """An iterator over lines of text, conversations, text pairs, token ids or media files.

    The first records are read at once, so that a bad file fails before a model is loaded.
    `str(source)` reports what has been read so far.

    Args:
        path: A file, a folder, or a hub data set as "owner/name" or "owner/name:subset".
        field: The field to read, or two fields separated by a comma. By default it is detected.
        splits: The splits to prefer, in order, if the data has several. For example ("train",).
        max_files: The most images or sounds to take from a folder.
        encoding: The encoding of text files. By default it is detected.
        plain_text_ignores_field: Do not raise if `field` is given and the data is plain text.
    """

    def __init__(
        self,
        path: Path | str,
        field: str | None = None,
        *,
        splits: tuple[str, ...] = (),
        max_files: int = 128,
        encoding: str | None = None,
        plain_text_ignores_field: bool = False,
    ) -> None:
        try:
            encoding = encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"--encoding {encoding!r} is unknown. Try utf-8 or cp1252.") from None
        fields = [normalize_name(name) for name in field.split(",")] if field else []
        self.path, self._options = Path(path), ReadOptions(fields, splits, max_files, encoding)
        # Maps the names of all fields of a record to the names of the fields to read from it.
        self._chosen: dict[tuple[str, ...], list[str]] = {}
        self._first: Sample | None = None  # The first sample, for `__str__`.
        self.count = 0  # The number of samples read so far.
        self._samples: Iterator[Sample]
        self._open(plain_text_ignores_field)
        if self._options.fields:
            self._choose_fields(*self._head[0])  # This raises now if the data lacks the field.

    def start(self, kind: str, wants_pairs: bool) -> Sample:
        """Choose the files and fields that suit a model, and peek at the first sample.

        `kind` is what the model reads: "text", "image" or "sound". `wants_pairs` says that the
        model scores pairs of texts. Call this before iterating. If it is never called, the files
        and fields are chosen from the data alone.
        """
        self._options.kind, self._options.wants_pairs = kind, wants_pairs
        if self.path.is_dir():  # A folder may hold several kinds of file, so list it again.
            self._open()
        first = next(self._samples)
        self._samples = itertools.chain([first], self._samples)
        return first

    def starts_like(self, other: DataSource) -> bool:
        """Tell whether both sources begin with the same record, even in different file formats."""
        # Compare the values of the first records. Field names differ between formats, and one
        # format may have extra columns.
        ours, theirs = (
            {str(value).strip() for values in source._head[0][1].values() for value in values}
            for source in (self, other)
        )
        return bool(ours and theirs) and (ours <= theirs or theirs <= ours)

    def __next__(self) -> Sample:
        sample = next(self._samples)
        self.count += 1
        return sample

    def __str__(self) -> str:
        noun, preview = _describe(self._first or "")
        names = dict.fromkeys(name for chosen in self._chosen.values() for name in chosen)
        details = ", ".join([f"field {' + '.join(map(repr, names))}", *sorted(self._options.notes)])
        source = f"{str(self.path)!r} ({details})"
        return f"Read {self.count:,} {noun}(s) of {source}. The first: {preview!r}"

    def _open(self, plain_text_ignores_field: bool = False) -> None:
        """Start reading from the beginning, and keep the first records in `_head`."""
        self._options.notes.clear()  # The readers note the encoding and split here, for `__str__`.
        # Each entry is (position, record). Blank lines of plain text are left out.
        records = (entry for entry in records_of(self.path, self._options) if entry[1] != "\n")
        head = list(itertools.islice(records, _HEAD_RECORDS))
        if not head:
            raise ValueError(f"{self.path} holds no text. Name a file with data in it.")
        if plain_text_ignores_field and all(isinstance(record, str) for _, record in head):
            # A line of plain text has one field, "text". If the user named one field, request
            # "text" in its place. A model that scores pairs, such as a reranker, normally needs two
            # fields, and accepts single texts only if one field is named.
            self._options.fields = ["text"] if len(self._options.fields) == 1 else []
        # `flatten` turns a record into `Fields`, a dict from each field's name to its values.
        self._head = [(position, flatten(record)) for position, record in head]
        rest = ((position, flatten(record)) for position, record in records)
        self._samples = self._read(itertools.chain(self._head, rest))

    def _read(self, records: Iterator[tuple[str, Fields]]) -> Iterator[Sample]:
        """Yield the samples of these records, and raise at the end if there were none."""
        # Two fields are read as a text pair if the user named them or the model scores pairs.
        # Otherwise asp detected them, and they are read as a prompt and its answer.
        is_pair = bool(self._options.fields) or self._options.wants_pairs
        for position, fields in records:
            if any(fields.values()):
                names = self._choose_fields(position, fields)
                for sample in samples_of(fields, names, is_pair, position):
                    self._first = self._first or sample
                    yield sample
        if self._first is None:
            raise ValueError(f"{self.path} holds no text. Name a file with data in it.")

    def _choose_fields(self, position: str, fields: Fields) -> list[str]:
        """Return the names of the fields to read from this record, and from others like it.

        One record is too little to judge by, and may even lack the text field. So the choice also
        uses the values of every record in the head that has all of this record's fields.
        """
        if (key := tuple(fields)) not in self._chosen:
            pooled: Fields = {}
            for _, other in [*self._head, (position, fields)]:
                if self._options.fields or other.keys() >= fields.keys():
                    for name, values in other.items():
                        pooled.setdefault(name, []).extend(values)
            self._chosen[key] = choose_fields(pooled, self._options, position)
        return self._chosen[key]


def _describe(sample: Sample) -> tuple[str, str]:
    """Return a noun for this type of sample, and a short preview of the sample."""
    if isinstance(sample, str):
        noun, text = "line", sample
    elif isinstance(sample, list):
        noun, text = "conversation", sample[0]["content"]
    elif isinstance(sample, Pair):
        noun, text = "pair", " | ".join(part[: _SHOWN_CHARACTERS // 2] for part in sample)
    elif isinstance(sample, dict):
        noun, text = "tokenized record", str(sample["input_ids"])
    else:
        return kind_of(sample), name_of(sample)
    return noun, text if len(text) <= _SHOWN_CHARACTERS + 3 else text[:_SHOWN_CHARACTERS] + "..."
