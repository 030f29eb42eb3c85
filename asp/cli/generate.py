"""`asp generate`: answers one prompt, or chats in a terminal, with an exported language model.

An export is the file that `asp export` writes. Its *manifest* is JSON that describes the model.
"""

from __future__ import annotations

import argparse
import re
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from asp.cli.main import notify
from asp.runtime import archive
from asp.runtime.generation import ExportedLanguageModel
from asp.runtime.generation_options import with_implied_sampling
from asp.runtime.requests import Generation
from asp.runtime.sampling import seeded_generator
from asp.runtime.tokenizer import ExportedTokenizer, Message

# These flags have the same names and meanings as options of `generate`.
_SAMPLING_FLAGS = ("temperature", "top_k", "top_p", "repetition_penalty")
_GENERATION_FLAGS = ("max_new_tokens", "stop_strings", *_SAMPLING_FLAGS)
# All control characters except tab and newline. They are removed from the model's output, because a
# terminal would execute an escape sequence.
_CONTROL_CHARACTERS = re.compile("[\0-\b\v-\x1f\x7f-\x9f]")


def run(options: argparse.Namespace) -> None:
    export = archive.read(Path(options.source))
    if "language_model" not in export.manifest:
        raise ValueError(
            f"{options.source} holds a {export.manifest['model']}, which was not exported to "
            "generate text. Call it in Python, through asp.load_exported."
        )
    model = ExportedLanguageModel(export)
    flags = {name: getattr(options, name) for name in _GENERATION_FLAGS}
    tokenizer, settings = model.plain_tokenizer, model.options(**with_implied_sampling(flags))
    # With `--raw`, the model continues the prompt as it is, without its chat template.
    is_chat = tokenizer.has_chat_template and not options.raw
    if options.system is not None and not is_chat:
        raise ValueError("--system needs a chat template, and this model has none.")
    if options.threads:
        torch.set_num_threads(options.threads)
    generator = seeded_generator(secrets.randbits(63) if options.seed is None else options.seed)

    is_interactive = options.prompt is None and sys.stdin.isatty()
    history = [] if options.system is None else [{"role": "system", "content": options.system}]
    # The most tokens that a chat's prompt may have. The rest of the context is reserved for the
    # answer, but the answer never reserves more than half of the context.
    limit = model.max_length - min(options.max_new_tokens, model.max_length // 2)
    for prompt in _typed_prompts() if is_interactive else [_single_prompt(options.prompt)]:
        if is_chat:
            chat = _recent_turns(tokenizer, [*history, {"role": "user", "content": prompt}], limit)
        tokens = tokenizer.encode_chat(chat) if is_chat else tokenizer.encode(prompt)
        if is_interactive and len(tokens) > model.max_length:
            notify(f"the prompt has {len(tokens)} tokens; only {model.max_length} fit. Shorten it.")
            continue
        if is_chat and len(chat) <= len(history):  # `_recent_turns` has dropped some messages.
            notify("the chat is full, so its oldest turns are left out.")
        request = model.text_request(tokens, settings, generator, is_chat)
        answer = _print_answer(model, request, echo="" if is_chat else prompt)
        if is_chat:
            history = [*chat, {"role": "assistant", "content": answer}]


def _recent_turns(tokenizer: ExportedTokenizer, chat: list[Message], limit: int) -> list[Message]:
    """Drop the oldest questions and answers until the chat has at most `limit` tokens.

    The system message and the last question are always kept.
    """
    oldest = 1 if chat[0]["role"] == "system" else 0
    while len(chat) > oldest + 1 and len(tokenizer.encode_chat(chat)) > limit:
        chat = chat[:oldest] + chat[oldest + 2 :]
    return chat


def _typed_prompts() -> Iterator[str]:
    """Yield each line that the user types, except blank ones, until the input ends."""
    # `print` returns None, so the loop's condition is the line that is typed after "> ".
    while print("> ", end="", file=sys.stderr, flush=True) or (line := sys.stdin.readline()):
        if line.strip():
            yield line.rstrip("\n")


def _single_prompt(prompt: str | None) -> str:
    """Return the prompt from the command line or, if there is none, all of standard input."""
    if prompt is None:
        prompt = sys.stdin.buffer.read().decode("utf-8-sig").rstrip("\r\n")
    if not prompt.strip():
        raise ValueError("the prompt is empty.")
    return prompt


def _print_answer(model: ExportedLanguageModel, request: Generation, echo: str) -> str:
    """Print `echo`, and then the answer as it is generated. Return the answer."""
    assert request.text is not None
    pieces = []
    _print(echo)
    try:
        for _ in model.run([request]):
            pieces.append(request.text.read())
            _print(pieces[-1])
    finally:
        print()
    model.warn_if_cut_short([request])
    return "".join(pieces)


def _print(text: str) -> None:
    print(_CONTROL_CHARACTERS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)
