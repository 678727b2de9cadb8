"""This module handles a server that rejects what its own model wrote.

Groq and Gemini check a model's call themselves, and report a bad one as an error. That is the
model's mistake and not the request's. So it becomes a call that cannot run, as unreadable arguments
do, and the model is told why and tries again.
"""

import re

from ...records._conversation import uncopied
from ...records._events import ModelMessage, UserMessage
from ...records._parts import ToolCall
from ...records._request import ModelRequest
from ._failures import Failure
from ._server import Server

# The server reports no usage for a rejected call, so a budget would never stop a model that keeps
# making them.
MAX_REJECTIONS_IN_A_ROW = 3

_BAD_CALL = "tool_use_failed|malformed_(function_call|tool_use)|unexpected_tool_call"
_BAD_TEXT = "json_validate_failed|output_parse_failed"
_NAME = r"""(?:"name"\s*:\s*"|<function=|for tool |call tool ')([\w.-]{1,64})"""


def is_rejection(failure: Failure) -> bool:
    return _says(failure, f"{_BAD_CALL}|{_BAD_TEXT}")


def call_to_correct(
    failure: Failure, request: ModelRequest, server: Server, origin: str
) -> ToolCall | None:
    """Return the call that stands for a rejected one, or None if the model is not to be told."""
    if (
        not (request.tools and _says(failure, _BAD_CALL))
        or "did not call" in failure.detail
        or _rejections_in_a_row(request) >= MAX_REJECTIONS_IN_A_ROW
    ):
        return None
    named = re.search(_NAME, f"{failure.detail} {failure.complaint.generation}")
    only = request.tools[0].name if len(request.tools) == 1 else "unnamed"
    return ToolCall(
        name=named[1] if named else only,
        error=f"the server rejected the call, so nothing ran: {server.quote(failure.detail)}",
        extra={"origin": origin, "rejected": True},
    )


def _says(failure: Failure, pattern: str) -> bool:
    return bool(re.search(pattern, " ".join([*failure.complaint.labels, failure.detail.lower()])))


def _rejections_in_a_row(request: ModelRequest) -> int:
    count = 0
    for event in reversed(list(uncopied(request.messages))):
        if isinstance(event, ModelMessage) and any("rejected" in c.extra for c in event.calls):
            count += 1
        elif isinstance(event, ModelMessage | UserMessage):
            break
    return count
