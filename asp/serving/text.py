"""The tokenizer and chat template in an exported file. Using them needs no transformers."""

from __future__ import annotations

import datetime
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from asp._optional import require

_TOKENIZER, _CHAT = "tokenizer.json", "chat.json"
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
        self._new_stream, self._chat = tokenizers.decoders.DecodeStream, json.loads(files[_CHAT])

    @property
    def has_chat_template(self) -> bool:
        return self._chat["template"] is not None

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Up to where the assistant's answer begins."""
        prompt = _render(self._chat["template"], messages=messages, **self._chat["special_tokens"])
        return list(self._tokenizer.encode(prompt, add_special_tokens=False).ids)

    def decoder(self) -> Callable[[int], str]:
        """Gives the text that each further token completes: a character may take several."""
        stream = self._new_stream(skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token) or ""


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
