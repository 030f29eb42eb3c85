"""Stream the records of JSON and JSON Lines files."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import json_stream  # type: ignore[import-untyped]

from asp.data.fields import PROMPTS, TEXTS, Request, is_prose, listed
from asp.data.samples import CHATS, is_turn, normal_name
from asp.data.text_files import PIECE, TextFile

_TEXT_NAMES = (*TEXTS, *PROMPTS)
_Keys = tuple[Any, ...]


def json_records(file: TextFile, request: Request) -> Iterator[tuple[str, Any]]:
    first_line, _, rest = file.head.partition("\n")
    records: Iterator[Any]
    if rest.strip() and _parses(first_line):
        records = (_loads(line) for line in file.lines() if line.strip())
    else:
        records = _stream(file, _find_records(file, request), request.fields)
    try:
        for record in records:
            yield file.end_record(), record
    except (ValueError, KeyError, OSError) as error:
        cause = str(getattr(error, "msg", error))
        fault = "cut short" if "end of file" in cause else "not valid JSON"
        raise file.error or ValueError(
            f"{file.path} is {fault} at line {file.line}: {cause}."
        ) from None


def choose_part(names: list[str], request: Request, source: str) -> str:
    """Choose one of a document's lists or a workbook's sheets, by --field or by the split."""
    asked = [name for name in names if any(f"{f}.".startswith(f"{name}.") for f in request.fields)]
    if found := asked or [split for split in request.splits if split in names]:
        return found[0]
    if len(names) > 1:
        raise ValueError(
            f"it is unclear which part of {source} holds the records: {listed(names)}. "
            f"Choose one, as in --field {names[0] + '.text'!r}."
        )
    return names[0]


def _loads(line: str) -> Any:
    return json.loads(line.rstrip().removesuffix(","), strict=False)


def _parses(line: str) -> bool:
    with contextlib.suppress(ValueError):
        return _loads(line) is not None
    return False


def _stream(file: TextFile, keys: _Keys | None, fields: list[str]) -> Iterator[Any]:
    name = ".".join(map(normal_name, keys or ()))
    is_named = any(f"{field}.".startswith(f"{name}.") for field in fields)
    for node in json_stream.load_many(file.lines(PIECE)):
        for key in keys or ():
            node = node[key]
        for element in [node] if keys is None else node:
            record = json_stream.to_standard_types(element)
            yield {name: record} if is_named else record


def _find_records(file: TextFile, request: Request) -> _Keys | None:
    """Return the keys that lead to the list of records, or None if the document is one record."""
    lists: dict[_Keys, list[tuple[_Keys, Any]]] = {}
    scalars: dict[str, Any] = {}

    def note(value: Any, keys: _Keys) -> None:
        depth = next((i for i, key in enumerate(keys) if isinstance(key, int)), None)
        if depth is None:
            scalars[".".join(map(normal_name, keys))] = value
        else:
            lists.setdefault(keys[:depth], []).append((keys[depth + 1 : depth + 2], value))

    with contextlib.suppress(ValueError, StopIteration):  # The preview may end anywhere.
        json_stream.visit([file.head], note)
    parts: dict[str, _Keys | None] = {}
    has_objects = False
    for keys, leaves in lists.items():
        name, inner = ".".join(map(normal_name, keys)), {key for keys, _ in leaves for key in keys}
        texts = [value for _, value in leaves if isinstance(value, str)]
        if is_turn(inner) or name in CHATS:
            scalars[name or "messages"] = texts
        elif inner or is_prose(texts) or (texts and name in ("", "data", "texts", *_TEXT_NAMES)):
            parts[name], has_objects = keys, has_objects or bool(inner)
    if not parts or (len(parts) > 1 and not has_objects):  # Parallel lists are columns.
        return None
    parts |= {name: None for name in scalars if name in (*_TEXT_NAMES, *request.fields)}
    return parts[choose_part(list(parts), request, str(file.path))]
