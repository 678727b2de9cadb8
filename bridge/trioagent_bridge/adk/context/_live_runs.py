"""This module says how the run of a live session differs in the store. It does no I/O.

All of this is part of the store format. A live run is known by the prefix of its id, because the id
is stored before anything else. If the session ends while a call has no result, the call gets one
afterwards, in a **seal**. That is an event whose id is the id of the call's event, followed by
`-sealed`.
"""

import secrets
from collections.abc import Callable, Iterable

from google.adk.events.event import Event
from google.genai import types

_PREFIX = "run_live_"
# Every run needs a first message, so a live run is given this one. ADK is never shown it.
LIVE_MESSAGE = types.Content(role="user", parts=[types.Part(text="(A live session begins.)")])
SEAL_SUFFIX = "-sealed"
# The model is answered with this as a streaming tool begins. Live models know it from ADK.
STILL_RUNNING = {"status": "The function is running asynchronously and the results are pending."}


def new_live_run_id() -> str:
    return _PREFIX + secrets.token_hex(10)


def is_live_run(run_id: str) -> bool:
    return run_id.startswith(_PREFIX)


def is_a_result(response: types.FunctionResponse) -> bool:
    return response.response != STILL_RUNNING


def is_a_seal(event: Event) -> bool:
    return event.id.endswith(SEAL_SUFFIX)


def moved_to_their_calls(events: Iterable[Event], is_moved: Callable[[Event], bool]) -> list[Event]:
    """Return the events, with each one that `is_moved` just after the last event about its calls.

    If a history ends with a response, ADK drops everything that has happened since its call, and
    goes back to the agent that made that call. In a live session that could drop other calls, and
    much of the conversation.
    """
    placed: list[Event] = []
    for event in events:
        at = len(placed)
        if is_moved(event):
            ids = _call_ids(event)
            at = next((n for n in range(at, 0, -1) if ids & _call_ids(placed[n - 1])), at)
        if at < len(placed):
            event = event.model_copy(update={"timestamp": placed[at - 1].timestamp})
        placed.insert(at, event)
    return placed


def _call_ids(event: Event) -> set[str | None]:
    calls, responses = event.get_function_calls(), event.get_function_responses()
    return {call.id for call in calls} | {response.id for response in responses}
