"""This module gives a result to each call that a live session has left without one in its history.

That is a call that was cut off, one that ended just before a stop or a kill, and every streaming
call, whose first response says only that it is running. It does no I/O.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence

from google.adk.events.event import Event
from google.genai import types

from trioagent import ToolResult

from .._content import wrapped
from ..context._live_runs import SEAL_SUFFIX, is_a_result
from ..context._notes import to_json

_NEVER_MADE = {"error": "The live session ended before this call was made, so it had no effect."}


def seals_for(events: Sequence[Event], results: Mapping[str, ToolResult]) -> Iterator[Event]:
    """Yield the seals for a session's events. All of its calls that were made have `results`."""
    responses = (response for event in events for response in event.get_function_responses())
    answers = collections.Counter(response.id for response in responses if is_a_result(response))
    uses = collections.Counter[str | None]()
    for event in events:
        parts = []
        for call in event.get_function_calls():
            uses[call.id] += 1
            # The run has put a number after an id that the model has used before.
            result = results.get(
                f"{call.id}.{uses[call.id]}" if uses[call.id] > 1 else f"{call.id}"
            )
            is_the_clients = call.id in (event.long_running_tool_ids or ())
            if uses[call.id] <= answers[call.id] or (
                is_the_clients and result is not None and not result.error_code
            ):
                continue
            given = types.FunctionResponse(id=call.id, name=call.name, response=_response(result))
            parts.append(types.Part(function_response=given))
        if parts:
            yield Event(
                id=event.id + SEAL_SUFFIX,
                invocation_id=event.invocation_id,
                author=event.author,
                branch=event.branch,
                isolation_scope=event.isolation_scope,
                content=types.Content(role="user", parts=parts),
            )


def _response(result: ToolResult | None) -> dict[str, object]:
    if result is None:
        return dict(_NEVER_MADE)
    return {"error": result.value} if result.error_code else wrapped(to_json(result.value))
