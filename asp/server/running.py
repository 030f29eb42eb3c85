"""Opens the server's socket, and runs the application in this process or in worker processes."""

from __future__ import annotations

import functools
import gc
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.applications import Starlette
from uvicorn.supervisors import Multiprocess

from asp._scratch import scratch_folder
from asp.server.app import create_app
from asp.server.settings import MAX_STALL_SECONDS, Settings, is_loopback

_BACKLOG = 2048
# Proxies commonly keep an idle connection for 60 s, and fail a request if the server closes first.
_KEEP_ALIVE_SECONDS = 75
_WORKER_TIMEOUT_SECONDS = 120  # A worker that is silent for this long is replaced.


def serve(
    settings: Settings, host: str, port: int, workers: int, notify: Callable[[str], None]
) -> None:
    """Answer requests until SIGTERM or SIGINT, and then finish those that are under way."""
    with _bind(host, port, has_key=settings.api_key is not None) as listener:
        app = _prepared_app(settings)  # With several workers, this only checks the file.
        address, port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        # Once uvicorn has finished, it raises the signal again. A handler makes that a clean exit.
        signal.signal(signal.SIGTERM, _exit_cleanly)
        notify(f"Serving {settings.name} at {url}, with the routes {', '.join(app.state.paths)}.")
        if workers == 1:
            uvicorn.Server(_config(app)).run([listener])
            return
        del app
        gc.unfreeze()
        gc.collect()
        with scratch_folder() as folder:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)  # The workers share metrics here.
            factory = functools.partial(_prepared_app, settings)
            supervisor = Multiprocess(_config(factory, factory=True, workers=workers), [listener])
            supervisor.run()  # It starts the workers by spawn, and replaces any that dies.
            if any(
                worker.exitcode == uvicorn.config.STARTUP_FAILURE for worker in supervisor.processes
            ):
                raise OSError("a worker failed to start.")


def _prepared_app(settings: Settings) -> Starlette:
    app = create_app(settings)
    # The libraries hold a million objects, and every full collection would stop to visit them all.
    gc.collect()
    gc.freeze()
    return app


def _exit_cleanly(*_: object) -> None:
    raise SystemExit(0)


def _config(app: Any, workers: int = 1, **options: Any) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        workers=workers,
        log_level="warning",
        access_log=False,  # A URL may hold a user's text or key.
        ws="none",
        lifespan="off",
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_worker_healthcheck=_WORKER_TIMEOUT_SECONDS,
        **options,
    )


def _bind(host: str, port: int, has_key: bool) -> socket.socket:
    """Claim the port, so that a conflict shows before the model is loaded."""
    if not (has_key or is_loopback(host)):
        raise ValueError(
            f"other machines could reach --host {host!r}, so it needs an API key. Set ASP_API_KEY, "
            "or give --api-key."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # With IPPROTO_TCP, asyncio sends each small write at once instead of waiting for more.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that stops reading.
            listener.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * MAX_STALL_SECONDS
            )
        listener.bind((host, port))
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        raise OSError(
            f"cannot listen on {host}, port {port}: {error.strerror}. "
            "Choose another --port or --host."
        ) from None
    return listener
