"""This module has the routes under /runs, and the one for the media of their events."""

import functools
import numbers
from collections.abc import AsyncGenerator
from typing import Any

import attrs
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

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
    acting_user,
    check_is_operator,
    check_may_answer,
    find_run,
    is_callers,
    is_served,
    own_id,
)
from ._errors import HTTPError, bad_request, checking_request
from ._event_sources import block_events, follow, replay
from ._http import json_response, media_response
from ._inputs import (
    MAX_LINGER,
    check_addressable,
    choice,
    fields,
    flag,
    number,
    page_size,
    text,
    to_answers,
    to_message,
)
from ._service import ON_DISCONNECT, Service

_REASONS = {"abort": Abort, "detach": Detach, "rollback": Rollback}
_FINAL = "completed", "aborted", "rolled_back"
_DELIVERY: dict[str, Any] = {"on_disconnect": str, "linger": numbers.Real, "stream": bool}


def routes(service: Service) -> list[Route]:
    # An id may hold slashes, so the route with no suffix is last.
    table = [
        ("POST", "/runs", _start),
        ("GET", "/runs", _list),
        ("GET", "/runs/{id:path}/events", _events),
        ("GET", "/runs/{id:path}/tree", _tree),
        ("POST", "/runs/{id:path}/stop", _stop),
        ("POST", "/runs/{id:path}/resume", _resume),
        ("POST", "/runs/{id:path}/answer", _store_answers),
        ("POST", "/runs/{id:path}/try-undos", _try_undos),
        ("POST", "/runs/{id:path}/dismiss-undo", _dismiss_undo),
        ("GET", "/runs/{id:path}/stop", _needs_post),
        ("GET", "/runs/{id:path}/resume", _needs_post),
        ("GET", "/runs/{id:path}", _get),
        ("GET", "/media/{id:path}", _media),
    ]
    return [
        Route(path, functools.partial(handler, service), methods=[method])
        for method, path, handler in table
    ]


async def _start(service: Service, request: Request) -> Response:
    given = fields(
        await service.body(request),
        message=(str, list),
        session=str,
        user=str,
        run_id=str,
        state=dict,
        busy=str,
        **_DELIVERY,
    )
    delivery = _take_delivery(given)
    check_addressable(given.get("run_id", ""))
    message, is_retry = to_message(given.pop("message", None)), False
    given["user"] = acting_user(request, given.get("user"), given.get("state"))
    if chosen := given.get("run_id"):
        try:
            given["run_id"], is_retry = (await find_run(service, request, chosen)).id, True
        except RunNotFound:
            given["run_id"] = own_id(request, chosen)
    run = await service.start(message, linger=delivery.linger, **given)
    if not is_retry:
        return _answer(service, run, block_events(service.runner, run), delivery)
    # A client that retries may have seen none of the earlier events, so they are all sent again.
    events = follow(service.runner, {run.id: run}, run.id, 0, handovers=False)
    return _answer(service, run, events, delivery)


async def _resume(service: Service, request: Request) -> Response:
    given = fields(await service.body(request), answers=dict, declines=dict, **_DELIVERY)
    answers, delivery = to_answers(given), _take_delivery(given)
    record = await find_run(service, request, request.path_params["id"])
    run = await service.resume(record.id, answers, delivery.linger)
    return _answer(service, run, block_events(service.runner, run), delivery)


async def _store_answers(service: Service, request: Request) -> Response:
    answers = to_answers(fields(await service.body(request), answers=dict, declines=dict))
    if not answers:
        raise bad_request('the body has no answer: send {"answers": {"ID": ...}}, or declines')
    record = await _read(service, request)
    await check_may_answer(service, request, record)
    return json_response(await service.runner.answer(record.id, answers))


async def _try_undos(service: Service, request: Request) -> Response:
    if await service.body(request):
        raise bad_request("this route takes no fields: it tries all of the run's due undos")
    root = await find_run(service, request, request.path_params["id"])
    if service.draining:
        raise RunnerClosed
    await service.runner.try_undos(root.id)
    async with service.whole_reads:
        records = [record for record, _ in await _own_tree(service, request, root)]
    due = [run for run in records if any(each.status == "undo_due" for each in run.effects)]
    return json_response({"runs": due})


async def _dismiss_undo(service: Service, request: Request) -> Response:
    if not (key := fields(await service.body(request), key=str).get("key")):
        raise bad_request('the body has no key: send {"key": "effect_..."} from the run\'s effects')
    record = await find_run(service, request, request.path_params["id"])
    # Otherwise a user could keep what an undo is to take back from them.
    check_is_operator(request, "dismiss an undo")
    with checking_request():
        return json_response(await service.runner.dismiss_undo(record.id, key))


@attrs.frozen
class _Delivery:
    """How a run that a request begins reaches its client, and what the client's leaving does."""

    stream: bool
    # What happens as soon as the client leaves, and what once nobody has followed for a while.
    on_disconnect: str
    linger: Linger | None


def _take_delivery(given: dict[str, Any]) -> _Delivery:
    policy = choice("on_disconnect", given.pop("on_disconnect", "detach"), ON_DISCONNECT)
    linger = given.pop("linger", None)
    if linger is not None and (isinstance(linger, bool) or not 0 < linger <= MAX_LINGER):
        raise bad_request(f"linger must be more than 0 seconds, and at most {MAX_LINGER}")
    stream, reason = given.pop("stream", True), ON_DISCONNECT[policy]
    if linger is None or reason is None:
        return _Delivery(stream, policy, None)
    return _Delivery(stream, "continue", Linger(linger, reason))


def _answer(
    service: Service, run: Run, events: AsyncGenerator[object, None], delivery: _Delivery
) -> Response:
    if not delivery.stream:
        return json_response(run.record, 202)
    return service.stream(
        events, run, delivery.on_disconnect, follows=run.id if delivery.linger else None
    )


async def _read(service: Service, request: Request) -> RunRecord:
    """Return the record of the run in the path. To read a run counts as following it."""
    record = await find_run(service, request, request.path_params["id"])
    if record.status not in _FINAL:
        with service.runner.following(record.id):
            pass
    return record


async def _stop(service: Service, request: Request) -> Response:
    given = fields(await service.body(request), reason=str, message=str, effects=str)
    kind = _REASONS[choice("reason", given.get("reason", ""), _REASONS)]
    if (effects := given.get("effects")) is not None:
        choice("effects", effects, ("undo", "keep"))
        if kind is not Rollback:
            raise bad_request("effects goes with a rollback: an abort undoes, and a detach keeps")
    record = await find_run(service, request, request.path_params["id"])
    reason = kind(given.get("message", "asked over HTTP"))
    return json_response(await service.runner.stop(record.id, reason, effects=effects))


async def _needs_post(service: Service, request: Request) -> Response:
    raise HTTPException(405, headers={"allow": "POST"})


async def _get(service: Service, request: Request) -> Response:
    return json_response(await _read(service, request))


async def _list(service: Service, request: Request) -> Response:
    limit, parent, after = page_size(request), text(request, "parent"), text(request, "after")
    parent = parent and (await find_run(service, request, parent)).id
    after = after and (await find_run(service, request, after)).id
    status: Any = text(request, "status")
    undo_due = flag(request, "undo_due", default=False)
    page = functools.partial(
        service.runner.runs,
        # A nested run may have another app than its root, and its due undos must not be missed.
        app=None if parent or undo_due else service.app,
        user=acting_user(request, text(request, "user")),
        session=text(request, "session"),
        status=status,
        parent=parent,
        newest_first=flag(request, "newest_first", default=False),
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
    return json_response({"runs": found[:limit], "next": cursor})


async def _events(service: Service, request: Request) -> Response:
    seen = request.headers.get("last-event-id") or text(request, "after") or "0"
    after = number("Last-Event-ID or after", seen)
    record = await _read(service, request)
    if not flag(request, "follow", default=True):
        return service.stream(replay(service.runner, record.id, after))
    events = follow(service.runner, service.live, record.id, after, handovers=True)
    return service.stream(events, follows=record.id)


async def _media(service: Service, request: Request) -> Response:
    seq = number("seq", text(request, "seq") or "", least=1)
    index = number("part", text(request, "part") or "0")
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
    root = await _read(service, request)
    async with service.whole_reads:
        tree = await _own_tree(service, request, root)
        return json_response({"runs": [{"record": run, "events": events} for run, events in tree]})


async def _own_tree(
    service: Service, request: Request, root: RunRecord
) -> list[tuple[RunRecord, tuple[Event, ...]]]:
    """Return a run's tree without the runs of other users, and all that is nested in those."""
    shown: dict[str | None, tuple[RunRecord, tuple[Event, ...]]] = {}
    for record, events in await service.runner.tree(root.id):
        if record.id == root.id or (record.parent_id in shown and is_callers(request, record)):
            shown[record.id] = record, events
    return list(shown.values())
