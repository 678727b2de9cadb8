"""This module has the routes that need no token: the page, /openapi.json and /health."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from typing_extensions import TypedDict

from .. import RunnerClosed
from ._http import json_response
from ._openapi import describe, heading
from ._operation import Operation
from ._service import Service

_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
    ".png": "image/png",
}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


class Health(TypedDict):
    status: Literal["ok"]
    app: str


def routes(service: Service, private: Sequence[Route]) -> list[Route]:
    health = Operation(service, "GET", "/health", _health, "health", {200: Health})
    described = functools.cache(lambda: describe([*private, health]))
    found = [health, Route("/openapi.json", functools.partial(_openapi, service, described))]
    page = Path(__file__).with_name("page")
    for file in page.rglob("*.*"):
        if file.suffix in _TYPES:
            name = file.relative_to(page).as_posix()
            path = "/" if name == "index.html" else f"/page/{name}"
            send = functools.partial(_file, file.read_bytes(), _TYPES[file.suffix])
            found.append(Route(path, send))
    return found


async def _health(service: Service, request: Request) -> Response:
    """Check the server."""
    if service.draining:
        raise RunnerClosed
    return json_response(Health(status="ok", app=service.app))


async def _openapi(
    service: Service, described: Callable[[], dict[str, Any]], request: Request
) -> Response:
    return json_response(heading(service.app, request.scope.get("root_path", "")) | described())


async def _file(content: bytes, media_type: str, request: Request) -> Response:
    return Response(content, headers=_HEADERS, media_type=media_type)
