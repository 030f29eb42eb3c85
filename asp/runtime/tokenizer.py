"""The tokenizer and chat template stored in an export, and the text of generated tokens.

An export is the archive that `asp.export` writes. Its *side files* are those of a Hugging Face
model's folder, by their names. Only `transformers_tokenizer` needs transformers. A *backend* is a
`Tokenizer` of the tokenizers library.
"""

from __future__ import annotations

import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from asp._optional import require
from asp.runtime.archive import as_folder

# The first is in the format of the tokenizers library. The second is asp's own, and has the keys
# "template" and "special_tokens".
TOKENIZER_FILE, CHAT_FILE = "tokenizer.json", "asp_chat.json"
Message = dict[str, str]  # One turn of a chat, with the keys "role" and "content".
# This character is put inside a special token's name to keep it from being read as that token, and
# the tokenizer then removes it. Unicode reserves it for such internal uses.
_BREAK = "\ufdd0"
_CONTEXT_TOKENS = 8  # So many tokens suffice to tell how the next one is decoded.
_MAX_PENDING_TOKENS = 32  # After so many, text is returned even if its last character is invalid.


def transformers_tokenizer(side_files: Mapping[str, bytes]) -> Any:
    """Return the stored tokenizer as an object of transformers, or None if there is none."""
    if "tokenizer_config.json" not in side_files:
        return None
    auto = require("transformers", "an export's `tokenizer`", extra="hf").AutoTokenizer
    with as_folder(side_files) as folder:
        return auto.from_pretrained(folder, trust_remote_code=False)


class ExportedTokenizer:
    """Encodes a language model's prompts and chats."""

    def __init__(self, side_files: Mapping[str, bytes]) -> None:
        if CHAT_FILE not in side_files:
            raise ValueError(
                "the file holds no tokenizer. Make it with `asp export`, or pass tokenizer= to "
                "asp.export."
            )
        tokenizers = require("tokenizers", "reading text")
        self.backend = backend = tokenizers.Tokenizer.from_buffer(side_files[TOKENIZER_FILE])
        # A saved tokenizer keeps the truncation and padding of its last call in transformers.
        backend.no_truncation()
        backend.no_padding()
        # Remove `_BREAK` in the normalizer, which runs after the special tokens have been found.
        steps = [tokenizers.normalizers.Replace(_BREAK, ""), backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([s for s in steps if s is not None])
        names = "|".join(map(re.escape, _special_tokens(backend).values()))
        self._special_start = re.compile(f"(?={names or '(?!)'}).", re.DOTALL)
        self._chat = json.loads(side_files[CHAT_FILE])
        self.has_chat_template = self._chat["template"] is not None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, `encode_batch` releases the GIL.
        (encoding,) = self.backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Return the tokens of the chat, up to the point where the assistant's answer begins.

        A special token's name in a message stays text, so a message cannot pose as another turn.
        """
        escaped = [
            {key: self._special_start.sub(rf"\g<0>{_BREAK}", text) for key, text in turn.items()}
            for turn in messages
        ]
        template = _compile(self._chat["template"])
        text = template.render(messages=escaped, **self._chat["special_tokens"])
        return self.encode(text, add_special_tokens=False)


def _special_tokens(backend: Any) -> dict[int, str]:
    added = backend.get_added_tokens_decoder()
    return {id: token.content for id, token in added.items() if token.special}


class TextStream:
    """The text of one sequence's generated tokens, up to the first stop string.

    Args:
        backend: The tokenizer.
        stop_strings: The text ends before the first of these that it contains.
        context: The tokens that the text continues. They decide whether it starts with a space.
        may_start_in_context: Also find a stop string that begins in the context, as transformers
            does. The text then includes the end of the context.
    """

    def __init__(
        self,
        backend: Any,
        stop_strings: Sequence[str] = (),
        context: Sequence[int] = (),
        may_start_in_context: bool = False,
    ) -> None:
        # Special tokens have no text, unless a stop string names them.
        special = _special_tokens(backend).items()
        self._hidden = {id for id, name in special if not any(name in x for x in stop_strings)}
        self._stops, self._is_finished, self.has_stopped = stop_strings, False, False
        decode = functools.partial(backend.decode, skip_special_tokens=False)
        longest = max((len(stop.encode()) for stop in stop_strings), default=0)
        before = [id for id in context[-_CONTEXT_TOKENS - longest :] if id not in self._hidden]
        self._decoder = StreamDecoder(decode, before[-_CONTEXT_TOKENS:])
        self._unread: str = decode(before) if may_start_in_context else ""

    def add(self, token: int | None, is_last: bool) -> None:
        """Append a token's text. None stands for an end token, which has no text."""
        known = len(self._unread)
        self._unread += "" if token is None or token in self._hidden else self._decoder(token)
        self._unread += self._decoder.flush() if is_last else ""
        starts = (self._unread.find(stop, max(0, known - len(stop) + 1)) for stop in self._stops)
        if found := [start for start in starts if start >= 0]:
            self._unread, self.has_stopped = self._unread[: min(found)], True
        self._is_finished = is_last or self.has_stopped

    def read(self) -> str:
        """Return the new text, without an end that may yet turn out to start a stop string."""
        text, end = self._unread, len(self._unread)
        for stop in () if self._is_finished else self._stops:
            starts = range(max(0, len(text) - len(stop) + 1), end)
            end = next((start for start in starts if stop.startswith(text[start:])), end)
        self._unread = text[end:]
        return text[:end]


class StreamDecoder:
    """Turns tokens into text as they arrive. One character may take several byte tokens.

    The tokenizers library has a `DecodeStream` for this, but `DecodeStream` raises when an invalid
    byte follows a character that was made of byte tokens. A *byte token* stands for one raw byte of
    UTF-8.
    """

    def __init__(self, decode: Callable[[list[int]], str], context: list[int]) -> None:
        self._decode = decode
        # The tokens of the last text that was returned. They are decoded again with the pending
        # tokens, because a token's leading space depends on what comes before it.
        self._previous = context
        self._pending: list[int] = []  # The tokens whose text has not been returned yet.

    def __call__(self, token: int) -> str:
        """Return the text that `token` completes, or "" in the middle of a character."""
        self._pending.append(token)
        is_unfinished = self._pending_text().endswith("\N{REPLACEMENT CHARACTER}")
        return "" if is_unfinished and len(self._pending) < _MAX_PENDING_TOKENS else self.flush()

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


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> Any:
    """Compile a Jinja chat template with the settings and functions that transformers provides."""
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
    environment.globals.update(
        tools=None,
        documents=None,
        add_generation_prompt=True,
        raise_exception=raise_exception,
        strftime_now=lambda format: datetime.datetime.now().strftime(format),
    )
    return environment.from_string(template)
