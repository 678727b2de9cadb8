"""This module says which parts of a `UIMessage` each item of a turn is.

History is these parts as they are, and a stream is the chunks that build them.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .... import File, RunRecord, Text, ToolReport, UserMessage
from .._chat import describe, message_id_of
from .._media import Part, link_of, url_of
from .._questions import about, in_words
from .._stream import Json
from .._turn import Asked, Call, Item, Reply, Turn


def messages_of(turn: Turn, record: RunRecord) -> Iterator[Json]:
    if turn.opening is not None:
        parts = user_parts(turn.opening.parts)
        yield {"id": message_id_of(turn.run_id), "role": "user", "parts": parts}
    parts = []
    for step in turn.steps:
        parts += [{"type": "step-start"}, *(part for item in step for part in _parts_of(item))]
    metadata = describe(turn, record)
    yield {"id": turn.run_id, "role": "assistant", "metadata": metadata, "parts": parts}


def _parts_of(item: Item) -> Iterator[Json]:
    if not isinstance(item, Reply):
        yield from other_parts(item)
        return
    shared = {"state": "done", "providerMetadata": origin_of(item)}
    if item.reasoning:
        yield {"type": "reasoning", "text": item.reasoning, **shared}
    if item.text:
        yield {"type": "text", "text": item.text, **shared}
    yield from sources_of(item)
    for call in item.calls.values():
        yield tool_part(call)
        yield from files_of(call)


def user_parts(parts: Sequence[Part]) -> list[Json]:
    return [{"type": "text", "text": p.text} if isinstance(p, Text) else _file(p) for p in parts]


def origin_of(reply: Reply) -> Json:
    return {"trioagent": {"agent": reply.author}}


def sources_of(reply: Reply) -> Iterator[Json]:
    for index, citation in enumerate(reply.message.citations if reply.message else ()):
        place = {"quote": citation.quote, "start": citation.start, "end": citation.end}
        part = {"sourceId": f"{reply.id}-{index}", "providerMetadata": {"trioagent": place}}
        if url := link_of(citation):
            yield {"type": "source-url", "url": url, "title": citation.title or url, **part}
        else:
            title = citation.title or "Untitled"
            yield {"type": "source-document", "mediaType": "text/plain", "title": title, **part}


def tool_part(call: Call) -> Json:
    """Return the part of a call whose arguments are whole."""
    part: Json = {
        "type": f"tool-{call.name}",
        "toolCallId": call.id,
        "state": "input-available",
        "input": call.args,
        # Otherwise the client would take the call for one that it has to make.
        "providerExecuted": not (call.asked and call.asked.is_open and call.asked.is_for_result),
    }
    if confirmation := call.confirmation:
        part["input"] = about(confirmation)["args"]
        if confirmation.is_open or confirmation.answer:
            part["approval"] = _approval(confirmation)
        if confirmation.is_open:
            return part | {"state": "approval-requested"}
        if confirmation.is_declined:
            return part | {"state": "output-denied"}
    if call.result is not None and call.result.error_code is not None:
        return part | {"state": "output-error", "errorText": str(call.result.value)}
    if call.result is not None:
        return part | {"state": "output-available", "output": call.result.value}
    if call.update is not None:
        return part | _output(call.update.value) | {"preliminary": True}
    return part


def files_of(call: Call) -> list[Json]:
    return _files(call.result.parts if call.result else ())


def other_parts(item: Asked | ToolReport | UserMessage) -> Iterator[Json]:
    match item:
        case UserMessage():
            key = f"{item.run_id}-steer-{item.seq}"
            yield {"type": "steering-message", "id": key, "parts": user_parts(item.parts)}
        case ToolReport():
            data = {
                "toolCallId": item.call_id,
                "status": item.status,
                "updates": item.updates,
                "output": item.value,
                "errorCode": item.error_code,
            }
            yield {"type": "data-report", "id": f"report-{item.seq}", "data": data}
            yield from _files(item.parts)
        case Asked() if item.question.kind != "confirm":
            data = about(item) | {"id": item.key, "open": item.is_open}
            yield {"type": "data-question", "id": item.key, "data": data}
        case Asked(call=None):
            yield _nested_approval(item)


def _nested_approval(asked: Asked) -> Json:
    """Return a part for a call of a nested run, so that what is approved is what is shown.

    Its result goes to that run, and so the part ends with the answer.
    """
    part: Json = {
        "type": "dynamic-tool",
        "toolName": asked.question.tool,
        "toolCallId": asked.key,
        "input": about(asked)["args"],
        "providerExecuted": True,
    }
    if not (asked.is_open or asked.answer):
        return part | {"state": "output-error", "errorText": "The question is no longer open."}
    part["approval"] = _approval(asked)
    if asked.is_open:
        return part | {"state": "approval-requested"}
    return part | ({"state": "output-denied"} if asked.is_declined else _output({"approved": True}))


def _approval(asked: Asked) -> Json:
    approval: Json = {"id": asked.key, "requestReason": in_words(asked)}
    if asked.answer is not None:
        approval["approved"] = not asked.is_declined
        if asked.answer.declined:
            approval["reason"] = asked.answer.declined
    return approval


def _output(value: Any) -> Json:
    return {"state": "output-available", "output": value}


def _files(parts: Iterable[Part]) -> list[Json]:
    """Return the parts for a result's files, with no names, because a file's chunk has none."""
    files = [_file(part) for part in parts if not isinstance(part, Text)]
    return [{key: each[key] for key in ("type", "mediaType", "url")} for each in files]


def _file(part: Part) -> Json:
    assert not isinstance(part, Text)
    name = {"filename": part.name} if isinstance(part, File) else {}
    return {"type": "file", "mediaType": part.media_type, "url": url_of(part), **name}
