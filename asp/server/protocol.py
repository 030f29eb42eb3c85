"""Reads the JSON of a request, and writes that of a response or an error in OpenAI's form."""

from __future__ import annotations

from typing import Annotated, Any, TypeVar

import anyio
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from asp._text import did_you_mean
from asp.server.settings import MAX_STALL_SECONDS

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MAX_QUOTED = 60  # The most characters of an unknown option's name that an error repeats.
# Annotates a list that may also be given as its only item.
ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


def _refuse_token_ids(value: Any) -> Any:
    if isinstance(value, int | list):
        raise ValueError(
            "expected text. Token ids are refused, as clients take them from OpenAI's vocabulary. "
            "For LangChain's embeddings, set check_embedding_ctx_length=False."
        )
    return value


Text = Annotated[str, BeforeValidator(_refuse_token_ids)]  # Where OpenAI also takes token ids.


class ApiError(HTTPException):
    """A refusal. `param` names the option at fault, and `code` is OpenAI's name for the cause."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code


class Fields(BaseModel):
    """A JSON object. As in OpenAI's API, null stands for an option's default."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected a JSON object.")
        for name, value in given.items():
            if name not in cls.model_fields and value is not None:
                hint = did_you_mean(name[:_MAX_QUOTED], list(cls.model_fields), count=1)
                raise ValueError(f"unknown option {name[:_MAX_QUOTED]!r}.{hint}")
        return {name: value for name, value in given.items() if value is not None}


class Body(Fields):
    """The options that every route accepts."""

    model: str = ""  # A server has one model, which answers to any name.
    user: str = ""


SomeBody = TypeVar("SomeBody", bound=Body)


async def read_body(request: Request, schema: type[SomeBody]) -> SomeBody:
    """Return the request's JSON as an instance of `schema`, or raise an `ApiError`."""
    # A web page can send other types to any origin without asking the server first.
    if (
        request.headers.get("content-type", "").partition(";")[0].strip().lower()
        != "application/json"
    ):
        raise ApiError(415, "send JSON, with the header 'Content-Type: application/json'.")
    try:
        with anyio.fail_after(MAX_STALL_SECONDS):
            content = await request.body()
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {MAX_STALL_SECONDS} s.") from None
    try:
        return schema.model_validate_json(content)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(map(str, first["loc"]))
        message = first["msg"].removeprefix("Value error, ")
        raise ApiError(400, f"{place}: {message}" if place else message, place or None) from None


def json_response(content: Any, status: int = 200) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, media_type="application/json")


def error_content(error: HTTPException) -> dict[str, Any]:
    default = "server_error" if error.status_code >= 500 else "invalid_request_error"
    fields = {name: getattr(error, name, None) for name in ("param", "code")}
    kind = _ERROR_TYPES.get(error.status_code, default)
    return {"error": {"message": error.detail, "type": kind, **fields}}


def error_response(error: HTTPException) -> Response:
    response = json_response(error_content(error), error.status_code)
    headers = {
        401: {"WWW-Authenticate": "Bearer"},
        408: {"Connection": "close"},
        429: {"Retry-After": "1"},
    }
    response.headers.update(error.headers or headers.get(error.status_code, {}))
    return response
