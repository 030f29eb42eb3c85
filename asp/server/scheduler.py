"""Shares one model among concurrent requests.

The work for one HTTP request is a *job*. The scheduler hands all current jobs to a *step* function,
which advances them by one batch of the model, and repeats that. Steps run on a thread of their own,
so the event loop keeps answering. Everything else here runs on the event loop.
"""

from __future__ import annotations

import asyncio
import logging
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from typing import Any, Generic, TypeVar

from starlette.requests import ClientDisconnect, Request

from asp.server import metrics
from asp.server.protocol import ApiError

_GATHERING_MILLISECONDS = 3  # The longest wait for one more request.
_logger = logging.getLogger("uvicorn.error")


class Job:
    """The work for one request. A step changes its state, and `report` is called between steps."""

    is_finished = False
    error: Exception | None = None

    def report(self) -> Any:
        """Return what is new for the request's handler, or None."""
        raise NotImplementedError


SomeJob = TypeVar("SomeJob", bound=Job)
_END = object()


class Scheduler(Generic[SomeJob]):
    """Runs `step` on `thread` for as long as there are jobs. The jobs are listed oldest first."""

    def __init__(self, step: Callable[[list[SomeJob]], None], thread: Executor) -> None:
        self._step, self._thread = step, thread
        self._reports: dict[SomeJob, asyncio.Queue[Any]] = {}
        self._task: asyncio.Task[None] | None = None

    async def run(self, job: SomeJob, request: Request) -> AsyncIterator[Any]:
        """Yield the job's reports. The job is dropped as soon as the client disconnects."""
        self._reports[job] = reports = asyncio.Queue[Any]()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())

        async def watch_client() -> None:
            await request.receive()  # After the body, the only message is that of a disconnect.
            self._reports.pop(job, None)
            reports.put_nowait(ClientDisconnect())

        watcher = asyncio.create_task(watch_client())
        try:
            while (report := await reports.get()) is not _END:
                if isinstance(report, Exception):
                    raise report
                yield report
        finally:
            watcher.cancel()
            self._reports.pop(job, None)

    async def _work(self) -> None:
        while jobs := list(self._reports):
            metrics.BATCH.observe(len(jobs))
            try:
                await asyncio.get_running_loop().run_in_executor(self._thread, self._step, jobs)
            except Exception as error:  # A step handles the errors that belong to one job.
                for job in jobs:
                    job.error = error
            count = len(self._reports)
            for job in jobs:
                if (reports := self._reports.get(job)) is not None:
                    self._deliver(job, reports)
            if count > 1:
                await self._gather(count)

    async def _gather(self, count: int) -> None:
        """Wait until there are `count` jobs again, for as long as new ones keep arriving.

        Clients that have just been answered often send their next request at once. Reading those
        before the next step makes its batch larger, and keeps the event loop off the model's cores.
        """
        known = -1
        while known < len(self._reports) < count:
            known = len(self._reports)
            for _ in range(_GATHERING_MILLISECONDS):
                if len(self._reports) == known:
                    await asyncio.sleep(0.001)

    def _deliver(self, job: SomeJob, reports: asyncio.Queue[Any]) -> None:
        if job.error is not None:
            reports.put_nowait(internal_error(job.error))
        elif (report := job.report()) is not None:
            reports.put_nowait(report)
        if job.is_finished or job.error is not None:
            reports.put_nowait(_END)
            del self._reports[job]


def internal_error(error: Exception) -> ApiError:
    """Log an unexpected error without its message, which may quote the user's text."""
    stack = "".join(traceback.format_tb(error.__traceback__))
    _logger.error("A request failed with %s at:\n%s", type(error).__name__, stack)
    return ApiError(500, f"the model failed on this request ({type(error).__name__}: {error})")
