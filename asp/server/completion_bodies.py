"""The options of OpenAI's two routes for generating text."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from asp.runtime.generation_options import with_implied_sampling
from asp.server.protocol import ONE_OR_MORE, Body, Fields, Text
from asp.server.settings import MAX_CHOICES, MAX_MESSAGES, MAX_STOP_LENGTH, MAX_STOP_STRINGS

# These have the same names and meanings as options of `generate`.
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_PASSED_ON = ("temperature", "top_p", "top_k", "min_p", *_PENALTIES)


def _only(*neutral: Any) -> AfterValidator:
    """Accept an option that asp does not implement, but only at the values that turn it off."""

    def check(value: Any) -> Any:
        if not any(value == off and type(value) is type(off) for off in neutral):
            raise ValueError("this server does not support that. Leave the option out.")
        return value

    return AfterValidator(check)


class _StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False


class GenerationBody(Body):
    """The options that both routes share."""

    max_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: float | None = None
    top_k: NonNegativeInt | None = None
    min_p: float | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOP_STRINGS, fail_fast=True),
        ONE_OR_MORE,
    ] = Field(default=[])
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    logit_bias: Annotated[Any, _only({})] = None
    logprobs: Annotated[Any, _only(False)] = None

    def generation_options(self) -> dict[str, Any]:
        """Return the options that the request has set, as keyword arguments of `generate`."""
        options = {name: getattr(self, name) for name in _PASSED_ON}
        return with_implied_sampling({**options, "stop_strings": self.stop or None})


class CompletionBody(GenerationBody):
    prompt: Annotated[
        list[Text], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True), ONE_OR_MORE
    ]
    max_tokens: PositiveInt = 16  # This is OpenAI's default.
    best_of: Annotated[Any, _only(1)] = None
    echo: Annotated[Any, _only(False)] = None
    suffix: Annotated[Any, _only("")] = None


class _TextPart(Fields):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    """Accept a string, and name the cause if a part is an image, a sound or a file."""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for part in parts if isinstance(parts, list) else ():
        if isinstance(part, dict) and part.get("type", "text") != "text":
            raise ValueError("this server reads only text, and no images, sounds or files.")
    return parts


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)]
    name: str = ""
    # OpenAI's client may send these back with an earlier answer.
    tool_calls: Annotated[Any, _only([])] = None
    annotations: Any = None


class ChatBody(GenerationBody):
    messages: Annotated[
        list[_Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    ]
    max_completion_tokens: PositiveInt | None = None
    response_format: Annotated[Any, _only({"type": "text"})] = None
    tools: Annotated[Any, _only([])] = None
    tool_choice: Annotated[Any, _only("none", "auto")] = None
    top_logprobs: Annotated[Any, _only(0)] = None
    store: Annotated[Any, _only(False)] = None
    parallel_tool_calls: bool = False
    metadata: Any = None

    def chat(self) -> list[dict[str, str]]:
        """Return the messages as chat templates expect them. "developer" is OpenAI's "system"."""
        return [
            {
                "role": "system" if message.role == "developer" else message.role,
                "content": "\n".join(part.text for part in message.content),
            }
            for message in self.messages
        ]
