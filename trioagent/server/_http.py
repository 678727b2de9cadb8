"""This module reads JSON bodies, makes JSON responses, and notices when a client has left."""

import json
import math
from collections.abc import Mapping
from typing import Any

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive

from .._json import to_json
from ._errors import HTTPError, bad_request, explain

_MAX_DEPTH = 64
_SECONDS_FOR_A_BODY = 60


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    always = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    return Response(to_json(value), status, {**always, **(headers or {})}, "application/json")


def error_response(error: BaseException) -> Response:
    told = explain(error)
    return json_response(told.body, told.status, told.headers)


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def read_json(request: Request, limit: int) -> dict[str, Any]:
    """Return the body, which must be a JSON object. An empty body is an empty object."""
    data = await _read_body(request, limit)
    too_deep = bad_request(f"the body is nested over {_MAX_DEPTH} levels deep: flatten it")
    try:
        body = json.loads(data.decode() or "{}", parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise bad_request(f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(body, dict):
        raise bad_request("the body must be a JSON object")
    level: list[Any] = [body]
    for _ in range(_MAX_DEPTH):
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
