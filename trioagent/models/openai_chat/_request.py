"""This module turns a history into JSON that even strict servers accept. It does no I/O."""

from collections.abc import Collection, Sequence
from typing import Any

from ..._schemas import portable_schema
from ...records._events import ModelMessage, ToolResult, UserMessage
from ...records._parts import File, Reasoning, Text, ToolCall, UserPart
from ...records._request import ModelRequest, ToolSpec
from ..wire._content import Encoded, Item, strict_json
from ..wire._conversions import Told, converted_tools, converter_of
from ..wire._forms import (
    NO_REPLY,
    Json,
    file_text,
    is_picture,
    is_text,
    result_parts,
    result_text,
    url_of,
    wire_id,
    wire_name,
)
from ..wire._think_tags import CLOSE, OPEN

# A tool's message holds only text, so its media follows as the user's. Strict servers want the
# model to have spoken in between.
_WANTS_MEDIA = "(I will go on once I have what the tools have attached.)"
# The format of any other audio is named by its media type's second half.
_AUDIO_FORMATS = {"mpeg": "mp3", "mpeg3": "mp3", "wave": "wav", "vnd.wave": "wav", "mp4": "m4a"}


def to_body(request: ModelRequest, origin: str) -> Json:
    """Return `messages` and `tools`. Only what came from `origin` is sent back to it."""
    with converter_of(request, _Messages, origin, {tool.name for tool in request.tools}) as so_far:
        messages = so_far.to_send()
    if request.instruction:
        messages.insert(0, {"role": "system", "content": request.instruction})
    body: Json = {"messages": messages}
    if request.tools:
        body["tools"] = converted_tools(request.tools, _functions)
    return body


def _functions(tools: Sequence[ToolSpec]) -> list[Item]:
    return [
        Item(
            type="function",
            function={
                "name": tool.name,
                "description": tool.description,
                "parameters": portable_schema(tool.parameters),
            },
        )
        for tool in tools
    ]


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
        json_schema = {"name": "answer", "schema": portable_schema(schema)}
        body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    return {key: value for key, value in body.items() if value is not None} | dict(
        settings.extra_body
    )


class _Messages:
    """A conversation so far. Only its last message can still change."""

    def __init__(self, origin: str, tools: Collection[str]) -> None:
        self._origin, self._tools = origin, tools
        self._messages: list[Json] = []
        self._taken: set[str] = set()
        self._wire_ids: dict[str, str] = {}
        # The media of the latest results.
        self._attached: list[Json] = []
        # The messages in the form in which they are sent, as far as `to_send` has made that.
        self._items: list[Item] = []
        # Whether the server has sent `reasoning_content`. It then wants that field beside all
        # calls, whichever model made them.
        self._thinks = False

    def add(self, events: Sequence[Told]) -> None:
        for event in events:
            if isinstance(event, ToolResult):
                self._add_result(event)
                continue
            if self._attached:
                self._messages += _after_results(self._attached)
                self._attached = []
            if isinstance(event, UserMessage):
                self._add_user(event)
            else:
                self._add_reply(event)

    def to_send(self) -> list[Json]:
        self._items += map(self._to_item, self._messages[len(self._items) :])
        last = _after_results(self._attached) if self._attached else ()
        return [*self._items, *map(self._to_item, last)]

    def _to_item(self, message: Json) -> Item:
        item = Item(message)
        if item["role"] == "user":
            item["content"] = _simplest(list(item["content"]))
        elif self._thinks and "tool_calls" in item:
            item.setdefault("reasoning_content", "")
        return item

    def _ends_with(self, role: str) -> bool:
        return bool(self._messages) and self._messages[-1]["role"] == role

    def _take_back(self) -> Any:
        """Remove the last message, and return its content."""
        message = self._messages.pop()
        del self._items[len(self._messages) :]
        return message["content"]

    def _add_user(self, event: UserMessage) -> None:
        if self._ends_with("tool"):
            self._messages.append({"role": "assistant", "content": NO_REPLY})
        content = self._take_back() if self._ends_with("user") else []
        content.extend(map(_user_part, event.parts))
        self._messages.append({"role": "user", "content": content})

    def _add_result(self, event: ToolResult) -> None:
        id = self._wire_ids.get(event.call_id, event.call_id)
        parts = result_parts(event) if event.parts else [Text(result_text(event))]
        text = "\n".join([part.text for part in parts if isinstance(part, Text)])
        self._messages.append({"role": "tool", "tool_call_id": id, "content": text})
        if media := [part for part in parts if not isinstance(part, Text)]:
            whose = f"[The tool {event.name} has attached this to call {id}, as data:]"
            self._attached += map(_user_part, [Text(whose), *media])

    def _add_reply(self, event: ModelMessage) -> None:
        text, calls, origin = event.text, event.calls, self._origin
        text = text if text.strip() else ""
        if not (text or calls):
            return
        if calls:
            text = _tagged_thought(event, origin) + text
        if self._ends_with("assistant"):
            text = "\n\n".join(filter(None, [self._take_back(), text]))
        message = {"role": "assistant", "content": text or None, **_reasoning(event, origin)}
        for call in calls:
            self._wire_ids[call.id] = id = wire_id(call, origin, self._taken)
            self._taken.add(id)
            message.setdefault("tool_calls", []).append(_call(call, id, origin, self._tools))
        if "reasoning_content" in message and not self._thinks:
            self._thinks, self._items = True, []
        self._messages.append(message)


def _after_results(attached: list[Json]) -> list[Json]:
    return [{"role": "assistant", "content": _WANTS_MEDIA}, {"role": "user", "content": attached}]


def _user_part(part: UserPart) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if not isinstance(part, File) or is_picture(part):
        return {"type": "image_url", "image_url": {"url": url_of(part)}}
    if is_text(part):
        return {"type": "text", "text": file_text(part)}
    kind, _, subtype = part.media_type.partition(";")[0].strip().lower().partition("/")
    if kind == "audio":
        subtype = subtype.removeprefix("x-")
        audio = {"data": Encoded(part), "format": _AUDIO_FORMATS.get(subtype, subtype)}
        return {"type": "input_audio", "input_audio": audio}
    return {"type": "file", "file": {"filename": part.name, "file_data": url_of(part)}}


def _simplest(parts: Sequence[Json]) -> str | Sequence[Json]:
    """Join parts that are all text, because servers of text-only models refuse a list."""
    if all(part["type"] == "text" for part in parts):
        return "\n\n".join([part["text"] for part in parts])
    return parts


def _tagged_thought(message: ModelMessage, origin: str) -> str:
    """Return the thinking that came in tags. Such a model reads it again to go on after a call."""
    for part in message.parts:
        if isinstance(part, Reasoning) and part.extra.get("origin") == origin:
            return f"{OPEN}\n{part.text}{CLOSE}\n\n" if part.extra.get("tagged") else ""
    return ""


def _reasoning(message: ModelMessage, origin: str) -> Json:
    fields: Json = {}
    for part in message.parts:
        if isinstance(part, Reasoning) and part.extra.get("origin") == origin:
            fields |= dict.fromkeys(part.extra.get("fields", ()), part.text)
            if "details" in part.extra:
                fields["reasoning_details"] = part.extra["details"]
    return fields


def _call(call: ToolCall, id: str, origin: str, tools: Collection[str]) -> Json:
    function = {"name": wire_name(call, tools), "arguments": strict_json(call.args)}
    wire = {"id": id, "type": "function", "function": function}
    if call.extra.get("origin") == origin and "extra_content" in call.extra:
        wire["extra_content"] = call.extra["extra_content"]
    return wire
