"""This module puts the events that ADK has stored itself among our messages. It does no I/O.

What ADK's code has said is stored twice: as a message, for readers and for our own agents, and as
ADK's event in a note. ADK is shown only the second.
"""

import collections
import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeGuard

from google.adk.events.event import Event
from google.genai import types

from trioagent import AgentEnded, AgentStarted, Note, RunEnded, ToolResult
from trioagent import Event as StoredEvent
from trioagent.engine._guest import is_under

from .._content import Message, to_content
from ..detaching._seals import ABORTED_CODE, ABORTED_MESSAGE
from ._live_runs import SEAL_SUFFIX, is_a_result, is_a_seal, is_live_run, moved_to_their_calls
from ._notes import event_from_json, kept_events

# The changes of an agent's callbacks are stored with these.
StepEdge = AgentStarted | AgentEnded


def in_order(
    messages: Iterable[Message], notes: Sequence[StoredEvent]
) -> Iterator[Message | StepEdge | Event]:
    """Yield a session's history, in which ADK's stored events are merged with our messages.

    A message for which ADK has an event of its own is left out. The start or the end of a step is
    yielded too, if it has changed the state or an artifact. `notes` are what `notes_of` returns.
    """
    by_run = collections.defaultdict[str, list[StoredEvent]](list)
    for note in notes:
        by_run[note.run_id].append(note)
    run_id, replaced = None, set[int]()
    waiting = collections.deque[tuple[int, StepEdge | Event]]()
    for message in messages:
        if message.run_id != run_id:
            yield from (event for _, event in waiting)
            run_id = message.run_id
            events, replaced = _events_of_run(of_the_run := by_run.pop(run_id, []))
            edges = [(each.seq or 0, each) for each in of_the_run if _is_a_change(each)]
            waiting = collections.deque(heapq.merge(edges, events, key=lambda each: each[0]))
            # The first message of a live run is only a placeholder, which no user has sent.
            if is_live_run(run_id):
                replaced.add(1)
        if message.host is None and message.seq not in replaced:
            # No event of another branch may come between a call and its result.
            before = 0 if isinstance(message, ToolResult) else message.seq or 0
            while waiting and waiting[0][0] < before:
                yield waiting.popleft()[1]
            yield message
    yield from (event for _, event in waiting)


def _is_a_change(note: StoredEvent) -> TypeGuard[StepEdge]:
    return isinstance(note, StepEdge) and bool(note.state_delta or note.actions.artifacts)


def _events_of_run(
    notes: Sequence[StoredEvent],
) -> tuple[collections.deque[tuple[int, Event]], set[int]]:
    """Return a run's events with their `seq`, and the `seq` of each message that one replaces."""
    by_host = collections.defaultdict[str | None, list[Note]](list)
    for note in notes:
        if isinstance(note, Note):
            by_host[note.host].append(note)
    results = {each.call_id: each for each in notes if isinstance(each, ToolResult)}
    ends = [each for each in notes if isinstance(each, AgentEnded | RunEnded)]
    events, replaced = collections.deque[tuple[int, Event]](), set[int]()
    for host, each in by_host.items():
        own: list[tuple[int, Event]] = []
        for place, data in kept_events(each):
            own.append((data.get("stands_for", place.seq), event_from_json(data["event"])))
            if "stands_for" in data:
                replaced.add(data["stands_for"])
        events += own
        if end := next((end for end in ends if _has_ended(host or "", end)), None):
            seals = _seals([event for _, event in own], results, end)
            events += [(end.seq or 0, seal) for seal in seals]
    if notes and is_live_run(notes[0].run_id):
        moved = moved_to_their_calls((event for _, event in events), is_a_seal)
        events = collections.deque(zip([seq for seq, _ in events], moved, strict=True))
    return events, replaced


def _has_ended(host: str, end: AgentEnded | RunEnded) -> bool:
    return isinstance(end, RunEnded) or (end.error is not None and is_under(host, end.path))


def _seals(
    events: Sequence[Event], results: dict[str, ToolResult], end: AgentEnded | RunEnded
) -> Iterator[Event]:
    """Yield a response for each call that an aborted run or a failed step has left without one.

    ADK stores the results of one message together, so a call may have had its real result.
    """
    responses = (response for event in events for response in event.get_function_responses())
    answered = {response.id for response in responses if is_a_result(response)}
    for event in events:
        parts: list[types.Part] = []
        for call in event.get_function_calls():
            if call.id in answered:
                continue
            if result := results.get(str(call.id)):
                parts += to_content(result).parts or ()
            else:
                text = {"error": ABORTED_MESSAGE}
                response = types.FunctionResponse(id=call.id, name=call.name, response=text)
                parts.append(types.Part(function_response=response))
        if parts:
            yield Event(
                id=event.id + SEAL_SUFFIX,
                invocation_id=event.invocation_id,
                author=event.author,
                branch=event.branch,
                isolation_scope=event.isolation_scope,
                timestamp=end.timestamp or event.timestamp,
                content=types.Content(role="user", parts=parts),
                error_code=ABORTED_CODE,
                error_message=ABORTED_MESSAGE,
            )
