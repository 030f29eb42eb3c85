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

_ALTERNATIVE = "asp.compile(model).generate takes all of transformers' options."
_DEFAULT_NEW_TOKENS = 20  # This is transformers' default.
# Settings of transformers that change the generated text, but that an export does not implement.
# Each maps to the value at which it has no effect.
UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "num_beam_groups"), 1),
    **dict.fromkeys(("typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "token_healing"), 0),
    **dict.fromkeys(("top_h", "sequence_bias", "max_time", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
    **dict.fromkeys(("constraints", "force_words_ids")),
}
# A call may also turn off these features of transformers, which an export lacks.
_NEUTRAL_VALUES = {
    **UNSUPPORTED,
    **dict.fromkeys(("return_dict_in_generate", "output_scores", "output_logits"), False),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "synced_gpus"), False),
    **dict.fromkeys(("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")),
    **dict.fromkeys(("assistant_model", "past_key_values", "remove_invalid_values"), False),
}
# No value of these changes the tokens. The last four apply only to beam search.
_IGNORED = (
    *("use_cache", "cache_implementation", "disable_compile", "renormalize_logits"),
    *("bos_token_id", "decoder_start_token_id", "transformers_version", "_from_model_config"),
    *("length_penalty", "early_stopping", "diversity_penalty", "low_memory"),
)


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
    stop_strings: str | Sequence[str] | None = None
    # These two are OpenAI's. They lower the logit of each token that has been generated before: the
    # first once, and the second for every occurrence.
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    @classmethod
    def for_call(cls, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> GenerationOptions:
        """Combine the options `given` to one call of `generate` with the model's `defaults`.

        The defaults are the settings that the model's generation config had when it was exported.
        """
        options, given = dict(defaults), dict(given)
        if (config := given.pop("generation_config", None)) is not None:
            given = config.to_diff_dict() | given
        if given.get("max_length") is not None:
            options["max_new_tokens"] = None  # Its default would override the given `max_length`.
        for name, value in given.items():
            plain = value.tolist() if hasattr(value, "tolist") else value
            if name in OPTION_NAMES:
                options[name] = plain
            elif name in _NEUTRAL_VALUES:
                if has_effect(plain, neutral := _NEUTRAL_VALUES[name]):
                    raise TypeError(
                        f"an exported model's generate has no option {name!r}, except at its "
                        f"neutral value, {neutral}. {_ALTERNATIVE}"
                    )
            elif name not in _IGNORED:
                hint = did_you_mean(name, OPTION_NAMES, count=1)
                raise TypeError(
                    f"an exported model's generate has no option {name!r}.{hint} It takes "
                    f"attention_mask, streamer, seed, {', '.join(OPTION_NAMES)}. {_ALTERNATIVE}"
                )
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
        are_texts = all(isinstance(stop, str) and stop for stop in self.stops)
        require("stop_strings", object, lambda _: are_texts, "one or more non-empty strings")
        for name in ("presence_penalty", "frequency_penalty"):
            require(name, Real, lambda penalty: -2 <= penalty <= 2, "between -2 and 2")

    def count_new_tokens(self, prompt_length: int) -> int:
        """Return how many tokens the options ask for. `max_new_tokens` overrides `max_length`."""
        if self.max_new_tokens is not None or self.max_length is None:
            return self.max_new_tokens or _DEFAULT_NEW_TOKENS
        if self.max_length <= prompt_length:
            raise ValueError(
                f"the prompt has {prompt_length} tokens, so max_length={self.max_length} leaves no "
                "room for new ones. Set max_new_tokens instead."
            )
        return self.max_length - prompt_length

    @property
    def stops(self) -> list[str]:
        return as_list(self.stop_strings)

    @property
    def end_tokens(self) -> list[int]:
        return as_list(self.eos_token_id)


OPTION_NAMES = [field.name for field in fields(GenerationOptions)]


def as_list(items: Any) -> list[Any]:
    """Convert None, one item such as a token id, or a sequence of items to a list."""
    return [] if items is None else list(items) if isinstance(items, (list, tuple)) else [items]


def with_implied_sampling(given: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the options that are None, and set `do_sample`, for callers that have no such option.

    Any sampling option turns sampling on, except that a temperature of 0 means greedy decoding.
    """
    options = {name: value for name, value in given.items() if value is not None}
    if options.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        options["do_sample"] = options.get("temperature") != 0
    return options


def has_effect(value: Any, neutral: Any) -> bool:
    """Return whether a setting is neither empty nor at its `neutral` value."""
    return value not in (None, [], {}, neutral)


def _is_positive(number: float) -> bool:
    return 0 < number < math.inf


def _is_id_list(ids: object) -> bool:
    return isinstance(ids, (list, tuple)) and all(type(id) is int and id >= 0 for id in ids)


def _is_word_list(words: Sequence[object]) -> bool:
    """Tell whether each word is a non-empty list of token ids, as `bad_words_ids` requires."""
    return all(_is_id_list(word) and word for word in words)
