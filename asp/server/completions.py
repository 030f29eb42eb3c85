"""The routes for a causal language model: OpenAI's completions and chat completions.

A request may ask for several answers, which OpenAI calls *choices*. Each is one `Generation` in the
batch of the same `Decoder` that `generate` uses.
"""

from __future__ import annotations

import random
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from asp.runtime.archive import LoadedExport
from asp.runtime.decoder import Decoder
from asp.runtime.generation import ExportedLanguageModel
from asp.runtime.requests import Generation
from asp.runtime.sampling import seeded_generator
from asp.server import metrics
from asp.server.completion_bodies import ChatBody, CompletionBody, GenerationBody
from asp.server.protocol import ApiError, error_content, json_response, read_body
from asp.server.scheduler import Job, Scheduler
from asp.server.settings import MAX_CHARACTERS_PER_TOKEN, MAX_CHOICES, Settings


class _Piece(NamedTuple):
    """Some text of one choice."""

    choice: int
    text: str
    finish_reason: str | None = None


class _CompletionJob(Job):
    def __init__(self, choices: list[Generation], prompt_tokens: int, streams: bool) -> None:
        self.choices, self.prompt_tokens, self._streams = choices, prompt_tokens, streams
        self._unfinished = dict(enumerate(choices))

    def report(self) -> list[_Piece] | None:
        pieces = []
        for index, choice in list(self._unfinished.items()):
            assert choice.text is not None
            if choice.is_finished:
                reason = "stop" if choice.has_stopped else "length"
                pieces.append(_Piece(index, choice.text.read(), reason))
                del self._unfinished[index]
            elif self._streams and (text := choice.text.read()):
                pieces.append(_Piece(index, text))
        self.is_finished = not self._unfinished
        return pieces or None

    def usage(self) -> dict[str, int]:
        generated = sum(len(choice.new_tokens) for choice in self.choices)
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": generated}
        return {**counts, "total_tokens": self.prompt_tokens + generated}


class LanguageModel:
    """Answers the requests for one export. `routes` maps each path to its handler."""

    def __init__(self, export: LoadedExport, settings: Settings, thread: Executor) -> None:
        self._model, self._name = ExportedLanguageModel(export), settings.name
        self._tokenizer = self._model.plain_tokenizer
        self._decoder = Decoder(export, settings.max_batch)
        self._scheduler = Scheduler(self._step, thread)
        self.routes = {"/v1/completions": self._complete}
        if self._tokenizer.has_chat_template:
            self.routes["/v1/chat/completions"] = self._complete

    def _step(self, jobs: list[_CompletionJob]) -> None:
        # The jobs take turns, so that one with many choices does not hold up the others.
        waiting = [[choice for choice in job.choices if not choice.is_finished] for job in jobs]
        turns = range(max(map(len, waiting)))
        choices = [own[turn] for turn in turns for own in waiting if turn < len(own)]
        self._decoder.set_requests(choices)
        self._decoder.step()
        for job in jobs:
            job.error = next((choice.error for choice in job.choices if choice.error), None)

    async def _complete(self, request: Request) -> Response:
        is_chat = "/chat/" in request.scope["path"]
        body: Any = await read_body(request, ChatBody if is_chat else CompletionBody)
        try:
            job = await run_in_threadpool(self._job_for, body)
        except ValueError as error:  # An option is out of range, or the chat template refuses.
            raise ApiError(400, str(error)) from None
        head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": self._name,
        }
        pieces = self._pieces(job, request)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # For proxies.
            events = _events(job, pieces, head, is_chat, body.stream_options.include_usage)
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        whole = sorted([piece async for piece in pieces])
        choices = [_choice(piece, "message" if is_chat else None) for piece in whole]
        return json_response({**head, "choices": choices, "usage": job.usage()})

    async def _pieces(self, job: _CompletionJob, request: Request) -> AsyncIterator[_Piece]:
        try:
            async for report in self._scheduler.run(job, request):
                for piece in report:
                    yield piece
        finally:
            metrics.TOKENS.labels("prompt").inc(job.prompt_tokens)
            metrics.TOKENS.labels("completion").inc(job.usage()["completion_tokens"])

    def _job_for(self, body: ChatBody | CompletionBody) -> _CompletionJob:
        """Tokenize the request's prompts, and check them and its options."""
        is_chat, limit = isinstance(body, ChatBody), body.max_tokens or self._model.max_length
        if isinstance(body, ChatBody):
            chat, limit = body.chat(), body.max_completion_tokens or limit
            self._require_room(sum(len(x["content"]) for x in chat) // MAX_CHARACTERS_PER_TOKEN)
            prompts = [self._tokenizer.encode_chat(chat)]
        else:
            self._require_room(max(map(len, body.prompt)) // MAX_CHARACTERS_PER_TOKEN)
            if len(body.prompt) * body.n > MAX_CHOICES:
                raise ApiError(400, f"a request may ask for at most {MAX_CHOICES} choices.", "n")
            prompts = list(map(self._tokenizer.encode, body.prompt))
        if not all(prompts):
            raise ApiError(400, "the prompt is empty.", "prompt")
        self._require_room(max(map(len, prompts)))
        options = self._model.options(**body.generation_options(), max_new_tokens=limit)
        choices = [
            self._model.text_request(prompt, options, generator, is_chat)
            for prompt in prompts
            for generator in _generators(body)
        ]
        return _CompletionJob(choices, sum(map(len, prompts)), body.stream)

    def _require_room(self, tokens: int) -> None:
        if tokens >= self._model.max_length:
            message = (
                f"the prompt has at least {tokens:,} tokens, which leaves no room for an answer in "
                f"the model's context of {self._model.max_length:,} tokens. Shorten it."
            )
            raise ApiError(400, message, code="context_length_exceeded")


def _generators(body: GenerationBody) -> Sequence[Any]:
    """Return a random generator for each choice. The first draws as `generate` does for a seed."""
    seed = secrets.randbits(63) if body.seed is None else body.seed
    further = random.Random(seed)
    return list(
        map(seeded_generator, [seed, *(further.getrandbits(63) for _ in range(body.n - 1))])
    )


def _choice(piece: _Piece, key: str | None) -> dict[str, Any]:
    """Format a piece. In a chat, `key` is "message" for a whole answer, and "delta" for a part."""
    content: dict[str, Any] = {"text": piece.text}
    if key is not None:
        has_role = key == "message" or not (piece.text or piece.finish_reason)
        content = {key: {**({"role": "assistant"} if has_role else {}), "content": piece.text}}
    return {
        "index": piece.choice,
        **content,
        "logprobs": None,
        "finish_reason": piece.finish_reason,
    }


async def _events(
    job: _CompletionJob,
    pieces: AsyncIterator[_Piece],
    head: dict[str, Any],
    is_chat: bool,
    includes_usage: bool,
) -> AsyncIterator[bytes]:
    """Yield the server-sent events of a streamed answer."""
    head = {**head, "object": "chat.completion.chunk"} if is_chat else head

    def event(content: dict[str, Any]) -> bytes:
        # JSON escapes line feeds, so generated text cannot end the event.
        return b"data: " + to_json(content) + b"\n\n"

    try:
        for index in range(len(job.choices) if is_chat else 0):  # An empty piece gives the role.
            yield event({**head, "choices": [_choice(_Piece(index, ""), "delta")]})
        async for piece in pieces:
            yield event({**head, "choices": [_choice(piece, "delta" if is_chat else None)]})
        if includes_usage:
            yield event({**head, "choices": [], "usage": job.usage()})
    except ApiError as error:  # The status has been sent already.
        yield event(error_content(error))
    yield b"data: [DONE]\n\n"
