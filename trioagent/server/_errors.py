"""This module decides what a client is told of an error, and what goes only to the log."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from starlette.exceptions import HTTPException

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

logger = logging.getLogger("trioagent")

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
# These errors are reworded, because their own text suggests Python code or may name the server's
# files.
_REWORDED: dict[type[Exception], str] = {
    RunNotFound: "there is no run {}: list the runs with GET /runs",
    RunBusy: "run {} is live: follow its events, stop it first, or send answers to its /answer",
    RunnerClosed: "this server is shutting down: send the request again, or to another replica",
    StoreError: "the store cannot be reached: try again, or see the server's log",
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class HTTPError(Exception):
    """An error that becomes the response, wherever under a route it is raised."""

    def __init__(
        self, status: int, kind: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind
        self.headers = headers or _HEADERS.get(status)

    @property
    def body(self) -> dict[str, Any]:
        return {"error": {"type": self.kind, "message": str(self)}}


def bad_request(message: str) -> HTTPError:
    return HTTPError(400, "BadRequest", message)


@contextlib.contextmanager
def checking_request() -> Iterator[None]:
    """Blame the request for a `TypeError` or `ValueError`. No code of the app may run in here."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise bad_request(str(error)) from None


def explain(error: BaseException) -> HTTPError:
    """Return what a client is told of `error`, and log what it is not told."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, HTTPError):
        return error
    if isinstance(error, HTTPException):
        message = f"{error.detail}: /openapi.json lists the routes"
        return HTTPError(error.status_code, error.detail.replace(" ", ""), message, error.headers)
    if isinstance(error, StoreError):
        logger.warning("a request failed: %s", error)
    for known, status in _STATUSES.items():
        if isinstance(error, known):
            wording = _REWORDED.get(known)
            message = wording.format(getattr(error, "run_id", "")) if wording else str(error)
            return HTTPError(status, known.__name__, message)
    logger.error("a request failed", exc_info=error)
    return HTTPError(500, "InternalError", "the server failed: its log has the cause")


def unwrap_group(error: BaseException) -> BaseException:
    """Return a lone error as itself, without the groups that nurseries have put round it."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error
