"""Traces a transformers causal language model for `asp.export`, so that the export can generate."""

from __future__ import annotations

import contextlib
from typing import Any

from asp.exporting.capture import Captured, capture_step, explain_failure
from asp.hf.decoding_step import DecodingStep
from asp.hf.generation_defaults import generation_defaults
from asp.runtime.generation_options import as_list

_ANSWER = "An answer that no template contains"


def capture_decoding(model: Any, max_length: int, tokenizer: Any) -> Captured:
    """Trace one decoding step of `model`, which is changed in place. `tokenizer` may be None."""
    defaults = generation_defaults(
        model
    )  # This may refuse the model, so it precedes the long work.
    if tokenizer is not None:
        # A fine-tuned model's config often still names only the end token of its base model.
        end_tokens = [*as_list(defaults.get("eos_token_id")), *_end_tokens(tokenizer)]
        defaults["eos_token_id"] = list(dict.fromkeys(end_tokens))
    with explain_failure(model, "asp cannot keep a key-value cache for"):
        step = DecodingStep(model, max_length)
    step.check_max_length()
    captured = capture_step(step)
    captured.manifest["language_model"]["defaults"] = defaults
    return captured


def _end_tokens(tokenizer: Any) -> list[int]:
    """Return the tokenizer's end token, and the special token that ends the assistant's turn."""
    end_tokens = as_list(tokenizer.eos_token_id)
    turns = [("user", "Hi"), ("assistant", _ANSWER), ("user", "Bye")]
    messages = [{"role": role, "content": content} for role, content in turns]
    with contextlib.suppress(Exception):  # The template may be missing, or refuse these messages.
        chat = tokenizer.apply_chat_template(messages, tokenize=False)
        after_answer = chat.partition(_ANSWER)[2].lstrip()
        for id, token in tokenizer.added_tokens_decoder.items():
            if token.special and after_answer.startswith(token.content):
                end_tokens.append(id)
    return end_tokens
