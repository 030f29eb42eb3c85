"""Tokenizes text samples with a transformers tokenizer. Token ids pass through unchanged.

A causal language model reads windows: equal slices of all the text joined together. Any other text
model reads one *sentence* (a non-empty line of a sample's text), or one pair, at a time.

A sample is a string, a `Chat` (a list of messages), a `Pair` of texts, or `Tokens` (a dict with
"input_ids", from data that was already tokenized).
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from asp.data.samples import Chat, Pair, Tokens, lines_of

# Texts are cut to this many characters for each token that is needed, before they are tokenized.
# The bound is generous, and only keeps a huge text from being tokenized whole.
_CHARACTERS_PER_TOKEN = 16
Text = str | Chat | Pair


def windows(text: str, tokenizer: Any, length: int, count: int) -> list[dict[str, Tensor]]:
    """Return the text's first `count` windows of `length` tokens, each as a batch of one."""
    return _cut_windows(_encode(text, tokenizer, length * count), tokenizer, length, count)


def joined_windows(
    samples: Iterable[Text | Tokens], tokenizer: Any, length: int, count: int
) -> list[dict[str, Tensor]]:
    """Join the samples and cut them into windows, reading no more samples than fill the windows."""
    needed = length * count
    ids: list[int] = []
    # Text that has been read but is not in `ids` yet, and an estimate of its token count. Samples
    # are tokenized one by one only for that estimate. The final ids come from the joined text.
    text, text_tokens = "", 0
    for sample in samples:
        if isinstance(sample, dict):
            ids += _encode(text, tokenizer, needed) + sample["input_ids"]
            text, text_tokens = "", 0
        else:
            text += (rendered := _render(sample, tokenizer))
            # Tokens can merge where two texts are joined, so each text counts for one token less.
            text_tokens += len(_encode(rendered, tokenizer, needed)) - 1
        if len(ids) + text_tokens >= needed:
            break
    return _cut_windows(ids + _encode(text, tokenizer, needed), tokenizer, length, count)


def sentences(
    samples: Iterable[Text | Tokens], tokenizer: Any, length: int, joins_pairs: bool
) -> Iterator[dict[str, Any]]:
    """Yield unpadded encodings, cut to `length` tokens: one for each line of a sample's text.

    A sample of token ids is always one input. With `joins_pairs`, so is a whole pair.
    """
    for sample in samples:
        if isinstance(sample, dict):
            rows = {name: row[:length] for name, row in sample.items()}
            yield {**rows, "attention_mask": [1] * len(rows["input_ids"])}
            continue
        single_lines: Iterable[tuple[str, ...]] = ((line,) for line in plain_lines([sample]))
        for texts in [sample] if joins_pairs and isinstance(sample, Pair) else single_lines:
            starts = (text[: length * _CHARACTERS_PER_TOKEN] for text in texts)
            yield tokenizer(*starts, truncation=True, max_length=length, return_attention_mask=True)


def plain_lines(samples: Iterable[Text]) -> Iterator[str]:
    """Yield the non-empty lines of strings, pairs and chat messages, without any chat template."""
    for sample in samples:
        for part in [sample] if isinstance(sample, str) else sample:
            yield from lines_of(part if isinstance(part, str) else part["content"])


def with_start_tokens(ids: list[int], tokenizer: Any) -> list[int]:
    """Prepend what the tokenizer puts before a text, such as BOS, unless `ids` starts with it."""
    # Tokenize an arbitrary text, to see which special tokens come before it.
    encoded = tokenizer("a", return_special_tokens_mask=True)
    count = len(list(itertools.takewhile(bool, encoded["special_tokens_mask"])))
    start = list(encoded["input_ids"][:count])
    return ids if ids[:count] == start else start + ids


def _encode(text: str, tokenizer: Any, needed: int) -> list[int]:
    """Tokenize enough of the text for `needed` tokens, without adding special tokens."""
    start = text[: needed * _CHARACTERS_PER_TOKEN]
    return list(tokenizer(start, add_special_tokens=False, verbose=False).input_ids)


def _cut_windows(
    ids: list[int], tokenizer: Any, length: int, count: int
) -> list[dict[str, Tensor]]:
    """Cut up to `count` full windows, or a single shorter one if `ids` cannot fill any.

    Every window gets the tokenizer's start tokens, because some models, such as Gemma, predict
    nonsense without BOS.
    """
    rows: list[list[int]] = []
    position = 0
    while position < len(ids) and len(rows) < count:
        window = ids[position : position + length]
        row = with_start_tokens(window, tokenizer)
        position += max(1, length - (len(row) - len(window)))  # The start tokens take up room.
        if len(row) >= length or not rows:
            rows.append(row[:length])
    return [{"input_ids": torch.tensor([row])} for row in rows]


def _render(sample: Text, tokenizer: Any) -> str:
    """Return the sample as text. Conversations and pairs go through the chat template, if any."""
    if isinstance(sample, str) or not tokenizer.chat_template:
        return "".join(f"{line}\n" for line in plain_lines([sample]))
    from jinja2 import TemplateError

    if isinstance(sample, Pair):
        turns = zip(("user", "assistant"), sample, strict=True)
        sample = [{"role": role, "content": text} for role, text in turns]
    try:
        return str(tokenizer.apply_chat_template(sample, tokenize=False))
    except TemplateError as error:
        raise ValueError(
            f"the model's chat template rejects the conversation that starts with "
            f"{sample[0]['content'][:40]!r} ({error}). Correct or remove it."
        ) from error
