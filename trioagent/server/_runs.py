"""This module has the routes under /runs, and the one for the media of their events."""

import functools
from collections.abc import AsyncGenerator
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from typing_extensions import TypedDict

from .. import (
    Abort,
    Detach,
    Event,
    File,
    Image,
    Linger,
    Rollback,
    Run,
    RunnerClosed,
    RunNotFound,
    RunRecord,
)
from ._access import (
    CALLER,
    acting_user,
    check_is_operator,
    check_may_answer,
    find_run,
    is_callers,
    is_served,
    own_id,
)
from ._errors import HTTPError, bad_request, checking_request
from ._event_sources import Parcel, block_parcels, follow, replay
from ._http import json_response, media_response
from ._inputs import NextPage
from ._operation import Content, Operation
from ._records import FINAL
from ._run_inputs import (
    AnswerRequest,
    Delivery,
    DismissUndoRequest,
    EventsQuery,
    MediaQuery,
    ResumeRequest,
    RunsQuery,
    StartRequest,
    StopRequest,
    TryUndosRequest,
)
from ._service import ON_DISCONNECT, Service

_REASONS = {"abort": Abort, "detach": Detach, "rollback": Rollback}


class RunPage(TypedDict):
    runs: list[RunRecord]
    next: NextPage


class RunWithEvents(TypedDict):
    record: RunRecord
    events: tuple[Event, ...]


class RunTree(TypedDict):
    """Parents come first."""

    runs: list[RunWithEvents]


class UndosDue(TypedDict):
    """The runs that still have an undo due."""

    runs: list[RunRecord]


def routes(service: Service) -> list[Route]:
    about = "One event in each `data:`. Stored ones have their `seq` as `id:`."
    stream, record = {200: Content(about, items=Event)}, {200: RunRecord}
    started = {**stream, 202: RunRecord}
    declare, run = functools.partial(Operation, service), "/runs/{id:path}"
    # An id may hold slashes, so the route with no suffix is last.
    return [
        declare("POST", "/runs", _start, "start", started),
        declare("GET", "/runs", _list, "listRuns", {200: RunPage}),
        declare("GET", f"{run}/events", _events, "events", stream),
        declare("GET", f"{run}/tree", _tree, "tree", {200: RunTree}),
        declare("POST", f"{run}/stop", _stop, "stop", record),
        declare("POST", f"{run}/resume", _resume, "resume", started),
        declare("POST", f"{run}/answer", _store_answers, "answer", record),
        declare("POST", f"{run}/try-undos", _try_undos, "tryUndos", {200: UndosDue}),
        declare("POST", f"{run}/dismiss-undo", _dismiss_undo, "dismissUndo", record),
        Route(f"{run}/stop", _needs_post),
        Route(f"{run}/resume", _needs_post),
        declare("GET", run, _get, "getRun", record),
        declare("GET", "/media/{id:path}", _media, "media", {200: Content("Its bytes.", "*/*")}),
    ]


async def _start(service: Service, request: Request, body: StartRequest) -> Response:
    """Start a run."""
    message, run_id, is_retry = body.to_message(), body.run_id, False
    user = acting_user(request, body.user, body.state)
    if run_id:
        try:
            run_id, is_retry = (await find_run(service, request, run_id)).id, True
        except RunNotFound:
            run_id = own_id(request, run_id)
    run = await service.start(
        message,
        session=body.session,
        user=user,
        run_id=run_id,
        state=body.state,
        busy=body.busy,
        linger=_linger_of(body),
    )
    if not is_retry:
        return _respond(
            service, run, block_parcels(service.runner, run, **_stream_options(request, body)), body
        )
    # A client that retries may have seen none of the earlier events, so they are all sent again.
    events = follow(service.runner, run.id, 0, handovers=False, **_stream_options(request, body))
    return _respond(service, run, events, body)


async def _resume(service: Service, request: Request, body: ResumeRequest) -> Response:
    """Resume a run."""
    record = await find_run(service, request, request.path_params["id"])
    run = await service.resume(record.id, body.to_answers(), body.attempts, _linger_of(body))
    return _respond(
        service, run, block_parcels(service.runner, run, **_stream_options(request, body)), body
    )


async def _store_answers(service: Service, request: Request, body: AnswerRequest) -> Response:
    """Store answers, for a live run too."""
    if not (answers := body.to_answers()):
        raise bad_request('the body has no answer: send {"answers": {"ID": ...}}, or declines')
    record = await _read(service, request)
    await check_may_answer(service, request, record)
    return json_response(await service.runner.answer(record.id, answers, attempts=body.attempts))


async def _try_undos(service: Service, request: Request, body: TryUndosRequest) -> Response:
    """Try the due undos of a run and of those nested in it."""
    root = await find_run(service, request, request.path_params["id"])
    if service.draining:
        raise RunnerClosed
    await service.runner.try_undos(root.id)
    async with service.whole_reads:
        records = [record for record, _ in await _own_tree(service, request, root)]
    due = [run for run in records if any(each.status == "undo_due" for each in run.effects)]
    return json_response(UndosDue(runs=due))


async def _dismiss_undo(service: Service, request: Request, body: DismissUndoRequest) -> Response:
    """Give up a due undo."""
    if not body.key:
        raise bad_request("key is empty: send one from the run's effects")
    record = await find_run(service, request, request.path_params["id"])
    # Otherwise a user could keep what an undo is to take back from them.
    check_is_operator(request, "dismiss an undo")
    with checking_request():
        return json_response(await service.runner.dismiss_undo(record.id, body.key))


def _linger_of(delivery: Delivery) -> Linger | None:
    reason = ON_DISCONNECT[delivery.on_disconnect]
    return None if delivery.linger is None or reason is None else Linger(delivery.linger, reason)


def _stream_options(request: Request, given: Delivery | EventsQuery) -> dict[str, Any]:
    """Return the options of a stream: what it adds to its run's own events, and who reads it."""
    return {"nested": given.nested, "arguments": given.arguments, "user": request.scope[CALLER]}


def _respond(
    service: Service, run: Run, events: AsyncGenerator[Parcel, None], delivery: Delivery
) -> Response:
    if not delivery.stream:
        return json_response(run.record, 202)
    if _linger_of(delivery) is None:
        return service.stream(events, run, delivery.on_disconnect)
    # With `linger`, the policy is stored with the run, and applies once nobody has followed the run
    # for a while. So the end of this one stream does nothing.
    return service.stream(events, run, "continue", follows=run.id)


async def _read(service: Service, request: Request) -> RunRecord:
    """Return the record of the run in the path. To read a run counts as following it."""
    record = await find_run(service, request, request.path_params["id"])
    if record.status not in FINAL:
        with service.runner.following(record.id):
            pass
    return record


async def _stop(service: Service, request: Request, body: StopRequest) -> Response:
    """Stop a run."""
    record = await find_run(service, request, request.path_params["id"])
    reason = _REASONS[body.reason](body.message)
    return json_response(await service.runner.stop(record.id, reason, effects=body.effects))


async def _needs_post(request: Request) -> Response:
    raise HTTPException(405, headers={"allow": "POST"})


async def _get(service: Service, request: Request) -> Response:
    """Read a run."""
    return json_response(await _read(service, request))


async def _list(service: Service, request: Request, query: RunsQuery) -> Response:
    """List runs."""
    limit, undo_due = query.limit, query.undo_due
    parent = query.parent and (await find_run(service, request, query.parent)).id
    after = query.after and (await find_run(service, request, query.after)).id
    page = functools.partial(
        service.runner.runs,
        # A nested run may have another app than its root, and its due undos must not be missed.
        app=None if parent or undo_due else service.app,
        user=acting_user(request, query.user),
        session=query.session,
        status=query.status,
        parent=parent,
        newest_first=query.newest_first,
        limit=limit + 1,
        undo_due=undo_due,
    )
    found: list[RunRecord] = []
    while len(found) <= limit:
        with checking_request():
            runs = await page(after=after)
        found += [run for run in runs if not undo_due or await is_served(service, run)]
        if len(runs) <= limit:
            break
        after = runs[-1].id
    cursor = found[limit - 1].id if len(found) > limit else None
    return json_response(RunPage(runs=found[:limit], next=cursor))


async def _events(service: Service, request: Request, query: EventsQuery) -> Response:
    """Replay a run, then follow it."""
    record, options = await _read(service, request), _stream_options(request, query)
    if not query.follow:
        return service.stream(replay(service.runner, record.id, query.after, **options))
    events = follow(service.runner, record.id, query.after, handovers=True, **options)
    return service.stream(events, follows=record.id)


async def _media(service: Service, request: Request, query: MediaQuery) -> Response:
    """Fetch one picture or file of a run's event."""
    seq, index = query.seq, query.part
    record = await find_run(service, request, request.path_params["id"])
    event = await anext(service.runner.events(record.id, seq - 1, follow=False), None)
    match getattr(event, "parts", ())[index : index + 1]:
        case [Image(data=bytes(data)) | File(data=data) as part]:
            return media_response(data, part.media_type)
    raise HTTPError(
        404,
        "NotFound",
        f"part {index} of event {seq} is no stored picture or file: count parts from 0",
    )


async def _tree(service: Service, request: Request) -> Response:
    """Read a run and those nested in it."""
    root = await _read(service, request)
    async with service.whole_reads:
        tree = await _own_tree(service, request, root)
        nodes = [RunWithEvents(record=run, events=events) for run, events in tree]
        return json_response(RunTree(runs=nodes))


async def _own_tree(
    service: Service, request: Request, root: RunRecord
) -> list[tuple[RunRecord, tuple[Event, ...]]]:
    """Return a run's tree without the runs of other users, and all that is nested in those."""
    shown: dict[str | None, tuple[RunRecord, tuple[Event, ...]]] = {}
    for record, events in await service.runner.tree(root.id):
        if record.id == root.id or (record.parent_id in shown and is_callers(request, record)):
            shown[record.id] = record, events
    return list(shown.values())
