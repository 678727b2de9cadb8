"""This module puts a reply together from the bytes of a response. It does no I/O."""

import json
from collections.abc import Callable
from typing import Any

from ...records._events import Usage
from ...records._limits import MAX_MESSAGE_SIZE, MIB
from ...records._parts import ModelPart, Reasoning, Text
from ...records._request import ModelReply
from ...records._values import to_text
from ._calls import Calls, field
from ._failures import TRY_LATER, UNLIMITED_RETRIES, Failure, error_in_reply, not_a_reply, too_much
from ._framing import EventParser

_THOUGHT_FIELDS = ("reasoning_content", "reasoning")
REASONING_FIELDS = frozenset({*_THOUGHT_FIELDS, "reasoning_details"})

# `json.loads` spends a third of its time on the blanks around an event.
_decode = json.JSONDecoder().raw_decode


class Reply:
    """A reply so far. Its methods raise `Failure`."""

    def __init__(self, origin: str, emit: Callable[[Text | Reasoning], None]) -> None:
        self.events = 0
        self.shown = False
        self.finish_reason = ""
        self.done = False
        self._size = 0
        self._origin = origin
        self._emit = emit
        self._parser = EventParser()
        self._pieces: dict[type[Text | Reasoning], list[str]] = {Text: [], Reasoning: []}
        self._reasoning_fields: set[str] = set()
        self._details: list[dict[str, Any]] = []
        self._calls = Calls()
        self._usage = Usage()

    @property
    def complete(self) -> bool:
        return self.done or bool(self.finish_reason)

    def feed(self, data: bytes) -> bool:
        """Take more bytes, and return whether they took the reply any further."""
        if self.done:
            return False
        had_finished, size = self.finish_reason, self._size
        for event in (events := self._parser.feed(data)):
            self._add_event(event)
        # Some servers put a finish reason after each of several calls.
        return (self.done or self._size > size) if had_finished else bool(events)

    def end(self) -> ModelReply:
        """Return the whole reply, now that the response has no more bytes."""
        if (last := self._parser.end()) == "[DONE]" or _parse(last):
            self._add_event(last)
        # A server can send one JSON body in place of a stream, or a bare error in the middle.
        if not self.complete and (body := self._parser.other):
            if chunk := _parse(body):
                self._add_chunk(chunk)
            if not self.events:
                if not (chunk and chunk.get("choices")):
                    raise not_a_reply(body)
                self.done = True
        if not self.complete:
            raise Failure("cut its reply off", TRY_LATER, retries=UNLIMITED_RETRIES)
        return ModelReply(self._parts(), usage=self._usage)

    def _add_event(self, event: str) -> None:
        if self.done:
            return
        self.events += 1
        if event == "[DONE]":
            self.done = True
        elif (chunk := _parse(event)) is not None:
            self._add_chunk(chunk)
        elif event != "null":
            raise not_a_reply(event)

    def _add_chunk(self, chunk: dict[str, Any]) -> None:
        if chunk.get("error") or "error" in (chunk.get("object"), chunk.get("type")):
            raise error_in_reply(chunk.get("error") or chunk)
        if "usage" in chunk and (usage := field(chunk, "usage", dict)):
            self._usage = Usage(
                input_tokens=_count(usage, "prompt_tokens"),
                output_tokens=_count(usage, "completion_tokens"),
            )
        for choice in field(chunk, "choices", list) or ():
            if isinstance(choice, dict):
                self._add_choice(choice)
                break

    def _add_choice(self, choice: dict[str, Any]) -> None:
        delta = field(choice, "delta", dict) or field(choice, "message", dict) or {}
        if not REASONING_FIELDS.isdisjoint(delta):
            self._add_reasoning(delta)
        if isinstance(content := delta.get("content"), str):
            self._show(Text, content)
        elif content:
            self._add_content(_objects(delta, "content"))
        if "refusal" in delta:
            self._show(Text, field(delta, "refusal", str))
        if "tool_calls" in delta:
            for fragment in _objects(delta, "tool_calls"):
                self._grow(self._calls.add(fragment))
        self.finish_reason = field(choice, "finish_reason", str) or self.finish_reason
        if choice.get("error") or self.finish_reason == "error":
            raise error_in_reply(choice.get("error") or "")

    def _add_reasoning(self, delta: dict[str, Any]) -> None:
        # Some servers send the same thought under several names.
        thought = ""
        for name in _THOUGHT_FIELDS:
            if isinstance(text := delta.get(name), str):
                self._reasoning_fields.add(name)
                thought = thought or text
        if details := _objects(delta, "reasoning_details"):
            self._grow(len(json.dumps(details)))
            self._details += details
            thought = thought or "".join([detail.get(_text_key(detail), "") for detail in details])
        self._show(Reasoning, thought)

    def _add_content(self, parts: list[dict[str, Any]]) -> None:
        for part in parts:
            if part.get("type") == "thinking":
                self._show(Reasoning, field(part, "thinking", str))
                for inner in _objects(part, "thinking"):
                    self._show(Reasoning, field(inner, "text", str))
            else:
                self._show(Text, field(part, "text", str))

    def _show(self, kind: type[Text | Reasoning], text: str | None) -> None:
        if text:
            self._grow(len(text))
            self._pieces[kind].append(text)
            self.shown = True
            self._emit(kind(text))

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > MAX_MESSAGE_SIZE:
            raise too_much(f"{MAX_MESSAGE_SIZE // MIB} MiB in one reply")

    def _parts(self) -> list[ModelPart]:
        text, thought = (to_text("".join(self._pieces[kind])) for kind in (Text, Reasoning))
        calls = self._calls.finish(self._origin, out_of_tokens=self.finish_reason == "length")
        if not (text or calls):
            if self.finish_reason == "length":
                raise Failure(
                    "ran out of tokens before it answered",
                    "raise max_tokens in extra_body, or shorten the conversation",
                )
            if self.finish_reason == "content_filter":
                raise Failure("withheld the reply by its content filter", "reword the message")

        parts: list[ModelPart] = []
        # An empty thought is kept beside calls, because DeepSeek wants even that one back.
        if thought or self._details or (calls and self._reasoning_fields):
            extra: dict[str, Any] = {
                "origin": self._origin,
                "fields": sorted(self._reasoning_fields),
            }
            if self._details:
                extra["details"] = _join_details(self._details)
            parts.append(Reasoning(thought, extra=extra))
        if text:
            parts.append(Text(text))
        return [*parts, *calls]


def _join_details(fragments: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Join streamed `reasoning_details` into blocks, since a signature covers a whole block."""
    blocks: list[tuple[dict[str, Any], list[str]]] = []
    for fragment in fragments:
        if not (blocks and _continues(blocks[-1][0], fragment)):
            blocks.append((dict(fragment), []))
        block, texts = blocks[-1]
        block.update({key: value for key, value in fragment.items() if value})
        texts.append(fragment.get(_text_key(fragment), ""))
    return [
        block | {key: "".join(texts)} if (key := _text_key(block)) else block
        for block, texts in blocks
    ]


def _continues(block: dict[str, Any], fragment: dict[str, Any]) -> bool:
    return (
        block.get("type") in ("reasoning.text", "reasoning.summary")
        and not block.get("signature")
        and all(block.get(key) == fragment.get(key) for key in ("type", "index"))
    )


def _text_key(detail: dict[str, Any]) -> str:
    return next((key for key in ("text", "summary") if isinstance(detail.get(key), str)), "")


def _count(usage: dict[str, Any], key: str) -> int | None:
    count = field(usage, key, int)
    return count if count is not None and 0 <= count < 2**32 else None


def _objects(container: dict[str, Any], key: str) -> list[dict[str, Any]]:
    return [item for item in field(container, key, list) or () if isinstance(item, dict)]


def _parse(text: str) -> dict[str, Any] | None:
    try:
        value, end = _decode(text := text.strip())
    except (ValueError, RecursionError):
        return None
    if end < len(text):
        return None
    if isinstance(value, list) and len(value) == 1:  # Gemini wraps its errors in a list.
        [value] = value
    return value if isinstance(value, dict) else None
