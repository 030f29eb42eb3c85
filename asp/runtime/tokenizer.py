"""The tokenizer and chat template stored in an export. Using them needs no transformers.

An export is the archive that `asp.export` writes. Beside the compiled model, it holds the two text
files that are named below.
"""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from asp._optional import require

# tokenizer.json is in the format of the tokenizers library. chat.json has the keys "template" and
# "special_tokens".
TOKENIZER_FILE, CHAT_FILE = "tokenizer.json", "chat.json"
Message = dict[str, str]  # One turn of a chat, with the keys "role" and "content".


class ExportedTokenizer:
    """Encodes prompts and chats. `files` maps the names of an export's text files to their text."""

    def __init__(self, files: Mapping[str, str]) -> None:
        if TOKENIZER_FILE not in files:
            raise ValueError(
                "the file holds no tokenizer. Make it with `asp export`, or pass tokenizer= to "
                "asp.export."
            )
        tokenizers = require("tokenizers", "reading text")
        self._tokenizer = tokenizers.Tokenizer.from_str(files[TOKENIZER_FILE])
        # A saved tokenizer keeps the truncation and padding of its last call in transformers.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._chat = json.loads(files[CHAT_FILE])
        self.has_chat_template = self._chat["template"] is not None

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Return the tokens of the chat, up to the point where the assistant's answer begins."""
        text = _render(self._chat["template"], messages=messages, **self._chat["special_tokens"])
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decoder(self) -> StreamDecoder:
        """Return a new decoder for one stream of generated tokens."""
        return StreamDecoder(self._tokenizer.decode)


class StreamDecoder:
    """Turns tokens into text as they arrive. One character may take several byte tokens.

    The tokenizers library has a `DecodeStream` for this, but `DecodeStream` raises when an invalid
    byte follows a character that was made of byte tokens. A *byte token* stands for one raw byte of
    UTF-8.
    """

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        # The tokens of the last text that was returned. They are decoded again with the pending
        # tokens, because a token's leading space depends on what comes before it.
        self._previous: list[int] = []
        self._pending: list[int] = []  # The tokens whose text has not been returned yet.

    def __call__(self, token: int) -> str:
        """Return the text that `token` completes, or "" in the middle of a character."""
        self._pending.append(token)
        return "" if self._pending_text().endswith("\N{REPLACEMENT CHARACTER}") else self.flush()

    def flush(self) -> str:
        """Return all pending text. An unfinished character becomes the replacement character."""
        if text := self._pending_text():
            self._previous, self._pending = self._pending, []
        return text

    def _pending_text(self) -> str:
        """Return the text that the pending tokens add after the previous ones."""
        before, whole = self._decode(self._previous), self._decode(self._previous + self._pending)
        # One invalid byte spoils a whole run of byte tokens, including those that were already
        # returned as text. In that case the pending tokens are decoded alone.
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._pending)


def _render(template: str, **variables: Any) -> str:
    """Render a Jinja chat template with the settings and functions that transformers provides."""
    import jinja2.ext
    import jinja2.sandbox

    class GenerationTag(jinja2.ext.Extension):
        """Accepts `{% generation %}` blocks, which only mark the assistant's text for training."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(f"the chat template refuses the messages: {message}")

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter escapes HTML characters and non-ASCII text, and transformers' does not.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(template).render(
        **variables,
        tools=None,
        documents=None,
        add_generation_prompt=True,
        raise_exception=raise_exception,
        strftime_now=datetime.datetime.now().strftime,
    )
