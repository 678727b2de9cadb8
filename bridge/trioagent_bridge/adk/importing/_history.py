"""This module reads a session's events as ADK does.

It applies rewinds, matches responses to their calls, and finds the compactions that count.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from google.adk.events.event import Event
from google.genai import types

from .._content import text_of
from ._parts import calls_in, responses_in

# A call is identified by the position of its event, and its own position among that event's calls.
CallPosition: TypeAlias = tuple[int, int]


class Response(NamedTuple):
    """A function response, and the event that carries it."""

    event: Event
    response: types.FunctionResponse
    # If the response is a request and not a result, this is what it asks the user to do.
    asks: str | None


class Compacted(NamedTuple):
    """One of ADK's summaries, and the span of time that it covers."""

    start: float
    end: float
    text: str


def without_rewound(events: Sequence[Event]) -> list[Event]:
    # The events are read from the end, because a rewind can itself be rewound.
    starts = {event.invocation_id: index for index, event in reversed(list(enumerate(events)))}
    kept, limit = [], len(events)
    for index, event in reversed(list(enumerate(events))):
        if index >= limit:
            continue
        if target := event.actions.rewind_before_invocation_id:
            limit = min(index, starts.get(target, index))
        else:
            kept.append(event)
    return kept[::-1]


def last_responses(events: Sequence[Event], lost: set[str]) -> dict[CallPosition, Response]:
    """Return each call's last response. A long-running call has several, some in later runs."""
    by_id: dict[str, list[CallPosition]] = {}
    found: dict[CallPosition, Response] = {}
    for index, event in enumerate(events):
        made: dict[str, list[CallPosition]] = {}
        for number, call in enumerate(calls_in(event)):
            made.setdefault(call.id or f"\0{call.name}", []).append((index, number))
        by_id |= made
        asks = dict.fromkeys(event.actions.requested_auth_configs, "sign in")
        asks |= dict.fromkeys(event.actions.requested_tool_confirmations, "confirm")
        for response in responses_in(event):
            if places := by_id.get(response.id or f"\0{response.name}"):
                place = next((place for place in places if place not in found), places[-1])
                found[place] = Response(event, response, asks.get(response.id or ""))
            else:
                lost.add("Left out results that have no call")
    return found


def compactions(events: Sequence[Event]) -> list[Compacted]:
    """Return, in order, the summaries whose span of time no other one covers."""
    found = [
        Compacted(made.start_timestamp, made.end_timestamp, text_of(made.compacted_content))
        for event in reversed(events)
        if (made := event.actions.compaction)
    ]
    kept: list[Compacted] = []
    for each in sorted(found, key=lambda each: (each.start, -each.end)):
        if each.text and (not kept or each.end > kept[-1].end):
            kept.append(each)
    return kept
