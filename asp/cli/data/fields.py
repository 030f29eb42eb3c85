"""Choose the fields of a record that the model reads, and turn them into samples."""

from __future__ import annotations

import ast
import contextlib
import io
import json
import re
import statistics
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from asp.cli.data.media import TEXT, Media, kind_of

CHATS = ("messages", "conversations", "conversation")
TEXTS = (*CHATS, "text", "content", "sentence", "body")
PROMPTS = ("prompt", "instruction", "question", "query", "input")
ANSWERS = ("completion", "response", "answer", "output")
PAIR_STARTS = (*PROMPTS, "premise", "sentence1", "question1", "text1", "anchor")
PAIR_ENDS = (*ANSWERS, "text", "passage", "document", "context", "hypothesis", "sentence2")
METADATA = re.compile(
    r"(.*[ _.-])?(q?id|idx|uid|uuid|guid|key|index|hash|url|link|file|filename|path|label|"
    r"date|time|timestamp)s?"
)
_TOKEN_FIELDS = ("input_ids", "token_type_ids")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


class Pair(NamedTuple):
    first: str
    second: str


Chat = list[dict[str, str]]
Tokens = dict[str, list[int]]
Item = str | Chat | Pair | Tokens | Media
Columns = dict[str, list[Any]]  # From a field's dotted path to its values.


@dataclass
class Request:
    """What the user and the model ask of a source."""

    fields: list[str]
    splits: tuple[str, ...]
    most_files: int
    encoding: str | None
    kind: str | None = None
    wants_pairs: bool = False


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
                is_turn = path in CHATS and isinstance(element, dict)  # A turn without a role.
                add(path, element.get("content") if is_turn else element)
        else:
            for key, element in value.items():  # pandas saves a column as {"0": ..., "1": ...}.
                add(path if str(key).isdigit() else f"{path}.{normal_name(key)}", element)

    for name, value in record.items():
        add(normal_name(name), _parse_cell(normal_name(name), value))
    return columns


def choose(columns: Columns, request: Request, place: str) -> tuple[str, ...]:
    """Return the fields to read, judging by their names and a sample of their values."""
    if request.fields:
        whole = ",".join(request.fields)  # A column's own name may contain a comma.
        names = [name for name in columns if re.sub(" *, *", ",", name) == whole] or request.fields
        if missing := [name for name in names if name not in columns]:
            raise ValueError(
                f"{place} has no field {missing[0]!r}. Choose among {listed(columns)}."
            )
        if len(names) > 2 or len(set(names)) < len(names):
            raise ValueError(f"--field takes one name or two different names, got {whole!r}.")
        return tuple(names)
    filled = {name: values for name, values in columns.items() if values}
    media = [name for name, values in filled.items() if kind_of(values[0]) != TEXT]
    if media and request.kind != TEXT:
        return (([name for name in media if kind_of(filled[name][0]) == request.kind] or media)[0],)
    strings = [
        name
        for name, values in filled.items()
        if all(isinstance(value, str) for value in values)
        and not (METADATA.fullmatch(name) or all(map(is_number, values)))
    ]
    prose = [name for name in strings if is_prose(filled[name])]
    if request.wants_pairs:
        starts = [name for name in strings if name in PAIR_STARTS]
        pair = starts + [n for n in strings if n not in starts and (n in PAIR_ENDS or n in prose)]
        if len(pair) == 2:
            return tuple(pair)
    elif chosen := _choose_text(columns, strings, prose):
        return chosen
    if "input_ids" in filled:
        return ("input_ids",)
    if request.wants_pairs:
        raise ValueError(
            f"this model scores pairs of texts, and {place} has no clear pair among "
            f"{listed(columns)}. Name two fields, as in --field query,passage. If the model "
            "scores single texts, name one."
        )
    if media:
        return (media[0],)
    raise ValueError(
        f"it is unclear which field holds the text at {place}. "
        f"Choose with --field among {listed(columns)}."
    )


def _choose_text(columns: Columns, strings: list[str], prose: list[str]) -> tuple[str, ...]:
    if chats := [name for name, values in columns.items() if values and is_chat(values[0])]:
        return tuple([name for name in TEXTS if name in chats][:1] or chats[: len(chats) == 1])
    named = [name for name in TEXTS if name in columns]
    if name := next((name for name in named if name in prose), None):
        return (name,)
    prompt, answer = (next((n for n in kind if n in strings), None) for kind in (PROMPTS, ANSWERS))
    if prompt and answer:
        extras = [n for n in ("input", "context", "system") if n in columns and n != prompt]
        return (prompt, *extras, answer)
    if named:  # Prose in another field suggests that the known name is only metadata here.
        return () if prose else (max(named, key=lambda name: bool(columns[name])),)
    varied = [name for name in strings if 2 * len(set(columns[name])) > len(columns[name])]
    nested = [name for name in prose if name.rpartition(".")[2] in TEXTS]
    found = [name for name in strings if name == "prompt"] or nested or prose or varied
    found = found or [name for name in strings if len(columns) == 1]
    return tuple(found) if len(found) == 1 and (prose or "input_ids" not in columns) else ()


def items_of(columns: Columns, names: Sequence[str], is_pair: bool, place: str) -> Iterator[Item]:
    values = [columns.get(name, []) for name in names]
    if len(names) == 1:
        yield from (_item(value, columns, names[0], place) for value in values[0])
    elif is_pair:
        firsts, seconds = values
        if not all(isinstance(value, str) for value in firsts + seconds):
            raise ValueError(f"{listed(names)} are not both text at {place}. Choose with --field.")
        if len(firsts) == 1:  # One query may have a list of passages.
            firsts = firsts * len(seconds)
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
        turns = [{normal_name(key): part for key, part in turn.items()} for turn in value]
        roles = [normal_name(turn.get("role", turn.get("from"))) for turn in turns]
        texts = [_text_of(turn.get("content", turn.get("value"))) for turn in turns]
        return [{"role": _ROLES.get(r, r), "content": t} for r, t in zip(roles, texts, strict=True)]
    if not isinstance(value, list):
        raise ValueError(f"{name!r} is no text at {place}. Choose another field with --field.")
    mask = (columns.get("attention_mask") or [[1] * len(value)])[0]
    rows = {key: columns[key][0] for key in _TOKEN_FIELDS if columns.get(key)} | {
        "input_ids": value
    }
    if any(not isinstance(row, list) or len(row) != len(value) for row in (mask, *rows.values())):
        raise ValueError(f"the token ids and their mask differ in length at {place}.")
    return {key: [id_ for id_, m in zip(row, mask, strict=True) if m] for key, row in rows.items()}


def _parse_cell(name: str, value: Any) -> Any:
    """A table stores a conversation or token ids as JSON, or as pandas prints a Python list."""
    if isinstance(value, str) and name in (*CHATS, *_TOKEN_FIELDS, "attention_mask"):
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


def is_prose(texts: Sequence[str]) -> bool:
    # Chinese, Japanese and Thai have no spaces, so two of their characters count as a word.
    starts = [text[:200] for text in texts]
    words = (len(s.split()) + len(re.findall("[\u0e00-\ud7ff]", s)) / 2 for s in starts)
    return bool(starts) and statistics.median(words) >= 3


def is_number(text: str) -> bool:
    return re.fullmatch(r"\s*[-+]?\d[\d.,:/ -]*([eE][-+]?\d+)?%?", text.rstrip()) is not None


def normal_name(name: object) -> str:
    return str(name).strip().lower()


def listed(names: Iterable[str]) -> str:
    quoted = [repr(name[:40]) for name in names]
    return ", ".join(quoted[:30]) + (", ..." if quoted[30:] else "")
