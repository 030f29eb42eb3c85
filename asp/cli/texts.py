"""A user's text or JSON Lines file as batches of tokens."""

from __future__ import annotations

import codecs
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_BOMS = (
    *((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32")),
    *((codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")),
)
_TEXT_FIELDS = ("text", "content", "sentence", "prompt")
_SENTENCES_AT_ONCE = 8
_CHARACTERS_PER_TOKEN = 16  # generously, so that a huge file is not tokenized whole


def read_text(path: Path) -> str:
    """Plain text as it stands; the records of JSON Lines with a blank line between them."""
    text = _decoded(path).replace("\r\n", "\n").replace("\r", "\n")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _starts_with_record(text):
        text = "\n\n".join(_text_of(record, path, line) for line, record in _records(text, path))
    if not text.strip():
        raise ValueError(f"{path} holds no text.")
    return text


def windows(text: str, tokenizer: Any, length: int, count: int) -> list[dict[str, Tensor]]:
    """The first `count` runs of `length` tokens; or the whole text, if it is shorter than one."""
    ids = tokenizer(text[: length * count * _CHARACTERS_PER_TOKEN], verbose=False).input_ids
    whole = max(1, min(count, len(ids) // length))
    return [{"input_ids": torch.tensor([ids[at * length :][:length]])} for at in range(whole)]


def sentences(text: str, tokenizer: Any, length: int, count: int) -> list[dict[str, Tensor]]:
    """Padded batches of lines, until they hold as many tokens as the windows would."""
    lines, batches, tokens = [line for line in text.split("\n") if line.strip()], [], 0
    for start in range(0, len(lines), _SENTENCES_AT_ONCE):
        own = lines[start : start + _SENTENCES_AT_ONCE]
        options = {"truncation": True, "max_length": length, "return_attention_mask": True}
        batches.append(dict(tokenizer(own, padding=True, return_tensors="pt", **options)))
        tokens += int(batches[-1]["attention_mask"].sum())
        if tokens >= length * count:
            break
    return batches


def _decoded(path: Path) -> str:
    content = path.read_bytes()
    encoding = next((name for mark, name in _BOMS if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and (zeros := content[:4096].count(0)) > len(content[:4096]) // 8:
        encoding = "utf-16-le" if content[1:4096:2].count(0) > zeros // 2 else "utf-16-be"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise ValueError(
            f"{path} is not {error.encoding} text at line {line}. Save it as UTF-8."
        ) from error
    return text.replace("\ufeff", "")  # joined files have one each


def _starts_with_record(text: str) -> bool:
    try:
        return isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except ValueError:
        return False


def _records(text: str, path: Path) -> list[tuple[int, Any]]:
    """With each one's line. A record may span lines, and an array stands for its elements."""
    decoder, records, at, line = json.JSONDecoder(strict=False), [], 0, 1
    while (start := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path} is not valid JSON at line {error.lineno}: {error.msg}."
            ) from error
        records += [(line, each) for each in (value if isinstance(value, list) else [value])]
        line += text.count("\n", start, at)
    return records


def _text_of(record: Any, path: Path, line: int) -> str:
    if isinstance(record, str):
        return record
    fields = (
        {str(key).strip().lower(): each for key, each in record.items()}
        if isinstance(record, dict)
        else {}
    )
    if isinstance(fields.get("messages"), list):
        return "\n".join(_text_of(message, path, line) for message in fields["messages"])
    strings = {key: each for key, each in fields.items() if isinstance(each, str)}
    named = [strings[key] for key in _TEXT_FIELDS if key in strings]
    if named or (len(strings) == 1 and not any(key in fields for key in _TEXT_FIELDS)):
        return (named or list(strings.values()))[0]
    if wrong := [key for key in _TEXT_FIELDS if key in fields]:
        raise ValueError(f'{path}: "{wrong[0]}" is not a string in the record at line {line}.')
    raise ValueError(
        f'{path} has no "text" in the record at line {line}'
        + (f", only {', '.join(map(repr, fields))}." if fields else ".")
    )
