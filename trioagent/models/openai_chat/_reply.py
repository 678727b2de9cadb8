"""This module puts a reply together from the bytes of a response. It does no I/O."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from ...records._errors import ContextOverflow, ModelError
from ...records._events import Finish
from ...records._limits import MAX_MESSAGE_SIZE, MIB
from ...records._parts import ModelPart, Reasoning, Text, ToolCall
from ...records._request import ModelReply, ModelRequest
from ...records._values import to_text
from ..wire._calls import Calls
from ..wire._endings import Ending, read_ending
from ..wire._failures import (
    SEND_LESS,
    TRY_LATER,
    UNLIMITED_RETRIES,
    Failure,
    bad_status,
    cut_off,
    error_in_reply,
    not_a_reply,
    too_much,
)
from ..wire._fields import field, objects
from ..wire._forms import has_media
from ..wire._framing import EventParser
from ..wire._rejections import call_to_correct, is_rejection
from ..wire._server import Server
from ..wire._think_tags import ThinkTags
from ..wire._usage import to_usage
from ._citations import Sources

_THOUGHT_FIELDS = ("reasoning_content", "reasoning")
REASONING_FIELDS = frozenset({*_THOUGHT_FIELDS, "reasoning_details"})
# Most deltas have none of these fields, so they are all looked for at once.
_RARER_FIELDS = frozenset({"refusal", "tool_calls", "annotations", "context"})

# `json.loads` is not used, because it spends a third of its time on the blanks around an event.
_decode = json.JSONDecoder().raw_decode


class Reply:
    """A reply so far. Its methods raise `Failure`."""

    def __init__(
        self,
        request: ModelRequest,
        server: Server,
        origin: str,
        emit: Callable[[Text | Reasoning], None],
    ) -> None:
        self.events = 0
        self.shown = False
        self.ending: Ending | None = None
        self.done = False
        # Whether the server has sent an error beside a finish reason.
        self.has_error = False
        self._size = 0
        self._request = request
        self._server = server
        self._origin = origin
        self._emit = emit
        self._parser = EventParser()
        self._pieces: dict[type[Text | Reasoning], list[str]] = {Text: [], Reasoning: []}
        self._tags = ThinkTags()
        self._reasoning_fields: set[str] = set()
        self._details: list[dict[str, Any]] = []
        self._calls = Calls({tool.name for tool in request.tools}, emit)
        self._sources = Sources()
        self._has_refusal = False
        self._model: str | None = None
        self._usage: dict[str, Any] = {}
        self._last_remark: dict[str, Any] | None = None

    @property
    def complete(self) -> bool:
        return self.done or self.ending is not None

    def feed(self, data: bytes) -> bool:
        """Take more bytes, and return whether they took the reply any further."""
        if self.done:
            return False
        ending, size = self.ending, self._size
        for event in (events := self._parser.feed(data)):
            self._add_event(event)
        # Some servers put a finish reason after each of several calls.
        return (self.done or self._size > size) if ending else bool(events)

    def end(self) -> ModelReply:
        """Return the whole reply, now that the response has no more bytes."""
        for last in self._parser.end():
            if last == "[DONE]" or _parse(last):
                self._add_event(last)
        # A server can send one JSON body in place of a stream, or a bare error in the middle.
        if body := self._parser.other:
            if (chunk := _parse(body)) and (not self.complete or chunk.get("error")):
                self._add_chunk(chunk)
            if not self.events:
                if not (chunk and chunk.get("choices")):
                    raise not_a_reply(body, "a chat completion", self._server)
                self.done = True
        if self._last_remark and self.ending is None:
            self._add_error(self._last_remark)
        if not self.complete:
            raise cut_off()
        self._show_split(self._tags.end())

        finish, detail = self.ending or ("stop", "")
        calls = self._calls.finish(self._origin, out_of_tokens=finish == "length")
        self._raise_if_mendable(finish, detail)
        if finish == "stop":
            finish = "tool_calls" if calls else "refusal" if self._has_refusal else "stop"
        return self._whole(calls, finish, detail)

    def turned_down(self, status: int, headers: Mapping[str, str], body: str) -> Failure:
        """Return the failure of a response that has a bad status."""
        return bad_status(status, headers, body, self._server, has_media=has_media(self._request))

    def after_rejection(self, failure: Failure) -> ModelReply:
        """Return the reply with a call that tells the model its mistake, or raise `failure`."""
        if is_rejection(failure):
            if call := call_to_correct(failure, self._request, self._server, self._origin):
                return self._whole([call], "tool_calls", "")
            failure.retries, failure.remedy = UNLIMITED_RETRIES, "try again, or use another model"
            failure.is_vague = False
        raise failure

    def _add_event(self, event: str) -> None:
        if self.done:
            return
        self.events += 1
        if event == "[DONE]":
            self.done = True
        elif (chunk := _parse(event)) is not None:
            self._add_chunk(chunk)
        elif event != "null":
            raise not_a_reply(event, "a chat completion", self._server)

    def _add_chunk(self, chunk: dict[str, Any]) -> None:
        if chunk.get("usage") or "x_groq" in chunk:
            self._add_usage(chunk)
        if not self._model:  # Azure's first chunk has an empty name.
            self._model = field(chunk, "model", str)
        if "citations" in chunk or "search_results" in chunk:
            self._sources.add_lists(chunk)
        error = chunk.get("error")
        if not error and "error" in (chunk.get("object"), chunk.get("type")):
            error = chunk
        choices = chunk.get("choices")
        if choices:
            self._last_remark = None
        elif _has_words(chunk):
            # Some servers send an error as a plain message. It counts as an error if the reply
            # goes no further.
            self._last_remark = chunk
        for choice in choices if isinstance(choices, list) else ():
            if isinstance(choice, dict):
                error = error or choice.get("error")
                # Text that comes with an error is dropped if it is the first, because showing it
                # would rule out a retry.
                if self.shown or not error:
                    self._add_choice(choice)
                break
        if error:
            self._add_error(error)

    def _add_usage(self, holder: dict[str, Any]) -> None:
        usage = holder.get("usage") or (field(holder, "x_groq", dict) or {}).get("usage")
        if usage and isinstance(usage, dict):
            self._usage = usage

    def _add_error(self, error: object) -> None:
        media = not self.shown and has_media(self._request)
        failure = error_in_reply(error, self._server, has_media=media)
        if self.shown:
            if self.ending and self.ending.finish == "error" and not is_rejection(failure):
                # The server has sent a finish reason, so the reply goes on to give its usage.
                self.ending, self.has_error = Ending("error", failure.detail), True
                return
            # The server has accepted the request, so its length or its media cannot be the cause.
            failure.kind = ModelError
        raise failure

    def _add_choice(self, choice: dict[str, Any]) -> None:
        if not (isinstance(delta := choice.get("delta"), dict) and delta):
            delta = field(choice, "message", dict) or {}
        if not REASONING_FIELDS.isdisjoint(delta):
            self._add_reasoning(delta)
        if isinstance(content := delta.get("content"), str):
            if self._tags.are_past:
                self._show(Text, content)
            else:
                self._add_text(content)
        elif content:
            self._add_content(objects(delta, "content"))
        if not _RARER_FIELDS.isdisjoint(delta):
            self._add_rarer_fields(delta)
        if choice.get("finish_reason") and (ending := read_ending(choice)):
            self._add_usage(choice)
            # A gateway can close with a "stop" of its own, after the provider's true reason.
            if self.ending is None or self.ending.finish == "stop":
                self.ending = ending

    def _add_rarer_fields(self, delta: dict[str, Any]) -> None:
        self._add_refusal(delta)
        for fragment in objects(delta, "tool_calls"):
            self._grow(self._calls.add(fragment))
        if "annotations" in delta or "context" in delta:
            self._grow(self._sources.add_annotations(delta))

    def _add_refusal(self, holder: dict[str, Any]) -> None:
        if refusal := field(holder, "refusal", str):
            self._has_refusal = True
            self._show(Text, refusal)

    def _add_reasoning(self, delta: dict[str, Any]) -> None:
        # Some servers send the same thought under several names.
        thought = ""
        for name in _THOUGHT_FIELDS:
            if isinstance(text := delta.get(name), str):
                self._reasoning_fields.add(name)
                thought = thought or text
        if details := objects(delta, "reasoning_details"):
            self._grow(len(json.dumps(details)))
            self._details += details
            thought = thought or "".join([detail.get(_text_key(detail), "") for detail in details])
        self._show(Reasoning, thought)

    def _add_content(self, parts: list[dict[str, Any]]) -> None:
        for part in parts:
            if part.get("type") == "thinking":
                self._show(Reasoning, field(part, "thinking", str))
                for inner in objects(part, "thinking"):
                    self._show(Reasoning, field(inner, "text", str))
            else:
                self._add_refusal(part)
                self._add_text(field(part, "text", str) or "")

    def _add_text(self, text: str) -> None:
        thought, answer = split = self._tags.feed(text)
        if not (thought or answer):  # Blanks are held back, and a model can send them without end.
            self._grow(len(text))
        self._show_split(split)

    def _show_split(self, split: tuple[str, str]) -> None:
        self._show(Reasoning, split[0])
        self._show(Text, split[1])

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

    def _raise_if_mendable(self, finish: Finish, detail: str) -> None:
        """Raise for a bad ending that another request can mend."""
        if finish == "error":
            failure = Failure("broke its reply off", TRY_LATER, detail, retries=UNLIMITED_RETRIES)
            if not self.shown or is_rejection(failure):
                raise failure
        elif finish == "context_overflow" and not self.shown:
            raise Failure("ran out of context", SEND_LESS, detail, kind=ContextOverflow)

    def _whole(self, calls: list[ToolCall], finish: Finish, detail: str) -> ModelReply:
        text, thought = (to_text("".join(self._pieces[kind])) for kind in (Text, Reasoning))
        parts: list[ModelPart] = []
        # An empty thought is kept beside calls, because DeepSeek wants even that one back.
        if thought or self._details or (calls and self._reasoning_fields):
            extra: dict[str, Any] = {
                "origin": self._origin,
                "fields": sorted(self._reasoning_fields),
            }
            if self._details:
                extra["details"] = _join_details(self._details)
            if self._tags.has_thought:
                extra["tagged"] = True
            parts.append(Reasoning(thought, extra=extra))
        if text:
            parts.append(Text(text))
        return ModelReply(
            [*parts, *calls],
            usage=to_usage(self._usage),
            model=self._model or None,
            finish=finish,
            finish_detail=detail and self._server.quote(detail),
            citations=self._sources.citations(self._tags.taken, len(text)),
        )


def _has_words(chunk: dict[str, Any]) -> bool:
    # MiniMax has `base_resp` on every chunk, with the code 0 if all is well.
    if (field(chunk, "base_resp", dict) or {}).get("status_code"):
        return True
    return any(map(chunk.get, ("message", "msg", "detail", "errors", "error_msg")))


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
