"""This module has the routes under /ag-ui."""

import functools
from collections.abc import AsyncGenerator
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .... import BadAnswer
from ..._access import acting_user
from ..._errors import bad_request
from ..._http import json_response
from ..._operation import Content, Operation
from ..._service import Service
from .._actions import Outcome, Sent, asking_turn, go_on, latest_turn, send
from .._chat import Chat, goes_on, message_id_of, open_chat, plain_id, standing
from .._routes import ChatHistory, ChatQuery, StoppedRuns, stop_chat
from .._stream import ChatStream, Json
from .._turn import Turn
from ._messages import history_of
from ._requests import AgUiRequest
from ._writer import EventWriter


def routes(service: Service) -> list[Route]:
    declare, chat = functools.partial(Operation, service), "/ag-ui/{id:path}"
    return [
        declare("POST", "/ag-ui", _run, "agUiRun", {200: Content("The turn, as AG-UI's events.")}),
        declare("GET", f"{chat}/messages", _messages, "agUiMessages", {200: ChatHistory}),
        declare("POST", f"{chat}/stop", stop_chat, "agUiStop", {200: StoppedRuns}),
    ]


async def _run(service: Service, request: Request, query: ChatQuery, body: AgUiRequest) -> Response:
    """Send, edit or regenerate a message, answer interrupts, or reattach to a thread."""
    chat = open_chat(service, request, body.thread_id, query.user)
    acting_user(request, query.user, body.options.state)
    if body.options.reattach:
        if (turn := await asking_turn(chat) or await latest_turn(chat)) is None:
            return service.stream(
                _empty_run(EventWriter(chat, body, None), body, await chat.state())
            )
        outcome = Outcome(turn)
    else:
        outcome = await _act(chat, body)
    return ChatStream(chat, outcome, EventWriter(chat, body, outcome))


async def _act(chat: Chat, body: AgUiRequest) -> Outcome:
    sent = body.to_sent()
    if sent is not None and not body.resume:
        return await _send(chat, body, sent)
    if (last := await latest_turn(chat)) is None:
        if body.resume:
            raise BadAnswer("this thread has asked no question: send a message without resume")
        raise bad_request("the thread is empty, so messages must end with one of the user's")
    turn = await asking_turn(chat) or last
    # The last message can be a queued one, or that of a workflow which asks before it speaks.
    if sent is None or (
        not body.options.regenerate and (_has_begun(sent, turn) or _has_begun(sent, last))
    ):
        return await go_on(chat, turn, body.answers_for(turn), body.options)
    # A client must answer or cancel each interrupt before it may send anything else.
    still_open = {key for key, asked in turn.questions.items() if asked.is_open}
    entries = [entry for entry in body.resume if entry.interrupt_id in still_open]
    if any(entry.status == "resolved" for entry in entries):
        raise bad_request("send the answers to interrupts first, and then the new message")
    return await _send(chat, body, sent, interrupts=bool(entries))


def _has_begun(sent: Sent, turn: Turn) -> bool:
    is_same = turn.opening is not None and turn.opening.parts == sent.parts
    return is_same and plain_id(sent.id) == message_id_of(turn.run_id)


async def _send(chat: Chat, body: AgUiRequest, sent: Sent, *, interrupts: bool = False) -> Outcome:
    changes: dict[str, Any] = {"state": await _own_changes(chat, body) | (body.options.state or {})}
    if interrupts:
        changes["busy"] = "interrupt"
    return await send(chat, sent, body.options.model_copy(update=changes))


async def _own_changes(chat: Chat, body: AgUiRequest) -> Json:
    """Return the session's keys that the client has changed in the state that it sends back.

    A client that has missed the end of the last turn has an old state, and so has one that
    regenerates. To store that state would undo the work of tools. Its real changes cannot be told
    from its old values, so it changes nothing.
    """
    given = body.state if isinstance(body.state, dict) else {}
    given = {k: v for k, v in given.items() if not k.startswith(("app:", "user:", "temp:"))}
    if not given:
        return {}
    state = await chat.state()
    changes = {k: v for k, v in given.items() if k not in state or not _is_same(state[k], v)}
    for run in standing(await chat.runs())[-1:] if changes else ():
        messages = history_of([await chat.turn(run.id)])
        *_, last = [
            {},
            *(each for each in messages if each["role"] not in ("activity", "reasoning")),
        ]
        had = [message for message in body.spoken()[:-1] if message.id == last.get("id")]
        if goes_on(run) or not had or (had[0].content or "") != last.get("content", ""):
            return {}
    return changes


def _is_same(ours: Any, theirs: Any) -> bool:
    """Compare as JavaScript would, since it rounds a long number that it only passes on."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_is_same(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))
    if type(ours) is int and type(theirs) in (int, float) and max(abs(ours), abs(theirs)) < 1e308:
        return float(ours) == float(theirs)
    return bool(ours == theirs)


async def _empty_run(
    writer: EventWriter, body: AgUiRequest, state: Json
) -> AsyncGenerator[Json, None]:
    for event in [*await writer.begin(), *writer.state(None, state)]:
        yield event
    yield {"type": "RUN_FINISHED", "threadId": body.thread_id, "runId": body.run_id}


async def _messages(service: Service, request: Request, query: ChatQuery) -> Response:
    """Read a thread as AG-UI's messages."""
    chat = open_chat(service, request, request.path_params["id"], query.user)
    async with service.whole_reads:
        past = await chat.past()
        messages = history_of(turn for turn, _ in past.turns)
        return json_response(ChatHistory(messages=messages, state=past.state))
