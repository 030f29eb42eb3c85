"""Which of a record's fields holds the text, the conversation, the image or the sound."""

from __future__ import annotations

import contextlib
import io
import json
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_CHATS = ("messages", "conversations", "conversation")
_TEXTS = ("text", "content", "sentence")
_PROMPTS = ("prompt", "instruction", "question", "query", "input")
_CONTEXTS = ("input", "context")
_ANSWERS = ("completion", "response", "answer", "output")
KNOWN_NAMES = (*_CHATS, *_TEXTS, *_PROMPTS)
_NO_TEXT = re.compile(
    r"(.*[ _.-])?(id|idx|uid|uuid|guid|key|index|hash|url|link|label|date|time|timestamp)s?"
)
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_SAID = ("content", "tool_calls", "function_call")
_WORDS_IN_PROSE = 3

Chat = list[dict[str, str]]
Media = Path | io.BytesIO
Item = str | Chat | Media


class Record(NamedTuple):
    place: str  # such as "line 3"
    value: Any


class Fields:
    """Chooses for each set of names, judging by the values in the first records."""

    def __init__(self, source: str, wanted: str | None, first: Sequence[Record]) -> None:
        self._source, self._wanted = source, wanted and normal_name(wanted)
        self._first = [_named(each.value) for each in first if isinstance(each.value, dict)]
        self._choices: dict[tuple[str, ...], tuple[str, ...]] = {}
        names = list(dict.fromkeys(name for each in self._first for name in each))
        if self._wanted and first and self._wanted not in names:
            has = f"Choose among {_listed(names)}." if names else "Leave --field out."
            raise ValueError(f"{source} has no field {wanted!r}. {has}")

    @property
    def chosen(self) -> list[str]:
        return list(dict.fromkeys(name for each in self._choices.values() for name in each))

    def items(self, record: Record) -> Iterator[Item]:
        if not isinstance(record.value, dict):
            yield from self._items(record.value, "a record", record.place)
            return
        fields = _named(record.value)
        if not any(fields.values()):
            return
        if (key := tuple(fields)) not in self._choices:
            self._choices[key] = self._choose(fields, record.place)
        names = self._choices[key]
        if len(names) == 1:
            value = fields.get(names[0])
            if names[0] in _CHATS and isinstance(value, str):  # in a table's cell
                with contextlib.suppress(ValueError, RecursionError):
                    value = json.loads(value)
            yield from self._items(value, repr(names[0]), record.place)
            return
        texts = {name: _plain(fields[name]) for name in names}
        system, answer = texts.pop("system", ""), texts.pop(names[-1])
        turns = {
            "system": system,
            "user": "\n\n".join(filter(None, texts.values())),
            "assistant": answer,
        }
        if chat := [{"role": role, "content": text} for role, text in turns.items() if text]:
            yield chat

    def _choose(self, fields: dict[str, Any], place: str) -> tuple[str, ...]:
        if self._wanted:
            return (self._wanted,)
        columns = {
            name: [each[name] for each in (*self._first, fields) if each.get(name)]
            for name in fields
        }
        media = [name for name, values in columns.items() if values and _is_media(values[0])]
        if found := media or [name for name in (*_CHATS, *_TEXTS) if columns.get(name)]:
            return (found[0],)
        strings = {
            name: values
            for name, values in columns.items()
            if values and all(isinstance(each, str) for each in values)
        }
        prompt, answer = (
            next((e for e in kind if e in strings), None) for kind in (_PROMPTS, _ANSWERS)
        )
        if prompt and answer:
            extras = [name for name in (*_CONTEXTS, "system") if name in fields and name != prompt]
            return (prompt, *extras, answer)
        if "prompt" in strings:
            return ("prompt",)
        possible = [
            name
            for name, values in strings.items()
            if not _NO_TEXT.fullmatch(name) and not all(map(is_number, values))
        ]
        prose = [name for name in possible if _is_prose(strings[name])]
        if len(prose or possible) == 1:
            return ((prose or possible)[0],)
        raise ValueError(
            f"{self._source}: it is unclear which field holds the text at {place}. "
            f"Choose with --field among {_listed(list(fields))}."
        )

    def _items(self, value: Any, what: str, place: str) -> Iterator[Item]:
        if _is_media(value):
            yield io.BytesIO(value["bytes"]) if value["bytes"] else Path(value["path"])
        elif isinstance(value, list) and value and all(map(is_turn, value)):
            yield [_turn(each) for each in value]
        elif what == repr(_CHATS[0]) and isinstance(value, list):  # turns without roles
            for each in value:
                yield from self.items(Record(place, each))
        elif isinstance(value, (str, Path)):
            yield value
        elif value:
            texts = list(value.values()) if isinstance(value, dict) else value  # a whole column
            if not isinstance(texts, list) or not all(isinstance(e, str | None) for e in texts):
                raise ValueError(
                    f"{self._source}: {what} is no text at {place}. Choose one with --field."
                )
            yield from filter(None, texts)


def normal_name(name: object) -> str:
    return str(name).strip().lower()


def is_number(text: str) -> bool:
    return re.fullmatch(r"\s*[-+]?\d[\d.,:/ -]*(e[-+]?\d+)?%?\s*", text) is not None


def is_turn(value: Any) -> bool:
    names = _named(value).keys() if isinstance(value, dict) else set()
    return names >= {"from", "value"} or ("role" in names and not names.isdisjoint(_SAID))


def _turn(value: dict[str, Any]) -> dict[str, str]:
    fields = _named(value)
    role = normal_name(fields.get("role", fields.get("from")))
    return {
        "role": _ROLES.get(role, role),
        "content": _plain(fields.get("content", fields.get("value"))),
    }


def _plain(content: Any) -> str:
    if isinstance(content, list):  # parts, of which some are text
        parts = (each.get("text") if isinstance(each, dict) else each for each in content)
        content = "\n".join(each for each in parts if isinstance(each, str))
    return "" if content is None else str(content).replace("\r\n", "\n").strip()


def _is_media(value: Any) -> bool:
    """As the datasets library stores it."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def _is_prose(values: list[str]) -> bool:
    # Some scripts have no spaces; their characters are about as long as words.
    words = (
        len(each.split()) + sum(letter >= "\u0e00" for letter in each[:99]) / 2 for each in values
    )
    return statistics.median(words) >= _WORDS_IN_PROSE


def _named(value: dict[Any, Any]) -> dict[str, Any]:
    return {normal_name(name): each for name, each in value.items()}


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30]) + (", ..." if len(names) > 30 else "")
