"""This module turns a history into JSON that even strict servers accept. It does no I/O."""

import base64
import hashlib
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from ...records._conversation import uncopied
from ...records._events import ModelMessage, ToolResult, UserMessage
from ...records._parts import File, Image, Reasoning, Text, ToolCall, UserPart
from ...records._request import ModelRequest
from ...records._transcript import as_told_to
from ...records._values import to_readable

# This stands between a tool's result and the user's next message, where a stop left no reply.
NO_REPLY = "(No reply was given.)"

Json = dict[str, Any]

_dumps_finite = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=dict).encode


def to_body(request: ModelRequest, origin: str) -> Json:
    """Return `messages` and `tools`. Only what came from `origin` is sent back to it."""
    body: Json = {"messages": _messages(request, origin)}
    if request.tools:
        body["tools"] = [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters,
                },
            }
            for tool in request.tools
        ]
    return body


def to_settings(request: ModelRequest, origin: str) -> Json:
    settings, choice = request.settings, request.settings.tool_choice
    # OpenAI's newer models refuse the old name, and many other servers do not know the new one.
    limit = "max_completion_tokens" if "api.openai.com" in origin else "max_tokens"
    body: Json = {
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        limit: settings.max_tokens,
    }
    if request.tools and choice is not None:
        named = {"type": "function", "function": {"name": choice}}
        body["tool_choice"] = choice if choice in ("auto", "none", "required") else named
    # Beside tools, a server that forces the format leaves the model no way to call them.
    schema = request.output_schema
    if schema is not None and schema.get("type") == "object" and not request.tools:
        json_schema = {"name": "answer", "schema": schema}
        body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    return {key: value for key, value in body.items() if value is not None} | dict(
        settings.extra_body
    )


def encode(body: Json, without: Collection[str]) -> bytes:
    """Return the bytes to send, less the fields of the body or its messages named in `without`."""

    def strip(fields: Json) -> Json:
        return {key: value for key, value in fields.items() if key not in without}

    if without:
        body = strip(body) | {"messages": [strip(message) for message in body["messages"]]}
    text = _strict_json(body)
    try:
        return text.encode()
    except UnicodeEncodeError:  # Most servers refuse a lone surrogate, even as an escape.
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace").encode()


def _strict_json(value: object) -> str:
    """Write JSON in which NaN and the infinities are null."""
    try:
        return _dumps_finite(value)
    except ValueError:
        finite = json.loads(json.dumps(value, default=dict), parse_constant=lambda _: None)
        return to_readable(finite)


def _messages(request: ModelRequest, origin: str) -> list[Json]:
    messages: list[Json] = []
    if request.instruction:
        messages.append({"role": "system", "content": request.instruction})
    tools = {tool.name for tool in request.tools}
    taken: set[str] = set()
    wire_ids: dict[str, str] = {}

    for event in as_told_to(request.agent, uncopied(request.messages)):
        previous = messages[-1]["role"] if messages else None
        if isinstance(event, UserMessage):
            if previous == "tool":
                messages.append({"role": "assistant", "content": NO_REPLY})
            if previous != "user":
                messages.append({"role": "user", "content": []})
            messages[-1]["content"] += map(_user_part, event.parts)
        elif isinstance(event, ToolResult):
            wire_id = wire_ids.get(event.call_id, event.call_id)
            messages.append({"role": "tool", "tool_call_id": wire_id, "content": _result(event)})
        else:
            text, calls = event.text, event.calls
            text = text if text.strip() else ""
            if not (text or calls):
                continue
            if previous == "assistant":
                text = "\n\n".join(filter(None, [messages.pop()["content"], text]))
            message = {"role": "assistant", "content": text or None, **_reasoning(event, origin)}
            for call in calls:
                wire_ids[call.id] = wire_id = _wire_id(call, origin, taken)
                taken.add(wire_id)
                message.setdefault("tool_calls", []).append(_call(call, wire_id, origin, tools))
            messages.append(message)

    # A server that sends this field wants it beside all calls, whichever model made them.
    thinks = any("reasoning_content" in message for message in messages)
    for message in messages:
        if message["role"] == "user":
            message["content"] = _simplest(message["content"])
        elif thinks and "tool_calls" in message:
            message.setdefault("reasoning_content", "")
    return messages


def _user_part(part: UserPart) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url or _data_url(part)}}
    # Servers that take files at all take only PDFs, and every model can read text.
    if part.media_type.startswith(("text/", "application/json")):
        return {"type": "text", "text": f"{part.name}:\n{part.data.decode(errors='replace')}"}
    return {"type": "file", "file": {"filename": part.name, "file_data": _data_url(part)}}


def _data_url(part: Image | File) -> str:
    return f"data:{part.media_type};base64,{base64.b64encode(part.data or b'').decode()}"


def _simplest(parts: Sequence[Json]) -> str | Sequence[Json]:
    """Join parts that are all text, because servers of text-only models refuse a list."""
    if all(part["type"] == "text" for part in parts):
        return "\n\n".join([part["text"] for part in parts])
    return parts


def _result(result: ToolResult) -> str:
    value = result.value
    if result.error_code:
        value = {"error": value, "error_code": result.error_code}
    # Some servers refuse empty content, so an empty string goes in its quotes.
    return value if isinstance(value, str) and value else to_readable(value)


def _reasoning(message: ModelMessage, origin: str) -> Json:
    fields: Json = {}
    for part in message.parts:
        if isinstance(part, Reasoning) and part.extra.get("origin") == origin:
            fields |= dict.fromkeys(part.extra.get("fields", ()), part.text)
            if "details" in part.extra:
                fields["reasoning_details"] = part.extra["details"]
    return fields


def _call(call: ToolCall, wire_id: str, origin: str, tools: Collection[str]) -> Json:
    name = call.name
    if name not in tools:  # A model can make up a name that its own server refuses to read back.
        name = re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64] or "unnamed"
    function = {"name": name, "arguments": _strict_json(call.args)}
    wire = {"id": wire_id, "type": "function", "function": function}
    if call.extra.get("origin") == origin and "extra_content" in call.extra:
        wire["extra_content"] = call.extra["extra_content"]
    return wire


def _wire_id(call: ToolCall, origin: str, taken: Collection[str]) -> str:
    """Return an id that is unique in the request, and the same in every later one."""
    wire_id: str = call.extra.get("id", "") if call.extra.get("origin") == origin else ""
    attempt = 0
    while not wire_id or wire_id in taken:
        # Nine letters and digits is the one form that every server takes.
        wire_id = hashlib.sha256(f"{call.id!a} {attempt}".encode()).hexdigest()[:9]
        attempt += 1
    return wire_id
