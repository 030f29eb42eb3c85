"""The tokenizer and chat template in an exported file. Using them needs no transformers."""

from __future__ import annotations

import contextlib
import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from asp._optional import require

_TOKENIZER, _CHAT = "tokenizer.json", "chat.json"
_ANSWER = "An answer that no template contains"
Message = dict[str, str]


def tokenizer_files(tokenizer: Any) -> dict[str, str]:
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise TypeError(
            "tokenizer must be one of transformers' that the tokenizers library backs, got a "
            f"{type(tokenizer).__name__}."
        )
    template = tokenizer.get_chat_template() if tokenizer.chat_template else None
    chat = {"template": template, "special_tokens": tokenizer.special_tokens_map}
    return {_TOKENIZER: backend.to_str(), _CHAT: json.dumps(chat)}


class Text:
    def __init__(self, files: Mapping[str, str]) -> None:
        if _TOKENIZER not in files:
            raise ValueError(
                "the file holds no tokenizer. Make it with `asp export`, or pass tokenizer= to "
                "asp.export."
            )
        tokenizers = require("tokenizers", "reading text")
        self._tokenizer = tokenizers.Tokenizer.from_str(files[_TOKENIZER])
        self._tokenizer.no_truncation()  # it keeps the settings of its last call
        self._tokenizer.no_padding()
        self._chat = json.loads(files[_CHAT])

    @property
    def has_chat_template(self) -> bool:
        return self._chat["template"] is not None

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Up to where the assistant's answer begins."""
        return list(self._tokenizer.encode(self._render(messages), add_special_tokens=False).ids)

    def end_tokens(self) -> list[int]:
        """The tokenizer's end token, and the special token that ends the assistant's turn."""
        ends = [self._tokenizer.token_to_id(self._chat["special_tokens"].get("eos_token", ""))]
        if self.has_chat_template:
            turns = [("user", "Hi"), ("assistant", _ANSWER), ("user", "Bye")]
            with contextlib.suppress(Exception):  # The template may refuse this conversation.
                chat = self._render([{"role": role, "content": text} for role, text in turns])
                rest = chat.partition(_ANSWER)[2].lstrip()
                for id, token in self._tokenizer.get_added_tokens_decoder().items():
                    if token.special and rest.startswith(token.content):
                        ends.append(id)
        return [id for id in ends if id is not None]

    def decoder(self) -> StreamDecoder:
        return StreamDecoder(self._tokenizer)

    def _render(self, messages: Sequence[Message]) -> str:
        return _render(self._chat["template"], messages=messages, **self._chat["special_tokens"])


class StreamDecoder:
    """Turns tokens into text as they arrive. A character may take several tokens.

    tokenizers' own `DecodeStream` raises when a stray byte follows a character spelled in bytes.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._decode = tokenizer.decode
        self._previous: list[int] = []  # Whether a token starts with a space depends on them.
        self._pending: list[int] = []

    def __call__(self, token: int) -> str:
        """The text that `token` completes."""
        self._pending.append(token)
        text = self._pending_text()
        return self.flush() if text and not text.endswith("\N{REPLACEMENT CHARACTER}") else ""

    def flush(self) -> str:
        """The text that is held back, with a replacement character for each unfinished one."""
        if text := self._pending_text():
            self._previous, self._pending = self._pending, []
        return text

    def _pending_text(self) -> str:
        before, whole = self._decode(self._previous), self._decode(self._previous + self._pending)
        # One invalid byte spoils a whole run of byte tokens, including those already shown.
        return str(
            whole[len(before) :] if whole.startswith(before) else self._decode(self._pending)
        )


def _render(template: str, **variables: Any) -> str:
    """With the settings and functions that transformers gives a chat template."""
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """`{% generation %}` marks the assistant's text for training, and changes none."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise ValueError(f"the chat template refuses the messages: {message}")

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False, **how})
    return environment.from_string(template).render(
        **variables,
        tools=None,
        documents=None,
        add_generation_prompt=True,
        raise_exception=refuse,
        strftime_now=datetime.datetime.now().strftime,
    )
