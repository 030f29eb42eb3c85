"""Decides which requests reach the routes, before their bodies are read, and counts them."""

from __future__ import annotations

import functools
import hashlib
import hmac
import time
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asp.server import metrics
from asp.server.protocol import ApiError, error_response
from asp.server.scheduler import internal_error
from asp.server.settings import MAX_BODY_BYTES, Settings, is_loopback

HEALTH = "/health"
TOO_LARGE = f"the request's body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Split it up."
_CLIENT_LEFT = 499  # The status under which nginx counts a client that has disconnected.


@functools.lru_cache(maxsize=16)
def _names_this_machine(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname)
    except ValueError:
        return False


class Gate:
    """An ASGI middleware. Any path that is not in `routes` is counted under one name."""

    def __init__(self, app: ASGIApp, settings: Settings, routes: Collection[str]) -> None:
        self._app, self._settings, self._routes, self._in_progress = app, settings, routes, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status, is_work = time.perf_counter(), _CLIENT_LEFT, scope["method"] == "POST"

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        self._count(is_work)
        try:
            self._check(HTTPConnection(scope), is_work)
            await self._app(scope, receive, send_and_note)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            refusal = error if isinstance(error, HTTPException) else internal_error(error)
            if status == _CLIENT_LEFT:  # No response has been started.
                await error_response(refusal)(scope, receive, send_and_note)
        finally:
            self._count(-is_work)
            route = scope["path"] if scope["path"] in self._routes else "other"
            metrics.REQUESTS.labels(route, status).inc()
            metrics.DURATION.labels(route).observe(time.perf_counter() - start)

    def _count(self, change: int) -> None:
        self._in_progress += change
        metrics.IN_PROGRESS.inc(change)

    def _check(self, connection: HTTPConnection, is_work: bool) -> None:
        """Raise if the request must be refused."""
        headers, key = connection.headers, self._settings.api_key
        # The server has no pages of its own, so any page that calls it is from another origin.
        if "origin" in headers:
            raise ApiError(403, "web pages may not call this server. Call it from your backend.")
        if connection.scope["path"] == HEALTH:
            return
        if key is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            # Comparing digests takes the same time for keys of any length.
            digests = (hashlib.sha256(text.encode()).digest() for text in (given.strip(), key))
            if not hmac.compare_digest(*digests) or scheme.lower() != "bearer":
                message = "send the server's API key in the header 'Authorization: Bearer KEY'."
                raise ApiError(401, message, code="invalid_api_key")
        elif not _names_this_machine(headers.get("host", "")):
            # A page could point its own host name at this machine, and so share the origin.
            raise ApiError(403, "without an API key, the Host must be localhost or 127.0.0.1.")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise ApiError(413, TOO_LARGE)
        if is_work and self._in_progress > (limit := self._settings.max_queue):
            message = f"the server is busy with {limit} requests, which is its limit. Try again."
            raise ApiError(429, message, code="rate_limit_exceeded")
