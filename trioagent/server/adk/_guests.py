"""This module finds ADK's own events in the notes of a run. It does no I/O.

What ADK runs by itself, such as a graph, is stored twice: as messages and calls for our readers,
and as ADK's events in notes. ADK's clients are given only the second. These keys of a note's `data`
matter here, and the bridge's `context/_notes.py` describes them all:

- `event` is one of ADK's events. With `stands_for` it replaces the user's message with that `seq`.
- `ends` closes a pass. `asked` has ADK's call for the id of each new question. If the pass was run
  more than once, `kept` has the ids of the events that count, in their order.

A credential is only ever in `sealed`, which is not read here.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence

import attrs

from ... import Answer, Event, Note, Question, RunEnded, ToolResult, UserMessage
from ._parts import Json, response_part, result_part

_ABORTED = "Invocation was aborted by client."


class GuestEvents:
    """A reader of one run's inner events, in order, which gives the ADK events that they hold."""

    def __init__(self) -> None:
        # For the id of each question, this has the id of the call by which ADK has asked it.
        self.call_ids: dict[str, str] = {}
        self._just_asked: set[str] = set()
        # By the id of each call that has no response, the event that has made it.
        self._open_calls: dict[str, Json] = {}
        self._results: dict[str, ToolResult] = {}
        # By the id of each long-running call, the event that has made it.
        self._requests: dict[str, Json] = {}

    def take(self, event: Event) -> Iterator[Json]:
        match event:
            case Note(data={"event": dict(stored)}):
                # ADK gives each step an invocation of its own, but clients name the run by this.
                whole = stored | {"invocationId": event.run_id}
                for response in _parts(whole, "functionResponse"):
                    self._open_calls.pop(response.get("id", ""), None)
                for call in _parts(whole, "functionCall"):
                    self._open_calls[call.get("id", "")] = whole
                self._requests |= dict.fromkeys(whole.get("longRunningToolIds", ()), whole)
                yield whole
            case Note(data={"asked": dict(asked)}):
                self.call_ids |= {key: call["id"] for key, call in asked.items()}
                self._just_asked = set(asked)
            case Question(id=key) if key in self._just_asked:
                self._just_asked.remove(key)
            case Question(id=key):  # Its answer could not be used, so it is asked again.
                if request := self._requests.get(self.call_ids.get(key, "")):
                    yield request
            case ToolResult():
                self._results[event.call_id] = event

    def seals(self, end: RunEnded) -> Iterator[Json]:
        """Give a response for each call that an aborted run has left without one.

        ADK stores the results of one message together, so a call may have had its real result.
        """
        for event in {each["id"]: each for each in self._open_calls.values()}.values():
            parts = [
                result_part(self._results[call_id])
                if call_id in self._results
                else response_part(call_id, call["name"], {"error": _ABORTED})
                for call in _parts(event, "functionCall")
                if (call_id := call.get("id", "")) in self._open_calls
            ]
            place = "invocationId", "author", "branch", "isolationScope"
            yield {key: event[key] for key in place if key in event} | {
                "id": f"{event['id']}-sealed",
                "content": {"parts": parts, "role": "user"},
                "errorCode": "INVOCATION_ABORTED",
                "errorMessage": _ABORTED,
                "timestamp": end.timestamp or event["timestamp"],
            }
        self._open_calls = {}


def is_in_main_lane(event: Event) -> bool:
    """Return whether an inner event is of the guest as a whole, and not of a node or a call."""
    return event.branch.endswith(f"//{event.host}#")


def is_told_by_notes(event: Event) -> bool:
    """Return whether ADK's own events already tell its clients all that this stored event does.

    They do not for a question that a hook or a nested run has asked in one of the calls, because
    ADK knows nothing of that question.
    """
    if isinstance(event, Question | Answer):
        return is_in_main_lane(event)
    return event.host is not None


def as_kept(events: Sequence[Event]) -> list[Event]:
    """Return a run's events with only those of ADK's that count, and each in its place."""
    places: list[Event | None] = list(events)
    passes = collections.defaultdict[str | None, dict[int, Note]](dict)
    for place, event in enumerate(events):
        match event:
            case Note(data={"event": _}):
                passes[event.host][place] = event
            case Note(data={"ends": _} as data):
                notes = passes.pop(event.host, {})
                by_id = {note.data["event"]["id"]: note for note in notes.values()}
                kept = (by_id[key] for key in data.get("kept", by_id))
                for each in notes:
                    places[each] = next(kept, None)
    return _with_messages_replaced([event for event in places if event is not None])


def _with_messages_replaced(events: Sequence[Event]) -> list[Event]:
    notes = {seq: event for event in events if (seq := _stands_for(event)) is not None}
    return [
        _in_place_of(event, notes[event.seq]) if event.seq in notes else event
        for event in events
        if _stands_for(event) is None
    ]


def _stands_for(event: Event) -> int | None:
    match event:
        case Note(data={"stands_for": int(seq)}):
            return seq
    return None


def _in_place_of(message: Event, note: Event) -> Note:
    """Return the note with the state change that came with the message, which ADK has not seen."""
    assert isinstance(message, UserMessage)
    assert isinstance(note, Note)
    event = note.data["event"]
    delta = {**message.state_delta, **event["actions"]["stateDelta"]}
    actions = event["actions"] | {"stateDelta": delta}
    return attrs.evolve(note, data={"event": event | {"actions": actions}})


def _parts(event: Json, kind: str) -> Iterable[Json]:
    return [part[kind] for part in event.get("content", {}).get("parts", ()) if kind in part]
