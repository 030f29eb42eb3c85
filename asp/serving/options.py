"""`generate`'s options, with transformers' names and meanings."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class GenerationOptions:
    """The defaults are transformers' own, for a model that sets none."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    do_sample: bool = False
    temperature: float | None = 1.0
    top_k: int | None = 50
    top_p: float | None = 1.0
    repetition_penalty: float | None = 1.0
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
            is_number = isinstance(value, kind) and not isinstance(value, bool)
            if value is not None and not (is_number and holds(value)):
                raise ValueError(f"{name} must be {wanted}, got {value!r}.")

        for name in ("max_new_tokens", "max_length"):
            require(name, int, lambda count: count > 0, "a whole number above 0")
        for name in ("min_new_tokens", "top_k"):
            require(name, int, lambda count: count >= 0, "a whole number from 0 on")
        require("pad_token_id", int, lambda _: True, "a token's id")
        require("top_p", numbers.Real, lambda share: 0 <= share <= 1, "from 0 to 1")
        require("repetition_penalty", numbers.Real, lambda x: 0 < x < math.inf, "above 0")
        require(
            "temperature",
            numbers.Real,
            lambda x: 0 < x < math.inf or not self.do_sample,
            "above 0 (for greedy decoding, set do_sample=False)",
        )
        if self.do_sample not in (True, False, None):
            raise ValueError(f"do_sample must be True or False, got {self.do_sample!r}.")
        if not all(type(each) is int and each >= 0 for each in self.end_tokens):
            raise ValueError(f"eos_token_id must be one or more ids, got {self.eos_token_id!r}.")

    @property
    def end_tokens(self) -> list[int]:
        ends = self.eos_token_id
        return [] if ends is None else list(ends) if isinstance(ends, (list, tuple)) else [ends]


NAMES = [each.name for each in fields(GenerationOptions)]
