"""This module says which of AG-UI's messages each item of a turn is."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .... import Image, Text, ToolReport, UserMessage
from ...._json import to_json
from .._chat import message_id_of
from .._media import Part, link_of, url_of
from .._questions import about, in_words
from .._stream import Json
from .._turn import Asked, Call, Item, Reply, Turn

STEERING = "steering-"  # The id of a message that has steered a run begins so.


def history_of(turns: Iterable[Turn]) -> list[Json]:
    return [message for turn in turns for message in _messages_of(turn)]


def _messages_of(turn: Turn) -> Iterator[Json]:
    if turn.opening is not None:
        yield _user_message(message_id_of(turn.run_id), turn.opening)
    for item in turn.items():
        yield from messages_of(item)


def messages_of(item: Item) -> Iterator[Json]:
    match item:
        case Reply():
            yield from _reply(item)
        case UserMessage():
            yield _user_message(f"{STEERING}{item.run_id}-{item.seq}", item)
        case ToolReport():
            content = {
                "toolCallId": item.call_id,
                "status": item.status,
                "updates": item.updates,
                "output": item.value,
                "errorCode": item.error_code,
                "media": [_part(each) for each in item.parts],
            }
            key = f"{item.run_id}-report-{item.seq}"
            yield {"id": key, "role": "activity", "activityType": "report", "content": content}


def _reply(reply: Reply) -> Iterator[Json]:
    if reply.reasoning:
        yield {"id": reasoning_id(reply), "role": "reasoning", "content": reply.reasoning}
    message: Json = {"id": reply.id, "role": "assistant"}
    if reply.text:
        message |= {"name": reply.author, "content": reply.text, **citations_of(reply)}
    if reply.calls:
        message["toolCalls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": arguments_of(call)},
            }
            for call in reply.calls.values()
        ]
    if reply.text or reply.calls:
        yield message
    yield from (result_of(call) for call in reply.calls.values() if call.result is not None)


def reasoning_id(reply: Reply) -> str:
    return f"{reply.id}-reasoning"


def citations_of(reply: Reply) -> Json:
    citations = [
        {"url": link_of(c), "title": c.title, "quote": c.quote, "start": c.start, "end": c.end}
        for c in (reply.message.citations if reply.message else ())
    ]
    return {"metadata": {"citations": citations}} if citations else {}


def arguments_of(call: Call) -> str:
    """Return a call's arguments as the model has written them, if those are the ones that count."""
    try:
        if call.args is None or json.loads(call.arguments) == call.args:
            return call.arguments
    except (ValueError, RecursionError):
        pass
    return _as_text(dict(call.args or {}))


def result_of(call: Call) -> Json:
    assert call.result is not None
    text, parts = _as_text(call.result.value), call.result.parts
    message: Json = {
        "id": f"{call.id}-result",
        "role": "tool",
        "toolCallId": call.id,
        "content": _content([Text(text), *parts]),
    }
    if call.result.error_code is not None:
        message |= {"error": text, "metadata": {"errorCode": call.result.error_code}}
    return message


def interrupt_of(asked: Asked) -> Json:
    question = about(asked)
    interrupt = {
        "id": asked.key,
        "reason": "tool_call" if question["kind"] == "confirm" else "input_required",
        "message": in_words(asked),
        "toolCallId": question.pop("toolCallId"),
        "expiresAt": question.pop("expiresAt"),
        "metadata": question,
    }
    if question["kind"] == "confirm":
        interrupt["responseSchema"] = {
            "type": "object",
            "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
            "required": ["approved"],
        }
    return {name: value for name, value in interrupt.items() if value is not None}


def _user_message(message_id: str, message: UserMessage) -> Json:
    return {"id": message_id, "role": "user", "content": _content(message.parts)}


def _content(parts: Sequence[Part]) -> str | list[Json]:
    match parts:
        case [Text(text)]:
            return text
    return [_part(each) for each in parts]


def _part(part: Part) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    source: Json = {"type": "data", "value": part.data, "mimeType": part.media_type}
    if isinstance(part, Image):
        link = {} if part.url is None else {"type": "url", "value": url_of(part)}
        return {"type": "image", "source": source | link}
    kind = part.media_type.partition("/")[0]
    kind = kind if kind in ("audio", "video") else "document"
    return {"type": kind, "source": source, "metadata": {"filename": part.name}}


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(json.loads(to_json(value)), ensure_ascii=False)
