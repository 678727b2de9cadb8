"""This module has the routes under /sessions."""

import functools
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .. import RunRecord
from ._access import acting_user, find_run
from ._errors import HTTPError, checking_request
from ._http import json_response
from ._inputs import page_size, text
from ._service import Service


def routes(service: Service) -> list[Route]:
    return [
        Route("/sessions", functools.partial(_list, service)),
        Route("/sessions/{id:path}", functools.partial(_one, service), methods=["GET", "DELETE"]),
    ]


async def _list(service: Service, request: Request) -> Response:
    """List sessions in the order of their newest runs. The cursor is the id of a run."""
    limit, user = page_size(request), acting_user(request, text(request, "user"))
    began = text(request, "after")
    after = began and (await find_run(service, request, began)).id
    with checking_request():
        found = await service.runner.runs(
            app=service.app,
            user=user,
            per_session=True,
            newest_first=True,
            limit=limit + 1,
            after=after,
        )
    cursor = found[limit - 1].id if len(found) > limit else None
    return json_response({"sessions": [_summary(run) for run in found[:limit]], "next": cursor})


def _summary(run: RunRecord) -> dict[str, Any]:
    return {"id": run.session_id, "user": run.user, "updated_at": run.updated_at}


async def _one(service: Service, request: Request) -> Response:
    runner, name = service.runner, request.path_params["id"]
    user = acting_user(request, text(request, "user")) or "default"
    with checking_request():
        if not await runner.runs(session=name, user=user, limit=1):
            raise HTTPError(
                404, "SessionNotFound", f"the user {user!r} has no session {name!r}: see /sessions"
            )
    if request.method != "DELETE":
        async with service.whole_reads:
            return json_response(await runner.session(name, user=user))
    await runner.delete_session(name, user=user)
    return Response(status_code=204)
