"""Batches the texts of concurrent requests for an embedder, a reranker or a classifier."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from asp.server import metrics
from asp.server.protocol import ApiError
from asp.server.scheduler import Job, Scheduler
from asp.server.settings import MAX_CHARACTERS_PER_TOKEN, MAX_INPUT_TOKENS

# Larger steps are no faster, and a new request has to wait for the current step.
MAX_STEP_INPUTS, _MAX_STEP_CHARACTERS = 64, 12_000
UNLIMITED_LENGTH = 2**24  # A tokenizer that has no limit reports a length above this.
Input = tuple[str, ...]  # A text, or a pair of texts.


class Answer(NamedTuple):
    """The model's result for one input."""

    value: Any
    tokens: int  # How many of the input's tokens the model has read.


# Calls the model on a batch. Inputs share a batch only if their functions are equal.
Compute = Callable[[list[Input]], list[Answer]]


class _EncoderJob(Job):
    def __init__(self, inputs: Sequence[Input], compute: Compute) -> None:
        self.inputs, self.compute, self.answers = inputs, compute, list[Answer]()
        self.last_step = 0  # The number of the last step that took some of its inputs.

    def report(self) -> list[Answer] | None:
        self.is_finished = len(self.answers) == len(self.inputs)
        return self.answers if self.is_finished else None


class EncoderQueue:
    """Answers the inputs of many requests in shared batches.

    `tokenizer` is the model's tokenizer, whose `model_max_length` is the most that the model reads.
    """

    def __init__(self, tokenizer: Any, thread: Executor) -> None:
        self._scheduler, self._steps = Scheduler(self._step, thread), 0
        window = tokenizer.model_max_length
        self._max_tokens = max(MAX_INPUT_TOKENS, window if window < UNLIMITED_LENGTH else 0)
        # A tokenizer changes its own settings when a call's truncation differs from the last one's.
        # So other threads count with a copy, whose settings this first call fixes.
        self._counter = copy.deepcopy(tokenizer)
        self._counter("")

    async def answer(self, request: Request, inputs: list[Input], compute: Compute) -> list[Answer]:
        """Return the answers in the order of the inputs."""
        # No token is shorter than a byte, so most texts need not be counted.
        for text in dict.fromkeys(text for parts in inputs for text in parts):
            if len(text.encode()) > self._max_tokens and (
                len(text) > MAX_CHARACTERS_PER_TOKEN * self._max_tokens
                or await run_in_threadpool(self._count, text) > self._max_tokens
            ):
                limit = f"is over the limit of {self._max_tokens:,} tokens"
                message = f"the text that starts with {text[:40]!r} {limit}. Split it."
                raise ApiError(400, message, code="context_length_exceeded")
        job = _EncoderJob(inputs, compute)
        (answers,) = [report async for report in self._scheduler.run(job, request)]
        metrics.TOKENS.labels("prompt").inc(sum(answer.tokens for answer in answers))
        return answers  # type: ignore[no-any-return]

    def _count(self, text: str) -> int:
        return len(self._counter(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _step(self, jobs: list[_EncoderJob]) -> None:
        """Run one batch. Jobs take turns, so that a large request does not hold up small ones."""
        jobs, self._steps = sorted(jobs, key=lambda job: job.last_step), self._steps + 1
        batch: list[tuple[_EncoderJob, Input]] = []
        room = _MAX_STEP_CHARACTERS
        for job in (job for job in jobs if job.compute == jobs[0].compute):
            start, free_places = len(job.answers), MAX_STEP_INPUTS - len(batch)
            for parts in job.inputs[start : start + free_places]:
                if room > 0:
                    batch.append((job, parts))
                    room, job.last_step = room - sum(map(len, parts)), self._steps
        _run(batch, jobs[0].compute)


def _run(batch: list[tuple[_EncoderJob, Input]], compute: Compute) -> None:
    """Answer a batch. If that fails, answer its inputs one by one, so only the cause fails."""
    try:
        answers = compute([parts for _, parts in batch])
    except Exception as error:
        if len(batch) == 1:
            batch[0][0].error = error
        else:
            for item in batch:
                _run([item], compute)
        return
    for (job, _), answer in zip(batch, answers, strict=True):
        job.answers.append(answer)
