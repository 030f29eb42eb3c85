"""The options of an exported model's `generate`, with transformers' names and meanings.

An exported model is one that asp has compiled ahead of time to native code, with AOTInductor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from asp._text import did_you_mean


@dataclass(frozen=True)
class GenerationOptions:
    """Validated options. The defaults are what transformers uses for a model that sets none."""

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
    forced_eos_token_id: int | Sequence[int] | None = None
    eos_token_id: int | Sequence[int] | None = None
    pad_token_id: int | None = None

    @classmethod
    def for_call(cls, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> GenerationOptions:
        """Combine the options `given` to one call of `generate` with the model's `defaults`.

        The defaults are the settings that the model's generation config had when it was exported.
        """
        options = dict(defaults)
        if given.get("max_length") is not None:
            options["max_new_tokens"] = None  # Its default would override the given `max_length`.
        for name, value in given.items():
            if name not in OPTION_NAMES:
                hint = did_you_mean(name, OPTION_NAMES, count=1)
                raise TypeError(
                    f"an exported model's generate has no option {name!r}.{hint} It takes "
                    f"attention_mask, streamer, {', '.join(OPTION_NAMES)}. "
                    "asp.compile(model).generate takes all of transformers' options."
                )
            options[name] = value.tolist() if hasattr(value, "tolist") else value
        return cls(**options)

    def __post_init__(self) -> None:
        def require(name: str, kind: type, is_valid: Callable[[Any], bool], expected: str) -> None:
            """Raise unless the option is None, or a valid `kind`. `expected` words the error."""
            value = getattr(self, name)
            has_kind = isinstance(value, kind) and not isinstance(value, bool)
            if value is not None and not (has_kind and is_valid(value)):
                raise ValueError(f"{name} must be {expected}, got {value!r}.")

        for name in ("max_new_tokens", "max_length"):
            require(name, int, lambda count: count > 0, "a positive integer")
        for name in ("min_new_tokens", "min_length", "top_k", "no_repeat_ngram_size"):
            require(name, int, lambda count: count >= 0, "a non-negative integer")
        require("pad_token_id", int, lambda _: True, "a token id")  # Some configs hold -1.
        require("forced_bos_token_id", int, lambda token: token >= 0, "a token id")
        for name in ("top_p", "min_p"):
            require(name, Real, lambda probability: 0 <= probability <= 1, "between 0 and 1")
        require("repetition_penalty", Real, _is_positive, "positive")
        positive = "positive (for greedy decoding, set do_sample=False)"
        require("temperature", Real, lambda x: _is_positive(x) or not self.do_sample, positive)
        if self.do_sample not in (True, False, None):
            raise ValueError(f"do_sample must be True or False, got {self.do_sample!r}.")
        for name in ("eos_token_id", "forced_eos_token_id"):
            require(name, object, lambda ids: _is_id_list(as_list(ids)), "one or more token ids")
        for name in ("suppress_tokens", "begin_suppress_tokens"):
            require(name, Sequence, _is_id_list, "a list of token ids")
        require("bad_words_ids", Sequence, _is_word_list, "a list of lists of token ids")

    @property
    def end_tokens(self) -> list[int]:
        return as_list(self.eos_token_id)


OPTION_NAMES = [field.name for field in fields(GenerationOptions)]


def as_list(ids: Any) -> list[int]:
    """Convert None, one token id or a sequence of ids to a list of ids."""
    return [] if ids is None else list(ids) if isinstance(ids, (list, tuple)) else [ids]


def _is_positive(number: float) -> bool:
    return 0 < number < math.inf


def _is_id_list(ids: object) -> bool:
    return isinstance(ids, (list, tuple)) and all(type(id) is int and id >= 0 for id in ids)


def _is_word_list(words: Sequence[object]) -> bool:
    """Tell whether each word is a non-empty list of token ids, as `bad_words_ids` requires."""
    return all(_is_id_list(word) and word for word in words)
