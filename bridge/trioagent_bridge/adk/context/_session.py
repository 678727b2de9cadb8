"""This module presents our conversation as an ADK session. It does no I/O.

Some ADK events have no equivalent among ours: a compaction, or a message that a plugin put in place
of the user's. Those are kept under state keys, so they are stored, resumed and rolled back with
their step.
"""

import bisect
import copy
import functools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

from google.adk.events.event import Event
from google.adk.events.event_actions import EventActions
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.session import Session
from google.genai import types

from trioagent import Event as StoredEvent
from trioagent import (
    ModelMessage,
    Reasoning,
    RunContext,
    StateEvent,
    StepContext,
    ToolResult,
    UserMessage,
)
from trioagent.engine._guest import notes_of

from .._content import Message, to_content
from ..models._citations import SOURCES, to_citation_metadata
from ..models._usage import to_usage_metadata
from ._history import StepEdge, in_order
from ._live_runs import is_live_run

KEPT_EVENT_PREFIX = "_adk_event:"
# The encrypted credentials of sign-ins are hidden from ADK's code under the same prefix.
SEALED_PREFIX = f"{KEPT_EVENT_PREFIX}:sealed:"
# The tool that stands in for a toolset until its user has signed in has a name that begins so.
SIGN_IN_TOOL_PREFIX = "adk_sign_in_"
_FINISH_REASONS = {
    **dict.fromkeys(("stop", "tool_calls", "refusal"), "STOP"),
    **dict.fromkeys(("length", "context_overflow"), "MAX_TOKENS"),
    "content_filter": "SAFETY",
    "error": "OTHER",
}


class _LazySession(Session):
    """A session that makes its events when they are first read.

    Few tools read them, and each event takes 0.1 ms to make.
    """

    _make: Callable[[], list[Event]] | None = None

    def __getattribute__(self, name: str) -> Any:
        # pydantic dumps, copies and compares a model by way of its `__dict__`.
        if name in ("events", "__dict__"):
            private = getattr(self, "__pydantic_private__", None) or {}
            if make := private.get("_make"):
                private["_make"] = None
                super().__getattribute__("events").extend(make())
        return super().__getattribute__(name)


def to_session(
    ctx: RunContext, state: dict[str, Any], branches: Mapping[str, str], origin: str | None
) -> Session:
    """Return the session. `branches` has ADK's branch for each agent under a `ParallelAgent`."""
    session = _LazySession(id=ctx.session_id, app_name=ctx.app, user_id=ctx.user, state=state)
    kept = events_kept_in(ctx.state, ctx.session_id)
    session._make = functools.partial(
        to_events, ctx.messages, notes_of(ctx.messages), kept, branches, origin
    )
    return session


def user_event(ctx: RunContext) -> Event | None:
    """Return the latest message that a workflow gave a step, or else the one that began the run."""
    said = [m for m in ctx.messages if isinstance(m, UserMessage) and m.run_id == ctx.run_id]
    if not said:
        return None
    message = next((each for each in reversed(said) if each.author != "user"), said[0])
    kept = events_kept_in(ctx.state, ctx.session_id).get(_id_of(message))
    return Event.model_validate_json(kept) if kept else _to_event(message, {}, None)


def recent_events(events: list[Event], config: GetSessionConfig | None) -> list[Event]:
    """Return those of a session's events that ADK's config asks for."""
    if config is not None and config.num_recent_events is not None:
        events = events[max(0, len(events) - config.num_recent_events) :]
    if config is not None and config.after_timestamp:
        events = [event for event in events if event.timestamp >= config.after_timestamp]
    return events


def keep_event(ctx: StepContext, event: Event) -> None:
    """Store an event of ADK's in the state. It replaces any event of the session with its id."""
    ctx.state[_prefix_of(ctx.session_id) + event.id] = event.model_dump_json(exclude_none=True)


def drop_events_of_other_sessions(ctx: StepContext) -> None:
    """Remove the kept events that came back with a nested run's state."""
    state: MutableMapping[str, Any] = ctx.state
    for key in [key for key in state if key.startswith(KEPT_EVENT_PREFIX)]:
        if not key.startswith((_prefix_of(ctx.session_id), SEALED_PREFIX)):
            del state[key]


def _prefix_of(session_id: str) -> str:
    return f"{KEPT_EVENT_PREFIX}{session_id}:"


def events_kept_in(state: Mapping[str, Any], session_id: str) -> dict[str, str]:
    """Return the JSON of each event that `keep_event` has stored for a session, by its id."""
    prefix = _prefix_of(session_id)
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def to_events(
    messages: Sequence[Message],
    notes: Sequence[StoredEvent],
    kept: Mapping[str, str],
    branches: Mapping[str, str],
    origin: str | None,
) -> list[Event]:
    """Return ADK's events for our messages, with those that ADK has stored itself among them."""
    events: list[Event] = []
    has_guests = notes or any(is_live_run(message.run_id) for message in messages)
    for item in in_order(messages, notes) if has_guests else messages:
        if isinstance(item, Event):
            events.append(item)
        elif isinstance(item, StepEdge):
            events += _changes_of(item, branches)
        elif _is_about_a_sign_in(item):
            continue
        elif isinstance(item, ToolResult) and events and events[-1].get_function_responses():
            _merge(events[-1], _to_event(item, branches, origin))
        else:
            events.append(_to_event(item, branches, origin))
    places = {event.id: place for place, event in enumerate(events)}
    others = [Event.model_validate_json(text) for text in kept.values()]
    for other in others:
        if other.id in places:
            events[places[other.id]] = other
    for other in others:
        if other.actions.compaction:
            bisect.insort(events, other, key=lambda event: event.timestamp)
    return events


def _changes_of(edge: StepEdge, branches: Mapping[str, str]) -> list[Event]:
    """Return the event for what an agent's callback has changed, if ADK's code may see any."""
    delta, artifacts = _delta_of(edge), dict(edge.actions.artifacts)
    event = Event(
        id=_id_of(edge),
        invocation_id=edge.run_id,
        author=edge.author,
        branch=branches.get(edge.author),
        timestamp=edge.timestamp or 0.0,
        actions=EventActions(state_delta=delta, artifact_delta=artifacts),
    )
    return [event] if delta or artifacts else []


def _delta_of(event: StateEvent) -> dict[str, Any]:
    delta = event.state_delta.items()
    return copy.deepcopy({k: v for k, v in delta if not k.startswith(KEPT_EVENT_PREFIX)})


def _is_about_a_sign_in(message: Message) -> bool:
    """Return whether a message is only a toolset's sign-in, which ADK shows no model either."""
    if isinstance(message, ModelMessage):
        names = [call.name for call in message.calls]
    else:
        names = [message.name] if isinstance(message, ToolResult) else []
    return bool(names) and all(name.startswith(SIGN_IN_TOOL_PREFIX) for name in names)


def _merge(results: Event, more: Event) -> None:
    """Add `more` to `results`, because ADK has one event for all results of a model message."""
    assert results.content is not None
    assert more.content is not None
    results.content.parts = [*(results.content.parts or ()), *(more.content.parts or ())]
    results.timestamp = max(results.timestamp, more.timestamp)
    for field, value in more.actions:
        if value and isinstance(value, dict):
            getattr(results.actions, field).update(value)
        elif value:
            setattr(results.actions, field, value)


def _to_event(message: Message, branches: Mapping[str, str], origin: str | None) -> Event:
    event = Event(
        id=_id_of(message),
        invocation_id=message.run_id,
        author="user",
        timestamp=message.timestamp or 0.0,
        content=to_content(message, origin),
    )
    if isinstance(message, ModelMessage | ToolResult):
        event.author, event.branch = message.author, branches.get(message.author)
        event.actions = EventActions(
            artifact_delta=dict(message.actions.artifacts),
            transfer_to_agent=message.actions.transfer,
            escalate=message.actions.ends_loop or None,
            skip_summarization=message.actions.ends_turn or None,
        )
    if isinstance(message, StateEvent):
        event.actions.state_delta = _delta_of(message)
    if isinstance(message, ModelMessage):
        _describe(event, message)
    return event


def _describe(event: Event, message: ModelMessage) -> None:
    """Give a reply's event its model, ending, sources and usage."""
    event.model_version = message.model
    event.finish_reason = message.finish and types.FinishReason(_FINISH_REASONS[message.finish])
    for part in message.parts:
        extra = part.extra if isinstance(part, Reasoning) else {}
        for name, kind in SOURCES.items():
            if name in extra:
                setattr(event, name, kind.model_validate(extra[name]))
    if message.citations and not (event.grounding_metadata or event.citation_metadata):
        event.citation_metadata = to_citation_metadata(message.citations, message.text)
    if message.usage.input_tokens is not None:
        event.usage_metadata = to_usage_metadata(message.usage)
        event.cache_creation_token_count = message.usage.cache_write_tokens


def _id_of(message: StoredEvent) -> str:
    return f"{message.run_id}-{message.seq}"
