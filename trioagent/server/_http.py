"""JSON in and out, and what an error becomes."""

import contextlib
import json
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import trio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from .. import (
    BadAnswer,
    RunBusy,
    RunConflict,
    RunIncompatible,
    RunnerClosed,
    RunNotFound,
    SessionBusy,
    StoreError,
)
from .._json import to_json

logger = logging.getLogger("trioagent")

MAX_DEPTH = 64
_SECONDS_FOR_A_BODY = 60

_STATUSES: dict[type[Exception], int] = {
    BadAnswer: 400,
    RunNotFound: 404,
    RunBusy: 409,
    RunConflict: 409,
    RunIncompatible: 409,
    SessionBusy: 409,
    RunnerClosed: 503,
    StoreError: 503,
}
# For the errors whose own text is a line of Python, or may name the server's files.
_REWORDED: dict[type[Exception], str] = {
    RunNotFound: "there is no run {}: list the runs with GET /runs",
    RunBusy: "run {} is live: follow its events, or stop it first",
    RunnerClosed: "this server is shutting down: send the request again, or to another replica",
    StoreError: "the store cannot be reached: try again, or see the server's log",
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class HTTPError(Exception):
    """Raised anywhere under a route, it becomes the response."""

    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind


def bad_request(message: str) -> HTTPError:
    return HTTPError(400, "BadRequest", message)


@contextlib.contextmanager
def checking_request() -> Iterator[None]:
    """Blame the request for a `TypeError` or `ValueError`. No code of the app may run in here."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise bad_request(str(error)) from None


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    always = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    return Response(to_json(value), status, {**always, **(headers or {})}, "application/json")


def explain(error: BaseException) -> HTTPError:
    """Return what a client is told of `error`, and log what it is not told."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, HTTPError):
        return error
    if isinstance(error, HTTPException):
        kind = error.detail.replace(" ", "")
        return HTTPError(error.status_code, kind, f"{error.detail}: /openapi.json lists the routes")
    if isinstance(error, StoreError):
        logger.warning("a request failed: %s", error)
    for known, status in _STATUSES.items():
        if isinstance(error, known):
            wording = _REWORDED.get(known)
            message = wording.format(getattr(error, "run_id", "")) if wording else str(error)
            return HTTPError(status, known.__name__, message)
    logger.error("a request failed", exc_info=error)
    return HTTPError(500, "InternalError", "the server failed: its log has the cause")


def error_body(error: HTTPError) -> dict[str, Any]:
    return {"error": {"type": error.kind, "message": str(error)}}


def error_response(error: BaseException) -> Response:
    told = explain(error)
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(told.status)
    return json_response(error_body(told), told.status, headers)


async def read_json(request: Request, limit: int) -> dict[str, Any]:
    """Return the body, which must be a JSON object. An empty body is an empty object."""
    data = await _read_body(request, limit)
    too_deep = bad_request(f"the body is nested over {MAX_DEPTH} levels deep: flatten it")
    try:
        body = json.loads(data.decode() or "{}", parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise bad_request(f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(body, dict):
        raise bad_request("the body must be a JSON object")
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return body


async def _read_body(request: Request, limit: int) -> bytearray:
    data = bytearray()
    with trio.move_on_after(_SECONDS_FOR_A_BODY):
        while (message := await request.receive())["type"] == "http.request":
            data += message.get("body", b"")
            if len(data) > limit:
                raise HTTPError(
                    413, "TooLarge", f"the body is over the limit of {limit:,} bytes: send less"
                )
            if not message.get("more_body"):
                return data
    raise HTTPError(408, "Timeout", f"the whole body did not come in {_SECONDS_FOR_A_BODY} s")


def _finite(word: str) -> float:
    if not math.isfinite(value := float(word)):
        raise ValueError(f"{word[:100]} is not a finite number")
    return value
