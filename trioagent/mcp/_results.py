"""This module turns an MCP tool's result into the value that a model is shown.

Servers give most things twice, as blocks of content and again as structured content. The model gets
each thing once, and binary data only as an `Image` or a `File`.
"""

import base64
import contextlib
import json
from typing import Any
from urllib.parse import unquote

import mcp_types as types

from ..records._media import split_media
from ..records._parts import File, Image
from ..records._values import to_readable

# Servers wrap a value that is no object under one of these keys.
_WRAPPERS = ["result"], ["content"]
# A shorter string may equal some binary data by chance, and costs the model little.
_SHORTEST_COPY = 64


def to_value(result: types.CallToolResult) -> Any:
    blocks = [_to_part(block) for block in result.content]
    data = result.structured_content
    if isinstance(data, dict) and list(data) in _WRAPPERS:
        [(key, inner)] = data.items()
        if _is_the_content(inner, result.content):
            data = None
        elif key == "result" and not any(_repeats(block, data) for block in blocks):
            data = inner
    if data is None:
        texts = [block for block in blocks if isinstance(block, str)]
        return "\n".join(texts) if texts == blocks else blocks
    others = _besides(data, blocks)
    if binary := {text for text in map(_base64_of, result.content) if len(text) >= _SHORTEST_COPY}:
        data = _without(data, binary)
    return {"data": data, "content": others} if others else data


def to_error_text(result: types.CallToolResult) -> str:
    value = split_media(to_value(result))[0]
    return (value if isinstance(value, str) else to_readable(value)) or "the server gave no reason"


def _is_the_content(data: Any, content: list[types.ContentBlock]) -> bool:
    """Return whether `data` is the text of the one block, or the very blocks again."""
    match content:
        case [types.TextContent(text=text)] if text == data:
            return True
    if not (content and isinstance(data, list) and all(isinstance(item, dict) for item in data)):
        return False
    return data == [block.model_dump(by_alias=True, exclude_unset=True) for block in content]


def _besides(data: Any, blocks: list[Any]) -> list[Any]:
    """Return the blocks that do more than repeat `data`: whole, an item each, or one field."""
    if isinstance(data, list) and len(data) == len(blocks) and all(map(_repeats, blocks, data)):
        return []
    fields = list(data.values()) if isinstance(data, dict) else []
    return [block for block in blocks if not (_repeats(block, data) or block in fields)]


def _repeats(block: Any, data: Any) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(block, str) and bool(block == data or json.loads(block) == data)
    return False


def _without(data: Any, binary: set[str]) -> Any:
    if isinstance(data, dict):
        return {key: _without(value, binary) for key, value in data.items()}
    if isinstance(data, list):
        return [_without(item, binary) for item in data]
    return "(in the content)" if isinstance(data, str) and data in binary else data


def _base64_of(block: types.ContentBlock) -> str:
    match block:
        case types.ImageContent() | types.AudioContent():
            return block.data
        case types.EmbeddedResource(resource=types.BlobResourceContents(blob=blob)):
            return blob
    return ""


def _to_part(block: types.ContentBlock) -> str | dict[str, Any] | Image | File:
    fields: dict[str, Any]
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _to_media(block.data, block.mime_type, block.type)
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            name = unquote(blob.uri.rpartition("/")[2]) or "file"
            return _to_media(blob.blob, blob.mime_type or "application/octet-stream", name)
        case types.EmbeddedResource(resource=resource):
            fields = resource.model_dump(include={"uri", "mime_type", "text"})
        case types.ResourceLink():
            fields = block.model_dump(include={"uri", "name", "description", "mime_type"})
    return {"type": block.type} | {key: value for key, value in fields.items() if value is not None}


def _to_media(encoded: str, media_type: str, name: str) -> str | Image | File:
    try:
        # Some servers break the lines, or leave the padding out.
        plain = "".join(encoded.split()).rstrip("=")
        data = base64.b64decode(plain + "=" * (-len(plain) % 4), validate=True)
    except ValueError:
        return f"[Left out here, because it is not valid base64: {name} ({media_type})]"
    is_image = media_type.lower().startswith("image/")
    return Image(data, media_type) if is_image else File(data, media_type, name=name)
