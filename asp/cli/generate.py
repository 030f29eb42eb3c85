"""`asp generate`."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asp.runtime import archive
from asp.runtime.generation import ExportedLanguageModel
from asp.runtime.tokenizer import Message, Text

_SAMPLING = ("temperature", "top_k", "top_p")
_CONTROLS = re.compile("[\0-\b\v-\x1f\x7f-\x9f]")  # a terminal would obey them


def run(options: argparse.Namespace) -> None:
    contents = archive.read(Path(options.source))
    if "language_model" not in contents.manifest:
        raise ValueError(
            f"{options.source} holds {contents.manifest['model']}, which was not exported to "
            "generate. Call it through asp.load_exported."
        )
    model, text, settings = (
        ExportedLanguageModel(contents),
        Text(contents.extras),
        _settings(options),
    )
    is_chat = text.has_chat_template and not options.raw
    if options.system is not None and not is_chat:
        raise ValueError("--system needs a chat template, and this model has none.")
    if options.threads:
        torch.set_num_threads(options.threads)
    torch.manual_seed(torch.seed() if options.seed is None else options.seed)

    messages = [] if options.system is None else [{"role": "system", "content": options.system}]
    # A chat keeps room for the answer, but gives it at most half of the context.
    longest = model.max_length - min(options.max_new_tokens, model.max_length // 2)
    for prompt in _prompts(options):
        if is_chat:
            turns = _recent_turns(text, [*messages, {"role": "user", "content": prompt}], longest)
        tokens = text.encode_chat(turns) if is_chat else text.encode(prompt)
        if _is_interactive(options) and len(tokens) > model.max_length:
            _say(f"that takes {len(tokens)} tokens, and {model.max_length} fit. Shorten it.")
            continue
        if is_chat and len(turns) <= len(messages):
            _say("the chat is full, so its oldest turns are left out.")
        printer = _Printer(text, "" if is_chat else prompt)
        model.generate(
            ids := torch.tensor([tokens]), torch.ones_like(ids), streamer=printer, **settings
        )
        if is_chat:
            messages = [*turns, {"role": "assistant", "content": printer.answer}]


def _recent_turns(text: Text, messages: list[Message], longest: int) -> list[Message]:
    """Drop the oldest questions and answers until the chat has at most `longest` tokens."""
    first = int(messages[0]["role"] == "system")
    while len(messages) > first + 1 and len(text.encode_chat(messages)) > longest:
        messages = messages[:first] + messages[first + 2 :]
    return messages


def _say(message: str) -> None:
    print(f"asp: {message}", file=sys.stderr)


def _is_interactive(options: argparse.Namespace) -> bool:
    return options.prompt is None and sys.stdin.isatty()


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    names = ("max_new_tokens", "repetition_penalty", *_SAMPLING)
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    if any(name in given for name in _SAMPLING):
        given["do_sample"] = options.temperature != 0
    return given


def _prompts(options: argparse.Namespace) -> Iterator[str]:
    given = options.prompt
    if _is_interactive(options):
        while print("> ", end="", file=sys.stderr, flush=True) or (line := sys.stdin.readline()):
            if line.strip():
                yield line.rstrip("\n")
        return
    prompt = sys.stdin.buffer.read().decode("utf-8-sig").rstrip("\r\n") if given is None else given
    if not prompt.strip():
        raise ValueError("the prompt is empty.")
    yield prompt


class _Printer:
    """A streamer. A model without a chat template continues its prompt, so that is shown too."""

    def __init__(self, text: Text, opening: str) -> None:
        self._decode, self._opening, self.answer = text.decoder(), opening, ""

    def put(self, tokens: Tensor) -> None:
        if tokens.dim() == 1:
            self.answer += (piece := self._decode(int(tokens)))
            self._show(piece)
        elif self._opening:
            for token in tokens[0].tolist():  # whether a space follows depends on them
                self._decode(token)
            self._decode.flush()
            self._show(self._opening)

    def end(self) -> None:
        self.answer += (piece := self._decode.flush())
        self._show(piece + "\n")

    def _show(self, piece: str) -> None:
        print(_CONTROLS.sub("", piece) if sys.stdout.isatty() else piece, end="", flush=True)
