"""This module seals an invocation in an ADK session, as ADK's own runner does at an abort."""

from typing import NamedTuple

from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session
from google.genai import types

from .._releases import append_events, flush_session

# These are the code and the words of ADK's own seals.
ABORTED_CODE = "INVOCATION_ABORTED"
ABORTED_MESSAGE = "Invocation was aborted by client."


class SessionAddress(NamedTuple):
    """The three names by which ADK's session services find a session."""

    app_name: str
    user_id: str
    session_id: str


async def seal_invocation(
    service: BaseSessionService, address: SessionAddress, invocation_id: str | None
) -> list[types.FunctionCall]:
    if (session := await service.get_session(**address._asdict())) is None:
        return []
    if invocation_id is None:
        spoken = [e for e in session.events if e.content or e.actions.rewind_before_invocation_id]
        invocation_id = spoken[-1].invocation_id if spoken else None
    events = events_of(session, invocation_id)
    if seals := seals_for(events):
        await append_events(service, session, seals)
    await flush_session(service, **address._asdict())
    sealed = _answered([event for event in events + seals if event.error_code == ABORTED_CODE])
    return [call for event in events for call in event.get_function_calls() if call.id in sealed]


def seals_for(events: list[Event]) -> list[Event]:
    """Return the events that end an invocation: answers to its open calls, or a bare mark."""
    answered, seals = _answered(events), []
    for event in events:
        responses = [
            types.FunctionResponse(id=call.id, name=call.name, response={"error": ABORTED_MESSAGE})
            for call in event.get_function_calls()
            if call.id and call.id not in answered
        ]
        if responses:
            parts = [types.Part(function_response=response) for response in responses]
            seals.append(_seal_for(event, types.Content(role="user", parts=parts)))
    said = [event for event in events if event.content and event.author != "user"]
    if seals or not said or said[-1].is_final_response() or events[-1].error_code == ABORTED_CODE:
        return seals
    return [_seal_for(said[-1], None)]


def _seal_for(event: Event, content: types.Content | None) -> Event:
    return Event(
        invocation_id=event.invocation_id,
        author=event.author,
        branch=event.branch,
        isolation_scope=event.isolation_scope if content else None,
        content=content,
        error_code=ABORTED_CODE,
        error_message=ABORTED_MESSAGE,
    )


def invocation_of(session: Session, event: Event) -> tuple[SessionAddress, str]:
    return SessionAddress(session.app_name, session.user_id, session.id), event.invocation_id


def events_of(session: Session, invocation_id: str | None) -> list[Event]:
    return [event for event in session.events if event.invocation_id == invocation_id]


def _answered(events: list[Event]) -> set[str | None]:
    return {response.id for event in events for response in event.get_function_responses()}
