"""This module has the conversions of a history that all models need, for strict servers' sake."""

import hashlib
import re
from collections.abc import Collection
from typing import Any

from ...records._conversation import uncopied
from ...records._events import ToolResult, UserMessage
from ...records._media import in_reading_order
from ...records._parts import File, Image, Media, Text, ToolCall, UserPart
from ...records._request import ModelRequest
from ...records._transcript import as_told_to
from ...records._values import to_readable
from ._content import Encoded

# This stands between a tool's result and the user's next message, where a stop left no reply.
NO_REPLY = "(No reply was given.)"

Json = dict[str, Any]


def wire_id(call: ToolCall, origin: str, taken: Collection[str]) -> str:
    """Return an id that is not `taken`, and is the same in every later request.

    It is the server's own, from `extra["id"]`, if the call came from `origin`.
    """
    chosen: str = call.extra.get("id", "") if call.extra.get("origin") == origin else ""
    attempt = 0
    while not chosen or chosen in taken:
        # Nine letters and digits is the one form that every server takes.
        chosen = hashlib.sha256(f"{call.id!a} {attempt}".encode()).hexdigest()[:9]
        attempt += 1
    return chosen


def wire_name(call: ToolCall, tools: Collection[str]) -> str:
    """Return a call's name in a form that servers accept.

    A model can make up a name that its own server would refuse in the next request.
    """
    if call.name in tools:
        return call.name
    return re.sub(r"[^a-zA-Z0-9_-]", "_", call.name)[:64] or "unnamed"


def result_text(result: ToolResult) -> str:
    value = result.value
    if result.error_code:
        value = {"error": value, "error_code": result.error_code}
    # Some servers refuse empty content, so an empty string goes in its quotes.
    return value if isinstance(value, str) and value else to_readable(value)


def result_parts(result: ToolResult) -> list[UserPart]:
    """Return a result that has parts as text and media. Text files are among the text."""
    value = result_text(result) if result.error_code else result.value
    parts = in_reading_order(value, result.parts)
    return [Text(file_text(p)) if isinstance(p, File) and is_text(p) else p for p in parts]


def is_picture(part: Media) -> bool:
    return isinstance(part, Image) or part.media_type.startswith("image/")


def is_text(file: File) -> bool:
    """Whether a file goes as `file_text`. Servers take few kinds of file, and all take text."""
    return file.media_type.startswith(("text/", "application/json"))


def file_text(file: File) -> str:
    return f"{file.name}:\n{file.data.decode(errors='replace')}"


def url_of(part: Media) -> Encoded:
    """Return the URL that an image was given by, or else a data URL."""
    return Encoded(part, "" if part.data is None else f"data:{part.media_type};base64,")


def has_media(request: ModelRequest) -> bool:
    """Whether a request has a picture, audio, or a file that does not go as text."""
    return any(
        not (isinstance(part, Text) or (isinstance(part, File) and is_text(part)))
        for event in as_told_to(request.agent, uncopied(request.messages))
        if isinstance(event, UserMessage | ToolResult)
        for part in event.parts
    )


def token_count(value: object) -> int | None:
    """Return a count that a server has reported, if it is a possible one."""
    return value if type(value) is int and 0 <= value < 2**32 else None
