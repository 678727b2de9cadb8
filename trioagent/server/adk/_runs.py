"""This module handles ADK's `/run` and `/run_sse`.

As on ADK's own server, a client that disconnects aborts its run.
"""

import contextlib
import time
from collections.abc import AsyncGenerator

import trio
from starlette.requests import Request
from starlette.responses import Response

from ... import (
    Abort,
    Event,
    ModelMessage,
    ReasoningDelta,
    Run,
    RunBusy,
    RunEnded,
    RunRecord,
    TextDelta,
)
from .._access import acting_user, check_may_answer, find_run
from .._errors import checking_request, explain
from .._event_sources import block_events
from .._http import json_response, wait_for_disconnect
from .._records import attempts_of
from .._service import Service
from ._bodies import Rejected
from ._events import Translator, latest_of_each, to_event
from ._guests import as_kept
from ._parts import Json, effect_of
from ._requests import RunRequest, to_answers, to_run_request


async def run_at_once(service: Service, request: Request) -> Response:
    run, translator = await _begin(service, request, to_run_request(await service.body(request)))
    if run is None:
        return json_response([])

    async def watch() -> None:
        await wait_for_disconnect(request.receive)
        service.abandon(run, "abort")

    async with trio.open_nursery() as tasks:
        tasks.start_soon(watch)
        async with contextlib.aclosing(_events(service, run, translator, deltas=False)) as events:
            found = [event async for event in events]
        tasks.cancel_scope.cancel()
    if found and "error" in found[-1]:
        raise Rejected(500, found[-1]["error"])
    return json_response(latest_of_each(found))


async def run_streamed(service: Service, request: Request) -> Response:
    asked = to_run_request(await service.body(request))
    run, translator = await _begin(service, request, asked)
    if run is None:
        return Response(media_type="text/event-stream")
    events = _events(service, run, translator, deltas=asked.streaming, split=asked.splits_artifacts)
    return service.stream(events, run, "abort")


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


async def _begin(
    service: Service, request: Request, asked: RunRequest
) -> tuple[Run | None, Translator]:
    """Start or resume a run. Return it, and a translator that has seen its earlier events.

    If the request answers a run that is live, no run is returned, because that run's events stay in
    the stream that it already has.
    """
    runner, user = service.runner, adk_user(service, request, asked.app, asked.user, asked.state)
    record, translator = await latest_run(service, user, asked.session), Translator()
    if asked.parts:
        # ADK lets a user pass over a question, and its clients have no other way to drop one.
        busy = "interrupt" if record.status == "waiting" and record.questions else None
        run = await service.start(
            asked.parts, session=asked.session, user=user, state=asked.state, busy=busy
        )
        return run, translator
    if asked.run_id is not None:
        record = await find_run(service, request, asked.run_id)
        if (record.app, record.user, record.session_id) != (asked.app, user, asked.session):
            raise Rejected(404, f"Invocation ID not found: {asked.run_id}")
    elif waiting := await runner.runs(session=asked.session, user=user, status="waiting"):
        record = waiting[0]
    for event in as_kept([event async for event in runner.events(record.id, follow=False)]):
        translator.take(event)
    translator.rest()
    answers = to_answers(asked.responses, record.questions, translator.guests.call_ids)
    attempts = attempts_of(record, answers)
    try:
        return await service.resume(record.id, answers, attempts), translator
    except RunBusy:
        if not answers:
            raise
    await check_may_answer(service, request, record)
    await runner.answer(record.id, answers, attempts=attempts)
    return None, translator


async def _events(
    service: Service, run: Run, translator: Translator, *, deltas: bool, split: bool = False
) -> AsyncGenerator[Json, None]:
    try:
        async with contextlib.aclosing(block_events(service.runner, run)) as events:
            async for event in events:
                for shown in [event] if deltas else _without_deltas(event):
                    for each in translator.take(shown):
                        if each["author"] != "user":
                            whole = _with_effects_of_calls(each, run)
                            for piece in _artifacts_apart(whole) if split else [whole]:
                                yield piece
        assert isinstance(event, RunEnded)
        for each in _ending(event, run.record):
            yield each
    except Exception as error:
        told = explain(error)
        yield _failure(told.kind, str(told))


def _without_deltas(event: Event) -> list[Event]:
    """Leave out deltas. But give the text that a node has sent only in pieces, as ADK does."""
    if isinstance(event, ModelMessage) and event.host is not None and event.interrupted:
        text = TextDelta(
            run_id=event.run_id, author=event.author, branch=event.branch, text=event.text
        )
        return [text, event] if event.text else [event]
    return [] if isinstance(event, TextDelta | ReasoningDelta) else [event]


def _artifacts_apart(event: Json) -> list[Json]:
    """Give an event's content and then its `artifactDelta`, or ADK's page shows each file twice."""
    if not (event["actions"]["artifactDelta"] and event.get("content", {}).get("parts")):
        return [event]
    without_content = {key: value for key, value in event.items() if key != "content"}
    return [event | {"actions": event["actions"] | {"artifactDelta": {}}}, without_content]


def _with_effects_of_calls(event: Json, run: Run) -> Json:
    """Add to an event with the responses of calls what those calls have done."""
    parts = event.get("content", {}).get("parts", ())
    calls = {part["functionResponse"].get("id") for part in parts if "functionResponse" in part}
    made = (
        [effect_of(each) for each in run.record.effects if each.call_id in calls] if calls else []
    )
    return _with_metadata(event, {"effects": made} if made else {})


def _with_metadata(event: Json, ours: Json) -> Json:
    # ADK's clients refuse any field that they do not know, unless it is inside `customMetadata`.
    theirs = event.get("customMetadata", {})
    return event | {"customMetadata": theirs | {"trioagent": ours}} if ours else event


def _ending(ended: RunEnded, record: RunRecord) -> list[Json]:
    """Return the events that report an end which is neither an answer nor a plain question."""
    if ended.status == "completed" or (ended.status == "waiting" and record.wakes_at is None):
        return []
    ours: Json = {"effects": list(map(effect_of, record.effects))} if record.effects else {}
    if record.wakes_at is not None:
        ours["wakesAt"] = record.wakes_at.timestamp()
    event = _with_metadata(to_event(ended, "end"), ours)
    if ended.status == "waiting":
        return [event]
    if ended.status == "failed":
        kind, _, message = (record.error or "RunFailed: the run failed").partition(": ")
        return [event | {"errorCode": kind, "errorMessage": message}, _failure(kind, message)]
    code = "INVOCATION_ABORTED" if isinstance(ended.reason, Abort) else "INVOCATION_DETACHED"
    why = (ended.reason and ended.reason.message) or "it was stopped"
    return [event | {"errorCode": code, "errorMessage": f"The run is {ended.status}: {why}"}]


def _failure(kind: str, message: str) -> Json:
    details = {"error_type": kind, "error_message": message, "timestamp": time.time()}
    return {"error": f"{kind}: {message}", "error_details": details}
