"""Flattens a record into named fields, and turns the chosen fields into samples.

A record is a line of text, a table's row or a JSON value. A sample is one input for a model: a line
of text, a conversation, a pair of texts, token ids, or an image or sound file.

A field is a column or a JSON key. A *turn* is one message of a conversation. A `position`, such as
"line 3 of a.csv", says where a record is, for error messages.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from asp.data.media import Media, as_media

CHAT_NAMES = ("messages", "conversations", "conversation")
_TOKEN_NAMES = ("input_ids", "token_type_ids", "attention_mask")
# Data sets have their own names for the roles that chat templates expect.
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


class Pair(NamedTuple):
    """Two texts that a model reads together, such as a query and a passage."""

    first: str
    second: str


Chat = list[dict[str, str]]  # Each turn has a "role" and a "content".
Tokens = dict[str, list[int]]  # "input_ids", and perhaps "token_type_ids".
Sample = str | Chat | Pair | Tokens | Media
Records = Iterator[tuple[str, Any]]  # Yields (position, record).
Fields = dict[str, list[Any]]  # Maps a field's dotted name, such as "doc.text", to its values.


def flatten(record: Any) -> Fields:
    """Return the record's fields. A list gives its field several values, and a blank gives none.

    A record that is a bare value has one field, "text". If it is a list, its cells are the fields
    "1", "2" and so on.

    >>> flatten({"Doc": {"text": ["a", "b"]}, "note": " "})
    {'doc': [], 'doc.text': ['a', 'b'], 'note': []}
    """
    if _is_single_value(record):
        record = {"text": record}
    fields: Fields = {}

    def add(name: str, value: Any) -> None:
        values = fields.setdefault(name, [])
        if isinstance(value, str):
            values += [_clean(value)] if value.strip() else []
        elif _is_single_value(value):
            # pandas writes NaN for a missing value, and only NaN differs from itself.
            values += [] if value is None or value != value else [value]
        elif isinstance(value, list):
            for element in value:
                # Messages without roles are not a conversation, so only their content is read.
                is_message = name in CHAT_NAMES and isinstance(element, dict)
                add(name, element.get("content") if is_message else element)
        else:
            for key, element in value.items():  # pandas saves a column as {"0": ..., "1": ...}.
                add(name if str(key).isdigit() else f"{name}.{normalize_name(key)}", element)

    for key, value in enumerate(record, 1) if isinstance(record, list) else record.items():
        add(normalize_name(key), _parse_cell(normalize_name(key), value))
    return fields


def samples_of(
    fields: Fields, names: Sequence[str], is_pair: bool, position: str
) -> Iterator[Sample]:
    """Yield the samples in the named fields of one record.

    One field gives its values, with texts split into lines. Two fields give text pairs if
    `is_pair`. Otherwise several fields give one conversation: the last field is the assistant's
    answer, a field named "system" is the system message, and the others are joined into the user's
    message. The texts in a pair or a conversation are not split into lines.
    """
    values = [fields.get(name, []) for name in names]
    if len(names) == 1:
        for value in values[0]:
            if isinstance(value, str):
                yield from lines_of(value)
            elif file := as_media(value):
                yield file
            elif is_chat(value):
                yield list(map(_standard_turn, value))
            elif isinstance(value, list):
                yield _unpadded_tokens(value, fields, position)
            else:
                raise ValueError(f"{names[0]!r} is not text at {position}. Name another --field.")
    elif is_pair:
        firsts, seconds = values
        if len(firsts) == 1:  # One query may have a list of passages.
            firsts = firsts * len(seconds)
        is_uneven = firsts and seconds and len(firsts) != len(seconds)
        if is_uneven or not all(isinstance(value, str) for value in firsts + seconds):
            raise ValueError(
                f"the fields {names} are not a text pair at {position}. Check --field."
            )
        yield from map(Pair, map(str.strip, firsts), map(str.strip, seconds))
    else:
        texts = dict(zip(names, map(_text_of, values), strict=True))
        system, answer = texts.pop("system", ""), texts.pop(names[-1])
        user = "\n\n".join(filter(None, texts.values()))
        turns = {"system": system, "user": user, "assistant": answer}
        if chat := [{"role": role, "content": text} for role, text in turns.items() if text]:
            yield chat


def lines_of(text: str) -> Iterator[str]:
    """Yield the non-empty lines.

    Plain text files are read line by line. Splitting other texts in the same way makes the samples
    independent of the file format.
    """
    for line in text.split("\n"):
        # Keep indentation of two or more spaces. Strip a single leading space, which is often left
        # over from after a CSV separator.
        if line := line.rstrip() if line.startswith("  ") else line.lstrip(" ").rstrip():
            yield line


def is_chat(value: Any) -> bool:
    """Tell whether the value is a non-empty list of conversation turns."""
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(turn, dict) and is_turn(turn) for turn in value)


def is_turn(keys: Iterable[Any]) -> bool:
    """Tell whether an object with these keys is a turn, in OpenAI's or in ShareGPT's layout.

    OpenAI's turns have "role" and "content". ShareGPT's have "from" and "value".
    """
    names = set(map(normalize_name, keys))
    has_content = not names.isdisjoint(("content", "tool_calls", "function_call"))
    return names >= {"from", "value"} or ("role" in names and has_content)


def normalize_name(name: object) -> str:
    return str(name).strip().lower()


def _unpadded_tokens(ids: list[int], fields: Fields, position: str) -> Tokens:
    """Return the ids and their token types, without those whose "attention_mask" is 0."""
    mask = (fields.get("attention_mask") or [[1] * len(ids)])[0]
    rows = {"input_ids": ids}
    if fields.get("token_type_ids"):
        rows["token_type_ids"] = fields["token_type_ids"][0]
    if any(not isinstance(row, list) or len(row) != len(ids) for row in (mask, *rows.values())):
        raise ValueError(f"the token ids and their mask differ in length at {position}.")
    return {name: list(itertools.compress(row, mask)) for name, row in rows.items()}


def _standard_turn(turn: dict[str, Any]) -> dict[str, str]:
    """Convert a turn to the "role" and "content" that chat templates expect."""
    turn = {normalize_name(key): value for key, value in turn.items()}
    role = normalize_name(turn.get("role", turn.get("from")))
    content = _text_of(turn.get("content", turn.get("value")))
    return {"role": _ROLES.get(role, role), "content": content}


def _parse_cell(name: str, value: Any) -> Any:
    """Parse a conversation or token ids that a table stores as JSON, or as a Python literal."""
    if isinstance(value, str) and name in (*CHAT_NAMES, *_TOKEN_NAMES) and value.startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
                return parse(value)
    return value


def _text_of(content: Any) -> str:
    """Return a message's content as one string."""
    if isinstance(content, list):  # A multimodal message is a list of parts, some of them text.
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "\n".join(str(part) for part in parts if part is not None)
    return "" if content is None else _clean(str(content)).strip()


def _clean(text: str) -> str:
    """Remove the differences that only reflect which program or system wrote the text."""
    text = text.encode(errors="replace").decode()  # JSON may hold half of a surrogate pair.
    if unicodedata.is_normalized("NFD", text):  # macOS stores accents as separate characters.
        text = unicodedata.normalize("NFC", text)
    return re.sub(r"\r\n?", "\n", text).replace("\xa0", " ").replace("\0", "")


def _is_single_value(value: Any) -> bool:
    """Tell whether this is a scalar, a conversation, token ids or a media file."""
    if isinstance(value, list):
        return is_chat(value) or (bool(value) and all(type(token) is int for token in value))
    return not isinstance(value, dict) or as_media(value) is not None
