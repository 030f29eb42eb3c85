"""Builds the web application for one export."""

from __future__ import annotations

from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import torch
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from asp.runtime import archive
from asp.server import metrics
from asp.server.completions import LanguageModel
from asp.server.gate import HEALTH, TOO_LARGE, Gate
from asp.server.protocol import ApiError, error_response, json_response
from asp.server.settings import MAX_BODY_BYTES, Settings


def create_app(settings: Settings) -> Starlette:
    """Load the model, and return the application. Raises if the file cannot be served."""
    # Every thread that computes gets its own pool of OpenMP threads, so only this one does.
    thread = ThreadPoolExecutor(1, "model")
    handlers = thread.submit(_load, settings, thread).result()
    created = int(settings.path.stat().st_mtime)
    card = {"id": settings.name, "object": "model", "created": created, "owned_by": "asp"}

    async def health(_: Request) -> Response:
        return json_response({"status": "ok"})

    async def models(request: Request) -> Response:
        if (name := request.path_params.get("name")) not in (None, settings.name):
            raise ApiError(404, f"the only model is {settings.name!r}.", code="model_not_found")
        return json_response(card if name else {"object": "list", "data": [card]})

    async def refuse(_: Request, error: Any) -> Response:
        paths = " and ".join(handlers)
        messages = {
            404: f"this route does not exist, or does not fit the model. It answers at {paths}.",
            405: f"this route takes only {(error.headers or {}).get('Allow')}.",
            413: TOO_LARGE,
        }
        if not isinstance(error, ApiError):  # Starlette's own errors have only a title.
            error.detail = messages.get(error.status_code, error.detail)
        return error_response(error)

    routes = [
        *(
            Route(path, handler, methods=["POST"], max_body_size=MAX_BODY_BYTES)
            for path, handler in handlers.items()
        ),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route(HEALTH, health),
        Route("/metrics", metrics.report),
    ]
    gate = Middleware(Gate, settings, {route.path for route in routes})
    app = Starlette(routes=routes, middleware=[gate], exception_handlers={HTTPException: refuse})
    app.router.redirect_slashes, app.state.paths = False, list(handlers)
    return app


def _load(settings: Settings, thread: Executor) -> dict[str, Any]:
    """Load the export, and return the handlers of the routes that fit it, by their paths."""
    if settings.threads:
        torch.set_num_threads(settings.threads)
    export = archive.read(settings.path)
    if "language_model" in export.manifest:
        return LanguageModel(export, settings, thread).routes
    from asp.server.encoders import encoder_routes  # A language model needs no transformers.

    return encoder_routes(export, settings.path, settings.name, thread)
