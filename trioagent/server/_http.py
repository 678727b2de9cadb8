"""This module reads JSON bodies, makes JSON responses, and notices when a client has left."""

import json
import math
from collections.abc import Mapping
from typing import Any

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .._json import to_json
from ._backlog import BACKLOG, PIECE, Backlog, Dropped, cut_off
from ._errors import HTTPError, bad_request, explain

_MAX_DEPTH = 64
_SECONDS_FOR_A_BODY = 60
# The values in a body are counted as well as its bytes, because a value costs far more time than
# its bytes do. If `max_body_size` is above its default of 4 MiB, this limit grows in step.
MOST_VALUES = 2**19
_BYTES_A_VALUE = 8
_VALUES_A_LIST = 4  # A list or an object takes about as long as this many numbers.
_ALWAYS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
# A browser can show these without running anything. SVG and HTML could act as this server's page.
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class _LargeResponse(Response):
    """A response that leaves its body in the backlog while the client reads it."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        backlog: Backlog = scope[BACKLOG]
        file, self.body = backlog.hold(self, bytes(self.body)), b""
        head = {"status": self.status_code, "headers": self.raw_headers}
        try:
            await send({"type": "http.response.start", **head})
            await backlog.send(self, file, send)
        except Dropped:
            await cut_off(scope, send)
        else:
            await send({"type": "http.response.body"})
        finally:
            backlog.release(self, file)


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    kind = _LargeResponse if len(text := to_json(value)) > PIECE else Response
    return kind(text, status, {**_ALWAYS, **(headers or {})}, "application/json")


def media_response(data: bytes, media_type: str) -> Response:
    headers = {"content-disposition": "attachment", "content-security-policy": "sandbox"}
    kind = _LargeResponse if len(data) > PIECE else Response
    safe_type = media_type if media_type in _PICTURES else "application/octet-stream"
    return kind(data, 200, _ALWAYS | headers, safe_type)


def error_response(error: BaseException) -> Response:
    told = explain(error)
    return json_response(told.body, told.status, told.headers)


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def read_json(request: Request, limit: int) -> dict[str, Any]:
    """Return the body, which must be a JSON object. An empty body is an empty object."""
    most_values = max(limit // _BYTES_A_VALUE, MOST_VALUES)
    return parse_object(await _read_body(request, limit) or b"{}", "the body", most_values)


def parse_object(data: bytes | bytearray, what: str, most_values: int) -> dict[str, Any]:
    """Parse a JSON object that a client has sent. Errors call it `what`."""
    _check_counts(data, what, most_values)
    too_deep = bad_request(f"{what} is nested over {_MAX_DEPTH} levels deep: flatten it")
    try:
        parsed = json.loads(data.decode(), parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise bad_request(f"{what} is not JSON in UTF-8: {error}") from None
    if not isinstance(parsed, dict):
        raise bad_request(f"{what} must be a JSON object")
    level: list[Any] = [parsed]
    for _ in range(_MAX_DEPTH):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return parsed


def _check_counts(data: bytes | bytearray, what: str, most_values: int) -> None:
    """Count values by the punctuation outside strings, which is far quicker than parsing them."""
    unescaped = bytes(data).replace(b"\\\\", b"").replace(b'\\"', b"")
    punctuation = b"".join(unescaped.split(b'"')[::2])
    for kind, count, most in (
        ("values", punctuation.count(b",") + 1, most_values),
        ("lists and objects", sum(map(punctuation.count, b"[{")), most_values // _VALUES_A_LIST),
    ):
        if count > most:
            raise HTTPError(
                413,
                "TooLarge",
                f"{what} has {count:,} {kind}, over the limit of {most:,}: "
                "send fewer, or send the data as a file",
            )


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
