"""Tokenize lines, conversations and text pairs, and pass on records that are already tokenized."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from asp.data.reading import lines_of
from asp.data.samples import Chat, Pair, Tokens

_CHARACTERS_PER_TOKEN = 16  # A generous bound, so that a huge text is not tokenized whole.
Text = str | Chat | Pair


def windows(text: str, tokenizer: Any, length: int, count: int) -> list[dict[str, Tensor]]:
    """Cut the first `count` windows of `length` tokens, or one shorter window from a short text."""
    return _cut(_encode(text, tokenizer, length * count), tokenizer, length, count)


def running_text(
    items: Iterable[Text | Tokens], tokenizer: Any, length: int, count: int
) -> list[dict[str, Tensor]]:
    """Join the items and cut them into windows, reading no more items than fill the windows."""
    needed, total = length * count, 0
    parts: list[str | list[int]] = []
    for item in items:
        part = item["input_ids"] if isinstance(item, dict) else _render(item, tokenizer)
        parts.append(part)
        # Two texts may share a token once they are joined, so each counts for one token less.
        total += len(_encode(part, tokenizer, needed)) - 1 if isinstance(part, str) else len(part)
        if total >= needed:
            break
    ids: list[int] = []
    for kind, run in itertools.groupby(parts, type):
        joined: Any = list(run)
        ids += (
            _encode("".join(joined), tokenizer, needed) if kind is str else itertools.chain(*joined)
        )
    return _cut(ids, tokenizer, length, count)


def sentences(
    items: Iterable[Text | Tokens], tokenizer: Any, length: int, joins_pairs: bool
) -> Iterator[dict[str, Any]]:
    """Yield an encoder's samples: one for each line, tokenized record or joined pair."""
    for item in items:
        if isinstance(item, dict):
            rows = {name: row[:length] for name, row in item.items()}
            yield {**rows, "attention_mask": [1] * len(rows["input_ids"])}
            continue
        samples: Iterable[tuple[str, ...]] = zip(plain_lines([item]))
        for texts in [item] if joins_pairs and isinstance(item, Pair) else samples:
            starts = (text[: length * _CHARACTERS_PER_TOKEN] for text in texts)
            yield tokenizer(*starts, truncation=True, max_length=length, return_attention_mask=True)


def plain_lines(items: Iterable[Text]) -> Iterator[str]:
    for item in items:
        for part in [item] if isinstance(item, str) else item:
            yield from lines_of(part if isinstance(part, str) else part["content"])


def _encode(text: str, tokenizer: Any, most: int) -> list[int]:
    start = text[: most * _CHARACTERS_PER_TOKEN]
    return list(tokenizer(start, add_special_tokens=False, verbose=False).input_ids)


def _cut(ids: list[int], tokenizer: Any, length: int, count: int) -> list[dict[str, Tensor]]:
    """Start every window with the tokenizer's BOS. Gemma's predictions are nonsense without it."""
    from asp.hf.self_calibration import with_start_tokens

    rows: list[list[int]] = []
    position = 0
    while position < len(ids) and len(rows) < count:
        text = ids[position : position + length]
        row = with_start_tokens(text, tokenizer)
        position += max(1, length - (len(row) - len(text)))
        if len(row) >= length or not rows:
            rows.append(row[:length])
    return [{"input_ids": torch.tensor([row])} for row in rows]


def _render(item: Text, tokenizer: Any) -> str:
    if isinstance(item, str) or not tokenizer.chat_template:
        return "".join(f"{line}\n" for line in plain_lines([item]))
    from jinja2 import TemplateError

    if isinstance(item, Pair):
        item = [
            {"role": "user", "content": item.first},
            {"role": "assistant", "content": item.second},
        ]
    try:
        return str(tokenizer.apply_chat_template(item, tokenize=False))
    except TemplateError as error:
        raise ValueError(
            f"the model's chat template refuses the conversation that starts with "
            f"{item[0]['content'][:40]!r} ({error}). Correct or remove it."
        ) from error
