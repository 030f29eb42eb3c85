"""Reads the settings in a model's generation config that an export stores as its defaults.

An export is a model that `asp.export` compiled into a file. Its `generate` is asp's own, and
implements only some of transformers' options, such as `temperature` and `top_p`. They are the
fields of `GenerationOptions`, and `OPTION_NAMES` lists their names.
"""

from __future__ import annotations

import contextlib
from typing import Any

from asp.runtime.generation_options import (
    OPTION_NAMES,
    UNSUPPORTED,
    GenerationOptions,
    as_list,
    has_effect,
)

# Stands for the assistant's answer in a chat, to find the token that the template puts after it.
_ANSWER = "An answer that no template contains"


def generation_defaults(model: Any, tokenizer: Any = None) -> dict[str, Any]:
    """Return the model's defaults for `generate`. Raises if an export could not follow them.

    If a tokenizer is given, its end tokens are added to `eos_token_id`. They are needed because a
    fine-tuned model's config often names only the end token of its base model.
    """
    config = model.generation_config
    unsupported = [
        f"{name}={getattr(config, name)!r}"
        for name, neutral in UNSUPPORTED.items()
        if has_effect(getattr(config, name, None), neutral)
    ]
    if unsupported:
        raise ValueError(
            f"the generation config of {type(model).__name__} sets {', '.join(unsupported)}, which "
            "an export cannot follow. Remove that from generation_config.json or from "
            "model.generation_config, or generate with asp.compile(model).generate."
        )
    values = {name: getattr(config, name, None) for name in OPTION_NAMES}
    defaults = {name: value for name, value in values.items() if value is not None}
    GenerationOptions(**defaults)  # This raises if a value is invalid.
    if tokenizer is not None:
        end_tokens = [*as_list(defaults.get("eos_token_id")), *_end_tokens(tokenizer)]
        defaults["eos_token_id"] = list(dict.fromkeys(end_tokens))
    return defaults


def _end_tokens(tokenizer: Any) -> list[int]:
    """Return the tokenizer's end token, and the special token that ends the assistant's turn."""
    end_tokens = as_list(tokenizer.eos_token_id)
    turns = [("user", "Hi"), ("assistant", _ANSWER), ("user", "Bye")]
    messages = [{"role": role, "content": content} for role, content in turns]
    with contextlib.suppress(Exception):  # The template may be missing, or refuse these messages.
        chat = tokenizer.apply_chat_template(messages, tokenize=False)
        after_answer = chat.partition(_ANSWER)[2].lstrip()
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token.special and after_answer.startswith(token.content):
                end_tokens.append(token_id)
    return end_tokens
