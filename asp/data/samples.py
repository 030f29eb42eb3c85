"""Flatten a record into named values, and turn the chosen values into samples."""

from __future__ import annotations

import ast
import contextlib
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from asp.data.media import TEXT, Media, kind_of

CHATS = ("messages", "conversations", "conversation")
_TOKEN_FIELDS = ("input_ids", "token_type_ids", "attention_mask")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


class Pair(NamedTuple):
    first: str
    second: str


Chat = list[dict[str, str]]
Tokens = dict[str, list[int]]
Item = str | Chat | Pair | Tokens | Media
Columns = dict[str, list[Any]]  # From a field's dotted path to its values.


def columns_of(record: Any) -> Columns:
    """Flatten a record. A bare value is named "text", and a list's cells "1", "2" and so on."""
    if not isinstance(record, dict) or _is_leaf(record):
        is_row = isinstance(record, list) and not _is_leaf(record)
        record = dict(enumerate(record, 1)) if is_row else {"text": record}
    columns: Columns = {}

    def add(path: str, value: Any) -> None:
        values = columns.setdefault(path, [])
        if isinstance(value, str):
            values += [_clean(value)] if value.strip() else []
        elif _is_leaf(value):
            values += [] if value is None or value != value else [value]  # pandas writes NaN.
        elif isinstance(value, list):
            for element in value:
                lacks_role = path in CHATS and isinstance(element, dict)
                add(path, element.get("content") if lacks_role else element)
        else:
            for key, element in value.items():  # pandas saves a column as {"0": ..., "1": ...}.
                add(path if str(key).isdigit() else f"{path}.{normal_name(key)}", element)

    for name, value in record.items():
        add(normal_name(name), _parse_cell(normal_name(name), value))
    return columns


def items_of(columns: Columns, names: Sequence[str], is_pair: bool, place: str) -> Iterator[Item]:
    values = [columns.get(name, []) for name in names]
    if len(names) == 1:
        yield from (_item(value, columns, names[0], place) for value in values[0])
    elif is_pair:
        firsts, seconds = values
        if len(firsts) == 1:  # One query may have a list of passages.
            firsts = firsts * len(seconds)
        is_uneven = firsts and seconds and len(firsts) != len(seconds)
        if is_uneven or not all(isinstance(value, str) for value in firsts + seconds):
            raise ValueError(f"the fields {names} are no text pair at {place}. Check --field.")
        yield from map(Pair, map(str.strip, firsts), map(str.strip, seconds))
    else:
        texts = dict(zip(names, map(_text_of, values), strict=True))
        system, answer = texts.pop("system", ""), texts.pop(names[-1])
        user = "\n\n".join(filter(None, texts.values()))
        turns = {"system": system, "user": user, "assistant": answer}
        if chat := [{"role": role, "content": text} for role, text in turns.items() if text]:
            yield chat


def _item(value: Any, columns: Columns, name: str, place: str) -> Item:
    if isinstance(value, str | Path):
        return value
    if isinstance(value, dict):
        return io.BytesIO(value["bytes"]) if value["bytes"] else Path(value["path"])
    if is_chat(value):
        return [_turn({normal_name(key): part for key, part in turn.items()}) for turn in value]
    if not isinstance(value, list):
        raise ValueError(f"{name!r} is no text at {place}. Choose another field with --field.")
    mask = (columns.get("attention_mask") or [[1] * len(value)])[0]
    rows = {"input_ids": value}
    if columns.get("token_type_ids"):
        rows["token_type_ids"] = columns["token_type_ids"][0]
    if any(not isinstance(row, list) or len(row) != len(value) for row in (mask, *rows.values())):
        raise ValueError(f"the token ids and their mask differ in length at {place}.")
    return {key: list(itertools.compress(row, mask)) for key, row in rows.items()}


def _turn(turn: dict[str, Any]) -> dict[str, str]:
    role = normal_name(turn.get("role", turn.get("from")))
    content = _text_of(turn.get("content", turn.get("value")))
    return {"role": _ROLES.get(role, role), "content": content}


def _parse_cell(name: str, value: Any) -> Any:
    """A table stores a conversation or token ids as JSON, or as pandas prints a Python list."""
    if isinstance(value, str) and name in (*CHATS, *_TOKEN_FIELDS):
        for parse in (json.loads, ast.literal_eval) if value.startswith("[") else ():
            with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
                return parse(value)
    return value


def _text_of(content: Any) -> str:
    if isinstance(content, list):  # A multimodal message is a list of parts, some of them text.
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "\n".join(str(part) for part in parts if part is not None)
    return "" if content is None else _clean(str(content)).strip()


def _clean(text: str) -> str:
    text = text.encode(errors="replace").decode()  # JSON may hold half of a surrogate pair.
    if unicodedata.is_normalized("NFD", text):  # macOS stores accents as separate characters.
        text = unicodedata.normalize("NFC", text)
    return re.sub(r"\r\n?", "\n", text).replace("\xa0", " ").replace("\0", "")


def _is_leaf(value: Any) -> bool:
    if isinstance(value, list):
        return is_chat(value) or (bool(value) and all(type(token) is int for token in value))
    return not isinstance(value, dict) or kind_of(value) != TEXT


def is_chat(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(turn, dict) and is_turn(turn) for turn in value)


def is_turn(keys: Iterable[Any]) -> bool:
    names = set(map(normal_name, keys))
    has_content = not names.isdisjoint(("content", "tool_calls", "function_call"))
    return names >= {"from", "value"} or ("role" in names and has_content)


def normal_name(name: object) -> str:
    return str(name).strip().lower()
