"""This module turns an MCP tool's result into the value that a model is shown."""

import contextlib
import json
from typing import Any

import mcp_types as types

from ..records._values import to_readable


def to_value(result: types.CallToolResult) -> Any:
    blocks = [_describe(block) for block in result.content]
    if (data := result.structured_content) is None:
        texts = [block for block in blocks if isinstance(block, str)]
        return "\n".join(texts) if texts == blocks else blocks
    # Servers wrap a value that is no object, and give the bare one as the text.
    if isinstance(data, dict) and list(data) == ["result"] and _besides(data, blocks) == blocks:
        data = data["result"]
    others = _besides(data, blocks)
    return {"data": data, "content": others} if others else data


def to_error_text(result: types.CallToolResult) -> str:
    value = to_value(result)
    return (value if isinstance(value, str) else to_readable(value)) or "the server gave no reason"


def _besides(data: Any, blocks: list[Any]) -> list[Any]:
    """Return the blocks that do more than repeat `data`, whole or an item each."""
    if isinstance(data, list) and len(data) == len(blocks) and all(map(_repeats, blocks, data)):
        return []
    return [block for block in blocks if not _repeats(block, data)]


def _repeats(block: Any, data: Any) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(block, str) and bool(block == data or json.loads(block) == data)
    return False


def _describe(block: types.ContentBlock) -> str | dict[str, Any]:
    fields: dict[str, Any]
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            fields = {"mime_type": block.mime_type, "omitted_bytes": _size(block.data)}
        case types.ResourceLink():
            fields = block.model_dump(include={"uri", "name", "description", "mime_type"})
        case types.EmbeddedResource(resource=resource):
            fields = resource.model_dump(include={"uri", "mime_type", "text"})
            if isinstance(resource, types.BlobResourceContents):
                fields["omitted_bytes"] = _size(resource.blob)
    return {"type": block.type} | {key: value for key, value in fields.items() if value is not None}


def _size(base64: str) -> int:
    return len(base64.rstrip("=")) * 3 // 4
