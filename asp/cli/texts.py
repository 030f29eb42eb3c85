"""Texts and conversations as tokens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from asp.cli.data.fields import Chat
from asp.cli.data.reading import lines_of

_CHARACTERS_PER_TOKEN = 16  # generously, so that a huge text is not tokenized whole


def windows(
    text: str, tokenizer: Any, length: int, count: int, **options: Any
) -> list[dict[str, Tensor]]:
    """The first `count` runs of `length` tokens; or the whole text, if it is shorter than one."""
    start = text[: length * count * _CHARACTERS_PER_TOKEN]
    ids = tokenizer(start, verbose=False, **options).input_ids
    whole = max(1, min(count, len(ids) // length))
    return [{"input_ids": torch.tensor([ids[at * length :][:length]])} for at in range(whole)]


def running_text(
    items: Iterable[str | Chat], tokenizer: Any, length: int, count: int
) -> list[dict[str, Tensor]]:
    """`windows` of the items, of which it takes no more than fill them."""
    parts, tokens, has_template = [], 0, False
    for item in items:
        if isinstance(item, list) and tokenizer.chat_template:
            parts.append(_through_template(item, tokenizer))
            has_template = True
        else:
            parts.append("".join(f"{line}\n" for line in plain_lines([item])))
        start = parts[-1][: length * count * _CHARACTERS_PER_TOKEN]
        # Less one, as two parts may share a token once they are joined.
        tokens += len(tokenizer(start, add_special_tokens=False, verbose=False).input_ids) - 1
        if tokens >= length * count:
            break
    return windows("".join(parts), tokenizer, length, count, add_special_tokens=not has_template)


def sentences(items: Iterable[str | Chat], tokenizer: Any, length: int) -> Iterator[dict[str, Any]]:
    for line in plain_lines(items):
        start = line[: length * _CHARACTERS_PER_TOKEN]
        yield tokenizer(start, truncation=True, max_length=length, return_attention_mask=True)


def plain_lines(items: Iterable[str | Chat]) -> Iterator[str]:
    for item in items:
        for text in [item] if isinstance(item, str) else (turn["content"] for turn in item):
            yield from lines_of(text)


def _through_template(chat: Chat, tokenizer: Any) -> str:
    from jinja2 import TemplateError

    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False))
    except TemplateError as error:
        raise ValueError(
            f"the model's chat template refuses the conversation that starts with "
            f"{chat[0]['content'][:40]!r} ({error}). Mend or remove it."
        ) from error
