"""This module converts the events of one ADK session into ours. It does no I/O."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
from google.adk.events.event import Event as AdkEvent

from trioagent import (
    Abort,
    AgentEnded,
    AgentStarted,
    Answer,
    Event,
    ModelMessage,
    Note,
    Question,
    RunEnded,
    Session,
    Summary,
    ToolCall,
    ToolResult,
    UserMessage,
)

from .._content import media_of_response, unwrapped
from ..context._notes import event_to_json, to_json, without_secrets
from ..detaching._seals import ABORTED_CODE
from ..models._reply import described
from ._history import Compacted, Response, compactions, last_responses, without_rewound
from ._parts import (
    graph_of,
    model_parts,
    note_other_losses,
    said_in,
    user_parts,
    without_credentials,
)
from ._source import SessionKey

_DECLINED = {"error": "This tool call is rejected."}
# The branch of what ADK does by itself in the step "0". It is part of the store format.
_INSIDE_THE_ROOT = "//0#"


def to_session(
    key: SessionKey, events: Sequence[AdkEvent], state: Mapping[str, Any]
) -> tuple[Session, set[str]]:
    """Return the session, and a line for each kind of thing that it lacks."""
    live = without_rewound(events)
    lost = {"Left out what was rewound"} if len(live) < len(events) else set()
    ours = tuple(_Conversation(key, live, lost).events())
    state = without_credentials(state, lost)
    return Session(id=key.id, app=key.app, user=key.user, events=ours, state=state), lost


class _Conversation:
    """The conversion of one session's events.

    A user's message and everything up to the next one become a run. Each result is placed right
    after its call.
    """

    def __init__(self, key: SessionKey, source: Sequence[AdkEvent], lost: set[str]) -> None:
        self._key = key
        self._source = source
        self._lost = lost
        self._responses = last_responses(source, lost)
        self._active_agent: str | None = None
        # Each entry has the times at which a message and its results were made, and how many
        # messages they are together.
        self._shown: list[tuple[list[float], int]] = []

    def events(self) -> Iterator[Event]:
        spoken = [index for index, event in enumerate(self._source) if said_in(event)]
        if not spoken:
            return
        # State that was set before anything was said goes with the first message.
        asked = [index for index in spoken[1:] if self._source[index].author == "user"]
        for start, end in itertools.pairwise([0, *asked, len(self._source)]):
            run_id = self._id("run", start)
            yield from self._run(run_id, range(start, end))
            if end == len(self._source):
                yield from self._summary(run_id)
            yield from _ending(run_id, self._source[start:end])

    def _run(self, run_id: str, indexes: range) -> list[Event]:
        events: list[Any] = []
        delta: dict[str, Any] = {}
        transfers = itertools.count(1)
        graph = next(filter(None, (graph_of(self._source[index]) for index in indexes)), None)
        for index in indexes:
            event = self._source[index]
            common = _common(run_id, event.author or self._key.app, event)
            note_other_losses(event, self._lost)
            is_begun = any(isinstance(each, ModelMessage | AgentStarted) for each in events)
            if graph and not is_begun and event.author != "user":
                # Only the notes of a step are given to later runs.
                self._active_agent, is_begun = graph, True
                events.append(AgentStarted(**_common(run_id, graph, event), path="0"))
            if event.author == "user":
                if asked := user_parts(event, self._lost):
                    events.append(UserMessage(**common, parts=tuple(asked)))
                    self._shown.append(([event.timestamp], 1))
            elif said := self._said(index, common):
                # ADK does not always begin the next run with the agent that was last transferred
                # to.
                if not is_begun and self._active_agent not in (None, event.author):
                    self._active_agent = event.author
                    events.append(AgentStarted(**common, path="0"))
                events += said
            elif graph_of(event):
                events.append(_note_of(event, common))
            delta |= without_credentials(event.actions.state_delta, self._lost)
            if delta and events and not isinstance(events[-1], Question):
                merged, delta = {**events[-1].state_delta, **delta}, {}
                events[-1] = attrs.evolve(events[-1], state_delta=merged)
            if target := event.actions.transfer_to_agent:
                self._active_agent, path = target, f"0+{next(transfers)}"
                events.append(AgentStarted(**_common(run_id, target, event), path=path))
        return events

    def _said(self, index: int, common: dict[str, Any]) -> list[Event]:
        event, numbers = self._source[index], itertools.count()
        parts = model_parts(event, self._lost)
        if not parts:
            return []
        outcomes: list[Event] = []
        for position, part in enumerate(parts):
            if isinstance(part, ToolCall):
                place = index, next(numbers)
                parts[position] = call = attrs.evolve(part, id=self._id("call", *place))
                outcomes += self._outcome(call, self._responses.get(place), common)
        reply = described(parts, [event])
        message = ModelMessage(
            **common,
            parts=tuple(parts),
            usage=reply.usage,
            model=reply.model,
            finish=reply.finish,
            citations=tuple(reply.citations),
        )
        times = [each.timestamp or 0.0 for each in (message, *outcomes)]
        self._shown.append((times, 1 + len(message.calls)))
        return [message, *outcomes]

    def _outcome(
        self, call: ToolCall, found: Response | None, common: dict[str, Any]
    ) -> Iterator[Event]:
        value: Any = (found and found.response.response) or {}
        common = common | {"call_id": call.id}
        if found is not None:
            common["timestamp"] = found.event.timestamp
        if found is not None and (found.asks == "confirm" or value == _DECLINED):
            yield Question(**common, tool=call.name, args=call.args, kind="confirm")
        if found is None or found.asks:
            self._lost.add("Sealed calls that had no result, or waited for the user")
            return
        parts = tuple(media_of_response(found.response.parts))
        if len(parts) < len(found.response.parts or ()):
            self._lost.add("Left out links to files in the results of tools")
        code = ABORTED_CODE if found.event.error_code == ABORTED_CODE else None
        if value == _DECLINED:
            code = "DECLINED"
            yield attrs.evolve(Answer(**common, value=False), author="user")
        value = str(value.get("error", value)) if code else unwrapped(value)
        yield ToolResult(**common, name=call.name, value=value, error_code=code, parts=parts)

    def _summary(self, run_id: str) -> Iterator[Summary]:
        """Give one summary for all of ADK's, because ours replaces a session's beginning."""
        spans = compactions(self._source)

        def span_at(when: float) -> Compacted | None:
            return next((span for span in spans if span.start <= when <= span.end), None)

        covered = list(itertools.takewhile(lambda m: all(map(span_at, m[0])), self._shown))
        if any(span_at(times[0]) for times, _ in self._shown[len(covered) :]):
            self._lost.add("Kept in full some messages that ADK had compacted")
        if covered:
            until = max(when for times, _ in covered for when in times)
            yield Summary(
                run_id=run_id,
                author=self._active_agent or _agent_of(self._source) or self._key.app,
                text="\n\n".join(span.text for span in spans if span.start <= until),
                replaces=sum(count for _, count in covered),
            )

    def _id(self, kind: str, *place: int) -> str:
        digest = hashlib.sha256(json.dumps([kind, self._key, place]).encode()).hexdigest()
        return f"{kind}_{digest[:20]}"


def _common(run_id: str, author: str, event: AdkEvent) -> dict[str, Any]:
    return {"run_id": run_id, "author": author, "timestamp": event.timestamp}


def _note_of(output: AdkEvent, common: dict[str, Any]) -> Note:
    """Return a node's output as a graph that is run here stores it, but for its state change."""
    bare = output.model_copy(
        update={"actions": output.actions.model_copy(update={"state_delta": {}})}
    )
    data = {"event": without_secrets(event_to_json(bare)), "unit": ""}
    return Note(**common, branch=_INSIDE_THE_ROOT, data=data, is_history=True)


def _agent_of(events: Sequence[AdkEvent]) -> str | None:
    return next((event.author for event in events if event.author not in ("", "user")), None)


def _ending(run_id: str, events: Sequence[AdkEvent]) -> Iterator[AgentEnded | RunEnded]:
    """Say how a run ended, where its last message does not show it."""
    last = next((e for e in reversed(events) if e.content or e.error_code or graph_of(e)), None)
    if last is None or (author := _agent_of(events)) is None:
        return
    if last.error_code and not said_in(last):
        reason = Abort(f"ADK ended it with {last.error_code}")
        yield RunEnded(**_common(run_id, author, last), status="aborted", reason=reason)
    elif (graph := graph_of(last)) and any("/" not in p for p in last.node_info.output_for or ()):
        common, output = _common(run_id, graph, last), without_secrets(to_json(last.output))
        if isinstance(output, str):
            yield AgentEnded(**common, path="0", text=output)
        else:
            yield AgentEnded(**common, path="0", text=json.dumps(output), output=output)
        yield RunEnded(**common, status="completed")
    elif last.actions.skip_summarization:
        yield RunEnded(**_common(run_id, author, last), status="completed")
