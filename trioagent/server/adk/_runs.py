"""This module handles ADK's `/run` and `/run_sse`.

As on ADK's own server, a client that disconnects aborts its run.
"""

import contextlib
import time
from collections.abc import AsyncGenerator

import trio
from starlette.requests import Request
from starlette.responses import Response

from ... import Abort, Event, ReasoningDelta, Run, RunEnded, RunRecord, TextDelta
from .._access import acting_user, find_run
from .._errors import checking_request, explain
from .._event_sources import block_events
from .._http import json_response, wait_for_disconnect
from .._service import Service
from ._events import Translator, latest_of_each, to_event
from ._parts import Json
from ._requests import Rejected, RunRequest, to_answers, to_run_request


async def run_at_once(service: Service, request: Request) -> Response:
    run, past = await _begin(service, request, to_run_request(await service.body(request)))

    async def watch() -> None:
        await wait_for_disconnect(request.receive)
        service.abandon(run, "abort")

    async with trio.open_nursery() as tasks:
        tasks.start_soon(watch)
        async with contextlib.aclosing(_events(service, run, past, deltas=False)) as events:
            found = [event async for event in events]
        tasks.cancel_scope.cancel()
    if found and "error" in found[-1]:
        raise Rejected(500, found[-1]["error"])
    return json_response(latest_of_each(found))


async def run_streamed(service: Service, request: Request) -> Response:
    asked = to_run_request(await service.body(request))
    run, past = await _begin(service, request, asked)
    return service.stream(_events(service, run, past, deltas=asked.streaming), run, "abort")


def adk_user(service: Service, request: Request, app: str, user: str, state: Json | None) -> str:
    if app != service.app:
        raise Rejected(404, f"Agent not found: {app!r}. This server has only {service.app!r}.")
    if not user:
        raise Rejected(400, "userId must not be empty")
    return acting_user(request, user, state) or user


async def latest_run(service: Service, user: str, session: str, missing: str = "") -> RunRecord:
    with checking_request():
        found = await service.runner.runs(session=session, user=user, newest_first=True, limit=1)
    if not found:
        raise Rejected(404, missing or f"Session not found: {session}")
    return found[0]


async def _begin(service: Service, request: Request, asked: RunRequest) -> tuple[Run, list[Event]]:
    """Return the run, and the events that it had before this request."""
    runner, user = service.runner, adk_user(service, request, asked.app, asked.user, asked.state)
    record = await latest_run(service, user, asked.session)
    if asked.parts:
        # ADK lets a user pass over a question, and its clients have no other way to drop one.
        busy = "interrupt" if record.status == "waiting" else None
        run = await service.start(
            asked.parts, session=asked.session, user=user, state=asked.state, busy=busy
        )
        return run, []
    if asked.run_id is not None:
        record = await find_run(service, request, asked.run_id)
        if (record.app, record.user, record.session_id) != (asked.app, user, asked.session):
            raise Rejected(404, f"Invocation ID not found: {asked.run_id}")
    elif waiting := await runner.runs(session=asked.session, user=user, status="waiting"):
        record = waiting[0]
    answers = to_answers(asked.responses, record.questions)
    past = [event async for event in runner.events(record.id, follow=False)]
    return await service.resume(record.id, answers), past


async def _events(
    service: Service, run: Run, past: list[Event], *, deltas: bool
) -> AsyncGenerator[Json, None]:
    translator = Translator()
    for event in past:
        translator.take(event)
    translator.rest()
    try:
        async with contextlib.aclosing(block_events(service.runner, run)) as events:
            async for event in events:
                if deltas or not isinstance(event, TextDelta | ReasoningDelta):
                    for each in translator.take(event):
                        if each["author"] != "user":
                            yield each
        assert isinstance(event, RunEnded)
        for each in _ending(event, run.record):
            yield each
    except Exception as error:
        told = explain(error)
        yield _failure(told.kind, str(told))


def _ending(ended: RunEnded, record: RunRecord) -> list[Json]:
    """Return the events that report an end which is neither an answer nor a question."""
    if ended.status in ("completed", "waiting"):
        return []
    event = to_event(ended, "end")
    if ended.status == "failed":
        kind, _, message = (record.error or "RunFailed: the run failed").partition(": ")
        return [event | {"errorCode": kind, "errorMessage": message}, _failure(kind, message)]
    code = "INVOCATION_ABORTED" if isinstance(ended.reason, Abort) else "INVOCATION_DETACHED"
    why = (ended.reason and ended.reason.message) or "it was stopped"
    return [event | {"errorCode": code, "errorMessage": f"The run is {ended.status}: {why}"}]


def _failure(kind: str, message: str) -> Json:
    details = {"error_type": kind, "error_message": message, "timestamp": time.time()}
    return {"error": f"{kind}: {message}", "error_details": details}
