"""This module lists ADK's routes, words their errors, and handles those for apps and sessions."""

import functools
import uuid

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ... import Abort, RunRecord, Session
from .._errors import checking_request, explain
from .._http import json_response
from .._inputs import Flag, Query, read_query
from .._service import Service
from ._artifacts import Handler, artifact_routes
from ._bodies import CreateSessionBody, Rejected, UpdateSessionBody, check
from ._events import to_session
from ._parts import Json
from ._runs import adk_user, latest_run, run_at_once, run_streamed

_SESSIONS = "/apps/{app}/users/{user}/sessions"
_SESSION = _SESSIONS + "/{session}"
_NOT_SERVED = {
    "/apps/{app}/app-info": "app-info",
    "/apps/{app}/users/{user}/memory": "memory",
    _SESSION + "/rewind": "rewind",
}


class _AppsQuery(Query):
    detailed: Flag = False


def routes(service: Service) -> list[Route]:
    table: list[tuple[list[str], str, Handler]] = [
        (["GET"], "/list-apps", _list_apps),
        (["GET"], _SESSIONS, _list),
        (["POST"], _SESSIONS, _create),
        (["GET"], _SESSION, _get),
        (["POST"], _SESSION, _create),
        (["PATCH"], _SESSION, _update),
        (["DELETE"], _SESSION, _delete),
        (["POST"], "/run", run_at_once),
        (["POST"], "/run_sse", run_streamed),
    ]
    table += [([method], _SESSION + path, each) for method, path, each in artifact_routes(service)]
    for path, name in _NOT_SERVED.items():
        table.append((["GET", "POST", "PATCH", "DELETE"], path, functools.partial(_refuse, name)))
    return [
        Route(path, functools.partial(_handle, handler, service), methods=methods)
        for methods, path, handler in table
    ]


async def _handle(handler: Handler, service: Service, request: Request) -> Response:
    try:
        return await handler(service, request)
    except Rejected as error:
        return json_response({"detail": error.detail}, error.status)
    except Exception as error:
        told = explain(error)
        return json_response({"detail": str(told)}, told.status, told.headers)


async def _refuse(name: str, service: Service, request: Request) -> Response:
    raise Rejected(501, f"ADK's {name} route is not supported by trioagent")


async def _list_apps(service: Service, request: Request) -> Response:
    if not read_query(_AppsQuery, request).detailed:
        return json_response([service.app])
    agent = service.runner.agent
    assert agent is not None
    app = {"name": service.app, "rootAgentName": agent.name, "description": agent.description}
    rest = {"language": "python", "isComputerUse": False, "agents": None}
    return json_response({"apps": [app | rest]})


async def _list(service: Service, request: Request) -> Response:
    user = _user(service, request)
    with checking_request():
        latest = await service.runner.runs(app=service.app, user=user, per_session=True, limit=None)
    async with service.whole_reads:
        states = await service.runner.states([record.session_id for record in latest], user=user)

    def summary(record: RunRecord) -> Json:
        name = record.session_id
        session = Session(id=name, app=record.app, user=user, events=(), state=states[name])
        return to_session(session, record.updated_at.timestamp())

    return json_response([summary(each) for each in sorted(latest, key=lambda r: r.updated_at)])


async def _create(service: Service, request: Request) -> Response:
    body = await service.body(request)
    state: Json | None = body
    if (name := request.path_params.get("session")) is None:
        asked = check(CreateSessionBody, body)
        name, state = asked.session_id or str(uuid.uuid4()), asked.state
    user = _user(service, request, state)
    if "/" in name:
        raise Rejected(400, "a sessionId with a slash has no address: choose another")
    with checking_request():
        if not await service.runner.create_session(name, user=user, state=state):
            raise Rejected(409, f"Session already exists: {name}")
    return json_response(await _read(service, await latest_run(service, user, name)))


async def _get(service: Service, request: Request) -> Response:
    return json_response(await _read(service, await _latest(service, request)))


async def _update(service: Service, request: Request) -> Response:
    state = check(UpdateSessionBody, await service.body(request)).state_delta
    user, latest = _user(service, request, state), await _latest(service, request)
    # To ADK's clients a failed run is over, and they have no way to end it.
    if latest.status == "failed":
        await service.runner.stop(latest.id, Abort("its session's state was updated"))
    with checking_request():
        await service.runner.update_session(latest.session_id, user=user, state=state)
    return await _get(service, request)


async def _delete(service: Service, request: Request) -> Response:
    user = _user(service, request)
    with checking_request():
        await service.runner.delete_session(request.path_params["session"], user=user)
    return json_response(None)


def _user(service: Service, request: Request, state: Json | None = None) -> str:
    named = request.path_params
    return adk_user(service, request, named["app"], named["user"], state)


async def _latest(service: Service, request: Request) -> RunRecord:
    user = _user(service, request)
    return await latest_run(service, user, request.path_params["session"], "Session not found")


async def _read(service: Service, latest: RunRecord) -> Json:
    async with service.whole_reads:
        session = await service.runner.session(latest.session_id, user=latest.user)
    return to_session(session, latest.updated_at.timestamp())
