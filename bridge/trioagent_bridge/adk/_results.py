"""This module converts the media in tools' results between ADK's forms and ours.

It does no I/O. An ADK tool puts a `Part` in its result, where one of ours puts an `Image` or a
`File`. Two of ADK's own tools give base64 in a dict instead.
"""

import base64
import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from google.adk.tools.base_tool import BaseTool
from google.genai import types

from trioagent import File, Image, Text, ToolResult

from ._content import from_user_parts, user_part, wrapped
from ._refusals import adk_classes

# This is the runtime's limit on the media of one result.
_MOST_MIB = 32


def holds_media(value: object, seen: set[int] | None = None) -> bool:
    if not isinstance(value, dict | list | tuple):
        return _as_ours(value) is not None
    if id(value) in (seen := seen or set()):
        return False
    seen.add(id(value))
    items = value.values() if isinstance(value, dict) else value
    return any(holds_media(item, seen) for item in items)


def with_our_media(value: object, to_json: Callable[[Any], Any]) -> Any:
    """Return a result in which the media is ours, and all else has been through `to_json`."""
    return _mapped(value, lambda media: media, to_json)


def with_adks_media(value: object) -> Any:
    """Return a result in which the media is ADK's. What is too large to store is only named."""
    room = _MOST_MIB * 1024 * 1024

    def convert(media: Image | File) -> object:
        nonlocal room
        if (size := len(media.data or b"")) > room:
            return left_out(
                media.media_type, f"its {size:,} bytes go over the limit of {_MOST_MIB} MiB"
            )
        room -= size
        return user_part(media)

    return _mapped(value, convert, lambda rest: rest)


def take_media(value: object) -> tuple[Any, list[Image | File]]:
    """Return a result with a word in the place of each piece of media, and those pieces."""
    taken: list[Image | File] = []

    def take(media: Image | File) -> str:
        taken.append(media)
        return f"[{media.media_type}]"

    return _mapped(value, take, lambda rest: rest), taken


def with_attached_media(value: Any, media: Iterable[object]) -> Any:
    """Return a result with media beside it, where both ADK and the runtime find that."""
    return {**wrapped(value), "attached_media": found} if (found := list(media)) else value


def stored_for_adk(result: ToolResult, to_json: Callable[[Any], Any]) -> Any:
    """Return a stored result as a tool of ADK's would have given it."""
    if result.error_code:
        return {"error": result.value}
    media = (user_part(part) for part in result.parts if not isinstance(part, Text))
    return with_attached_media(to_json(result.value), media)


def decoded(tool: BaseTool, value: Any) -> Any:
    """Return the result of an MCP tool or of computer use with a `Part` for its base64."""
    if not isinstance(value, dict):
        return value
    classes = adk_classes(tool)
    if "ComputerUseTool" in classes and "image" in value:
        return value | {"image": _from_base64(value["image"], "mimetype")}
    if "McpTool" in classes and isinstance(blocks := value.get("content"), list):
        return value | {"content": [_from_base64(block, "mimeType") for block in blocks]}
    return value


def left_out(media_type: str | None, why: str = "your server did not take it") -> str:
    """Return the words that a model is shown in the place of a piece of media."""
    return f"[Left out here, because {why}: a file ({media_type})]"


def _from_base64(block: Any, key_of_type: str) -> Any:
    """Return a block that holds base64 as a `Part`, and any other block as it is."""
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        holder = block.get("resource", block)
        data = base64.b64decode(holder["blob" if "blob" in holder else "data"])
        return types.Part.from_bytes(data=data, mime_type=holder[key_of_type])
    return block


def _as_ours(value: object) -> Image | File | None:
    if isinstance(value, types.Part) and (value.inline_data or value.file_data):
        # A link to a file that is no picture stays JSON, because a `File` has no URL.
        with contextlib.suppress(ValueError):
            [value] = from_user_parts([value])
    return value if isinstance(value, Image | File) else None


def _mapped(
    value: Any, of_media: Callable[[Image | File], object], of_rest: Callable[[Any], Any]
) -> Any:
    """Return a value with `of_media` applied to its media, and `of_rest` to all else."""
    if not holds_media(value):
        return of_rest(value)
    if (media := _as_ours(value)) is not None:
        return of_media(media)
    if isinstance(value, dict):
        return {key: _mapped(item, of_media, of_rest) for key, item in value.items()}
    return [_mapped(item, of_media, of_rest) for item in value]
