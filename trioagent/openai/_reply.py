"""This module judges a response that has ended: how it did, and what it has cost."""

import re
from collections.abc import Callable

import attrs

from ..models.wire._endings import read_ending
from ..models.wire._failures import Failure, error_in_reply
from ..models.wire._fields import field
from ..models.wire._forms import Json
from ..models.wire._server import Server
from ..models.wire._usage import to_usage
from ..records._errors import ContextOverflow, ModelError
from ..records._events import Finish, Usage
from ..records._parts import ToolCall
from ..records._request import ModelReply
from ._output import Output
from ._stream import Stream
from ._tools import awaits_client

_FILTERED = "content_?filter|policy|invalid_prompt"
# These of the server's tools do more than look something up.
_MAKING = ("code_interpreter_call", "image_generation_call", "mcp_call", "shell_call")


def to_reply(
    stream: Stream, server: Server, origin: str, *, limit: object, has_media: Callable[[], bool]
) -> ModelReply:
    """Return the reply of a whole stream, or raise `Failure`. `limit` is its most output tokens."""
    response, items = stream.response or {}, stream.output()
    usage = _usage(field(response, "usage", dict) or {})
    if response.get("error") or response.get("status") == "failed":
        error = response.get("error") or "the response failed"
        failure = error_in_reply(error, server, has_media=has_media())
        finish, detail = _failed(failure, stream, usage)
    elif waiting := next(filter(awaits_client, items), None):
        finish = "error"
        detail = (
            f"it sent a {waiting.get('type')}, which nothing here can answer: use only "
            "server_tools that the server runs by itself, with no approval"
        )
    else:
        finish, detail = _ending(
            response, at_limit=limit is not None and usage.output_tokens == limit
        )

    output = Output(items, origin, is_typed=stream.is_typed, is_cut=finish == "length")
    if finish == "stop" and any(isinstance(part, ToolCall) for part in output.parts):
        finish = "tool_calls"
    elif finish == "stop" and output.has_refusal:
        finish = "refusal"
    ids = iter(stream.call_ids())
    return ModelReply(
        [attrs.evolve(p, id=next(ids, "")) if type(p) is ToolCall else p for p in output.parts],
        usage=usage,
        model=field(response, "model", str) or None,
        finish=finish,
        finish_detail=server.quote(detail),
        citations=output.citations,
        has_server_output=finish == "stop" and any(item.get("type") in _MAKING for item in items),
    )


def _failed(failure: Failure, stream: Stream, usage: Usage) -> tuple[Finish, str]:
    """Return how a failed response ends, or raise if it can be mended or has nothing to keep."""
    can_be_mended = failure.retries or failure.kind is not ModelError
    if not stream.is_unrepeatable and (can_be_mended or not usage.tokens):
        raise failure
    if failure.kind is ContextOverflow:
        return "context_overflow", failure.detail
    is_filtered = re.search(_FILTERED, " ".join(failure.complaint.labels))
    return "content_filter" if is_filtered else "error", failure.detail


def _ending(response: Json, *, at_limit: bool) -> tuple[Finish, str]:
    status = field(response, "status", str) or "completed"
    reason = field(field(response, "incomplete_details", dict) or {}, "reason", str)
    if status in ("completed", "complete") and not reason:
        # llama.cpp calls a reply completed that its token limit has cut.
        return "length" if at_limit else "stop", ""
    ending = read_ending({"finish_reason": reason})
    if ending is not None and ending.finish != "stop":
        return ending
    if at_limit:
        return "length", ""
    return "error", f"the response is {status}" + (f": {reason}" if reason else "")


def _usage(usage: Json) -> Usage:
    """Read the counts, which servers add up in the same ways as on Chat Completions."""
    renamed = {
        name.replace("input_tokens", "prompt_tokens").replace("output_", "completion_"): count
        for name, count in usage.items()
        if name.startswith(("input_tokens", "output_tokens"))
    }
    return to_usage(usage | renamed)
