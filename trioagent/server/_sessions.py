"""This module has the routes under /sessions."""

import functools
from datetime import datetime

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from typing_extensions import TypedDict

from .. import Session
from ._access import acting_user, find_run
from ._errors import HTTPError, checking_request
from ._http import json_response
from ._inputs import NextPage, Paging, Query
from ._operation import Content, Operation
from ._service import Service


class _UserQuery(Query):
    user: str | None = None


class _SessionsQuery(Paging, _UserQuery):
    pass


class ListedSession(TypedDict):
    id: str
    user: str
    updated_at: datetime


class SessionPage(TypedDict):
    sessions: list[ListedSession]
    next: NextPage


def routes(service: Service) -> list[Route]:
    declare, session = functools.partial(Operation, service), "/sessions/{id:path}"
    return [
        declare("GET", "/sessions", _list, "listSessions", {200: SessionPage}),
        declare("GET", session, _get, "getSession", {200: Session}),
        declare("DELETE", session, _delete, "deleteSession", {204: Content("Gone.", None)}),
    ]


async def _list(service: Service, request: Request, query: _SessionsQuery) -> Response:
    """List sessions, in the order of their newest runs."""
    limit, user = query.limit, acting_user(request, query.user)
    # The cursor is the id of a run.
    after = query.after and (await find_run(service, request, query.after)).id
    with checking_request():
        found = await service.runner.runs(
            app=service.app,
            user=user,
            per_session=True,
            newest_first=True,
            limit=limit + 1,
            after=after,
        )
    sessions = [
        ListedSession(id=run.session_id, user=run.user, updated_at=run.updated_at)
        for run in found[:limit]
    ]
    cursor = found[limit - 1].id if len(found) > limit else None
    return json_response(SessionPage(sessions=sessions, next=cursor))


async def _get(service: Service, request: Request, query: _UserQuery) -> Response:
    """Read a session."""
    name, user = await _find(service, request, query)
    async with service.whole_reads:
        return json_response(await service.runner.session(name, user=user))


async def _delete(service: Service, request: Request, query: _UserQuery) -> Response:
    """Delete a session."""
    name, user = await _find(service, request, query)
    await service.runner.delete_session(name, user=user)
    return Response(status_code=204)


async def _find(service: Service, request: Request, query: _UserQuery) -> tuple[str, str]:
    """Return the name and the user of the session in the path, which must exist."""
    name, user = request.path_params["id"], acting_user(request, query.user) or "default"
    with checking_request():
        if not await service.runner.runs(session=name, user=user, limit=1):
            raise HTTPError(
                404, "SessionNotFound", f"the user {user!r} has no session {name!r}: see /sessions"
            )
    return name, user
