"""Streams the records of JSON and JSON Lines files.

A record is one line of a JSON Lines file, or one element of the list that holds a JSON document's
data. A *field* is a key of a record, with dots for nesting, as in "doc.text". `file.head` is a
preview of the file's start, which is used to recognize its structure.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import json_stream  # type: ignore[import-untyped]

from asp.data.fields import PROMPT_NAMES, TEXT_NAMES, ReadOptions, is_prose
from asp.data.samples import CHAT_NAMES, Records, is_turn, normalize_name
from asp.data.text_files import CHUNK, TextFile

_KNOWN_NAMES = (*TEXT_NAMES, *PROMPT_NAMES)
_Keys = tuple[Any, ...]  # The keys and indices that lead to a value in a document.


def json_records(file: TextFile, options: ReadOptions) -> Records:
    """Yield each line of a JSON Lines file, or each element of a document's list of records."""
    records: Iterator[Any]
    if _is_json_lines(file.head):
        records = (_parse_line(line) for line in file.lines() if line.strip())
    else:
        records = _stream_list(file, _find_record_list(file, options), options)
    try:
        for record in records:
            yield file.end_record(), record  # `end_record` returns a position such as "line 3".
    except (ValueError, KeyError, OSError) as error:
        cause = str(getattr(error, "msg", error))
        fault = "cut short" if "end of file" in cause else "not valid JSON"
        message = f"{file.path} is {fault} at line {file.line}: {cause}."
        # If reading the file failed, the JSON parser hid that error. `file.error` has the original.
        raise file.error or ValueError(message) from None


def _is_json_lines(head: str) -> bool:
    """Tell whether the first line is a whole JSON value, and more lines follow."""
    first_line, _, rest = head.partition("\n")
    with contextlib.suppress(ValueError):
        return bool(rest.strip()) and _parse_line(first_line) is not None
    return False


def _parse_line(line: str) -> Any:
    """Parse one line of JSON, tolerating a trailing comma and control characters in strings."""
    return json.loads(line.rstrip().removesuffix(","), strict=False)


def _stream_list(file: TextFile, keys: _Keys | None, options: ReadOptions) -> Iterator[Any]:
    """Yield the elements of the list at `keys`, or the whole document if `keys` is None."""
    name = _dotted(keys or ())
    # Read in pieces of at most `CHUNK` characters, since the whole document may be one line.
    for node in json_stream.load_many(file.lines(CHUNK)):
        for key in keys or ():
            node = node[key]
        for element in [node] if keys is None else node:
            record = json_stream.to_standard_types(element)
            # If the user's --field starts with the list's name, as "results.text" does, nest the
            # record under that name so that its field is called "results.text" too.
            yield {name: record} if options.asks_for(name) else record


def _find_record_list(file: TextFile, options: ReadOptions) -> _Keys | None:
    """Return the keys that lead to the list of records, or None if the document is one record.

    Only `file.head` is examined, and only lists that are not inside another list are candidates.
    """
    # Maps the keys that lead to each list to the scalars inside that list. A scalar is paired with
    # (key,) if it lies under that key of an element, and with () if it is itself an element.
    lists: dict[_Keys, list[tuple[_Keys, Any]]] = {}
    top_fields: list[str] = []  # The fields that the document has if it is read as one record.

    def visit_scalar(value: Any, keys: _Keys) -> None:
        depth = next((i for i, key in enumerate(keys) if isinstance(key, int)), None)
        if depth is None:
            top_fields.append(_dotted(keys))
        else:
            lists.setdefault(keys[:depth], []).append((keys[depth + 1 : depth + 2], value))

    with contextlib.suppress(ValueError, StopIteration):  # The head may end anywhere.
        json_stream.visit([file.head], visit_scalar)
    # The candidates, by dotted name. Each has the keys of a list, or None for the whole document.
    parts: dict[str, _Keys | None] = {}
    has_objects = False  # Whether the elements of any candidate are objects or rows.
    for keys, scalars in lists.items():
        name, inner_keys = _dotted(keys), {key for inner, _ in scalars for key in inner}
        texts = [value for _, value in scalars if isinstance(value, str)]
        has_data_name = name in ("", "data", "texts", *_KNOWN_NAMES)
        # A list of chat messages is one conversation. It is a field, and not a list of records.
        if is_turn(inner_keys) or name in CHAT_NAMES:
            top_fields.append(name or "messages")
        # Bare strings are records if they typically have three words or more (`is_prose`), or if
        # the list has a conventional name.
        elif inner_keys or is_prose(texts) or (texts and has_data_name):
            parts[name], has_objects = keys, has_objects or bool(inner_keys)
    # Several lists of bare texts are the columns of one table, and are read as one record.
    if not parts or (len(parts) > 1 and not has_objects):
        return None
    # A text field beside the lists is a candidate too, and stands for the whole document.
    parts |= {name: None for name in top_fields if name in (*_KNOWN_NAMES, *options.fields)}
    # `choose_part` picks by --field or by split name, and raises if the choice is unclear.
    return parts[options.choose_part(list(parts), file.path)]


def _dotted(keys: _Keys) -> str:
    """Join keys into a field name in lower case, such as "doc.text"."""
    return ".".join(map(normalize_name, keys))
