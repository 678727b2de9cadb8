"""This module handles ADK's artifact routes.

A service may make a path of the user, the session and the file's name, and not every service checks
them. So all three are checked here.
"""

import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import pydantic
import trio
from starlette.requests import Request
from starlette.responses import Response

from .._http import json_response
from .._service import Service
from ._artifact_source import Artifacts, Place, artifacts_of
from ._bodies import Artifact, Rejected, SaveArtifactBody, check, invalid
from ._parts import Json
from ._runs import adk_user

Handler = Callable[[Service, Request], Awaitable[Response]]

# A file is held whole while it is read or written, so only a few requests have one at a time.
_REQUESTS_AT_ONCE = 8
_MAX_NAME_BYTES = 1024
_MAX_SEGMENT_BYTES = 255
# Control characters, lone surrogates, and the beginning of an absolute path on any system.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]|^\s*([/\\]|[A-Za-z]:)")
_NUMBER = re.compile(r"-?[0-9]{1,18}")


class _Asked(NamedTuple):
    """A request, and its body if it has one."""

    request: Request
    body: Json


_Action = Callable[[Artifacts, Place, _Asked], Awaitable[object]]


def artifact_routes(service: Service) -> list[tuple[str, str, Handler]]:
    """Return the method, the path under a session and the handler of each route.

    A file's name may have slashes, so the longer paths come first.
    """
    assert service.runner.agent is not None
    found, limiter = artifacts_of(service.runner.agent), trio.CapacityLimiter(_REQUESTS_AT_ONCE)

    def handler(action: _Action) -> Handler:
        async def handle(service: Service, request: Request) -> Response:
            place = _place(service, request)
            if found is None:
                raise Rejected(
                    501,
                    "this agent has no artifacts: serve an ADK folder, or give from_adk an "
                    "artifact_service",
                )
            # The body is read first, so that a slow client keeps no other request waiting.
            body = await service.body(request) if request.method == "POST" else {}
            async with limiter:
                try:
                    answer = await action(found, place, _Asked(request, body))
                except ValueError as error:
                    raise Rejected(400, str(error)) from None
                return json_response(answer)

        return handle

    file = "/artifacts/{name:path}"
    table: list[tuple[str, str, _Action]] = [
        ("GET", "/artifacts", _names),
        ("POST", "/artifacts", _save),
        ("GET", file + "/versions/{version}/metadata", _metadata),
        ("GET", file + "/versions/metadata", _all_metadata),
        ("GET", file + "/versions/{version}", _load),
        ("GET", file + "/versions", _versions),
        ("GET", file, _load),
        ("DELETE", file, _delete),
    ]
    return [(method, path, handler(action)) for method, path, action in table]


async def _names(artifacts: Artifacts, place: Place, asked: _Asked) -> list[str]:
    return await artifacts.names(place)


async def _versions(artifacts: Artifacts, place: Place, asked: _Asked) -> list[int]:
    return await artifacts.versions(place, _name(asked.request))


async def _load(artifacts: Artifacts, place: Place, asked: _Asked) -> Json:
    if (part := await artifacts.load(place, _name(asked.request), _version(asked.request))) is None:
        raise Rejected(404, "Artifact not found")
    return part


async def _metadata(artifacts: Artifacts, place: Place, asked: _Asked) -> Json:
    if (
        found := await artifacts.metadata(place, _name(asked.request), _version(asked.request))
    ) is None:
        raise Rejected(404, "Artifact version not found")
    return found


async def _all_metadata(artifacts: Artifacts, place: Place, asked: _Asked) -> list[Json]:
    return await artifacts.all_metadata(place, _name(asked.request))


async def _save(artifacts: Artifacts, place: Place, asked: _Asked) -> Json:
    body = check(SaveArtifactBody, asked.body)
    name = _checked_name(body.filename)
    _check_reference(check(Artifact, body.artifact, "artifact"), place)
    try:
        version = await artifacts.save(place, name, body.artifact, body.custom_metadata)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise invalid(first["type"], ("body", "artifact", *first["loc"]), first["msg"]) from None
    if (saved := await artifacts.metadata(place, name, version)) is None:
        raise Rejected(500, "Artifact metadata unavailable")
    return saved


async def _delete(artifacts: Artifacts, place: Place, asked: _Asked) -> None:
    await artifacts.delete(place, _name(asked.request))


def _place(service: Service, request: Request) -> Place:
    named = request.path_params
    user = adk_user(service, request, named["app"], named["user"], None)
    for what, value in (("userId", user), ("sessionId", named["session"])):
        if "\\" in value or not _is_relative_path(value):
            raise Rejected(400, f"this {what} could be taken for a path, so it has no artifacts")
    return Place(service.app, user, named["session"])


def _name(request: Request) -> str:
    return _checked_name(request.path_params["name"])


def _checked_name(name: str) -> str:
    if not _is_relative_path(name.removeprefix("user:")):
        raise Rejected(
            400,
            "an artifact's name must be a relative path with no control characters and no empty, "
            f"'.' or '..' part, of at most {_MAX_NAME_BYTES} bytes and {_MAX_SEGMENT_BYTES} a part",
        )
    return name


def _is_relative_path(text: str) -> bool:
    if _UNSAFE.search(text) or len(text.encode()) > _MAX_NAME_BYTES:
        return False
    # Some services strip a name, and Windows drops the dots and spaces at the end of a part.
    segments = re.split(r"[/\\]", text)
    return all(s.strip().strip(". ") and len(s.encode()) <= _MAX_SEGMENT_BYTES for s in segments)


def _check_reference(part: Artifact, place: Place) -> None:
    """Refuse a link to another user's artifact, because a service follows it when it loads."""
    uri = part.file_data.file_uri if part.file_data else None
    if uri and uri.startswith("artifact://"):
        own = f"artifact://apps/{place.app}/users/{place.user}/"
        if not (uri.startswith(own) and _is_relative_path(uri.removeprefix(own))):
            raise Rejected(400, f"a link to another artifact must be a path under {own}")


def _version(request: Request) -> int | None:
    if (given := request.path_params.get("version")) is not None:
        if given != "latest" and not _NUMBER.fullmatch(given):
            raise Rejected(422, "Invalid version ID")
        return None if given == "latest" else int(given)
    if (given := request.query_params.get("version")) is not None and not _NUMBER.fullmatch(given):
        message = "Input should be a valid integer, unable to parse string as an integer"
        raise invalid("int_parsing", ("query", "version"), message)
    return None if given is None else int(given)
