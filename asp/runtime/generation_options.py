"""`generate`'s options, with transformers' names and meanings."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class GenerationOptions:
    """The defaults are transformers' own, for a model that sets none."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int | None = None
    do_sample: bool = False
    temperature: float | None = 1.0
    top_k: int | None = 50
    top_p: float | None = 1.0
    min_p: float | None = None
    repetition_penalty: float | None = 1.0
    no_repeat_ngram_size: int | None = None
    bad_words_ids: Sequence[Sequence[int]] | None = None
    suppress_tokens: Sequence[int] | None = None
    begin_suppress_tokens: Sequence[int] | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Any = None
    eos_token_id: Any = None
    pad_token_id: int | None = None

    @classmethod
    def of(cls, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> GenerationOptions:
        for name in given.keys() - set(NAMES):
            close = difflib.get_close_matches(name, NAMES, 1)
            raise TypeError(
                f"an exported model's generate has no option {name!r}. "
                + (f"Did you mean {close[0]!r}? " if close else "")
                + f"It takes attention_mask, streamer, {', '.join(NAMES)}. "
                "asp.compile(model).generate takes all of transformers'."
            )
        if given.get("max_length") is not None:
            defaults = {**defaults, "max_new_tokens": None}
        plain = {name: getattr(each, "tolist", lambda v=each: v)() for name, each in given.items()}
        return cls(**{**defaults, **plain})

    def __post_init__(self) -> None:
        def require(name: str, kind: type, holds: Callable[[Any], bool], wanted: str) -> None:
            value = getattr(self, name)
            has_kind = isinstance(value, kind) and not isinstance(value, bool)
            if value is not None and not (has_kind and holds(value)):
                raise ValueError(f"{name} must be {wanted}, got {value!r}.")

        for name in ("max_new_tokens", "max_length"):
            require(name, int, lambda count: count > 0, "a whole number above 0")
        for name in ("min_new_tokens", "min_length", "top_k", "no_repeat_ngram_size"):
            require(name, int, lambda count: count >= 0, "a whole number from 0 on")
        require("pad_token_id", int, lambda _: True, "a token's id")
        require("forced_bos_token_id", int, lambda token: token >= 0, "a token's id")
        for name in ("top_p", "min_p"):
            require(name, numbers.Real, lambda share: 0 <= share <= 1, "from 0 to 1")
        require("repetition_penalty", numbers.Real, lambda x: 0 < x < math.inf, "above 0")
        require(
            "temperature",
            numbers.Real,
            lambda x: 0 < x < math.inf or not self.do_sample,
            "above 0 (for greedy decoding, set do_sample=False)",
        )
        if self.do_sample not in (True, False, None):
            raise ValueError(f"do_sample must be True or False, got {self.do_sample!r}.")
        for name in ("eos_token_id", "forced_eos_token_id"):
            require(name, object, lambda ids: _are_ids(as_list(ids)), "one or more ids")
        for name in ("suppress_tokens", "begin_suppress_tokens"):
            require(name, Sequence, _are_ids, "a list of ids")
        require(
            "bad_words_ids",
            Sequence,
            lambda words: all(_are_ids(word) and word for word in words),
            "a list of lists of ids",
        )

    @property
    def end_tokens(self) -> list[int]:
        return as_list(self.eos_token_id)


def as_list(ids: Any) -> list[int]:
    """transformers takes no id, one id or a list of them for its end tokens."""
    return [] if ids is None else list(ids) if isinstance(ids, (list, tuple)) else [ids]


def _are_ids(ids: Any) -> bool:
    return isinstance(ids, (list, tuple)) and all(type(id) is int and id >= 0 for id in ids)


NAMES = [each.name for each in fields(GenerationOptions)]
