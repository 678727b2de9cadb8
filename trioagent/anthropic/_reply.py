"""This module puts a reply together from the events of the Messages API. It does no I/O.

One reply can take several responses, because the server pauses a long run of its own tools.
"""

import json
from collections.abc import Callable, Iterator

import attrs

from ..models._reply import CallStream
from ..models.wire._failures import too_much
from ..models.wire._fields import field, objects
from ..models.wire._forms import Json, token_count
from ..models.wire._think_tags import ThinkTags
from ..records._events import NO_USAGE, Finish, Usage
from ..records._limits import MAX_MESSAGE_SIZE, MAX_PARTS_PER_MESSAGE, MIB
from ..records._parts import Citation, ModelPart, Reasoning, Text, ToolCall
from ..records._request import ModelReply
from ..records._values import to_json_value, to_text

_PAUSES = ("pause_turn", "compaction")
_WHOLE = ("", "end_turn", "stop_sequence", "tool_use", "stop", "tool_calls")
# The API's "refusal" means that a classifier has cut the reply off. The model has not refused.
_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "length": "length",
    "refusal": "content_filter",
    "content_filter": "content_filter",
    "model_context_window_exceeded": "context_overflow",
}
# For each kind of delta: the block that it belongs to, and its field that holds the next piece.
_PIECES = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "input_json_delta": ("", "partial_json"),
}
_INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
# Once a model has declined, its calls must not run, and the server refuses its thinking.
_WITHDRAWN = ("tool_use", "thinking", "redacted_thinking", "connector_text")


@attrs.define(eq=False, repr=False)
class _Block:
    """What has come of one block. `pieces` are those of its text, its thinking or its input."""

    fields: Json
    pieces: list[str] = attrs.Factory(list)
    # This blank line parts the block's text from the text that came before a server's tool ran.
    gap: str = ""
    # What a server with no parser for its model's thinking has left in the text.
    thoughts: list[str] = attrs.Factory(list)
    ended: bool = False
    cut: bool = False
    # Whether it is from a model that the server has replaced by another.
    withdrawn: bool = False
    shown: CallStream | None = None

    @property
    def kind(self) -> str:
        return str(self.fields["type"])

    @property
    def acts(self) -> bool:
        """Whether it is the use of a server's tool that does more than look something up."""
        return self.kind == "mcp_tool_use" or "code_execution_tool_result" in self.kind

    @property
    def is_call(self) -> bool:
        return self.kind == "tool_use" and not self.withdrawn


class Response:
    """One response so far, after the `earlier` ones of its reply. `add` raises `Failure`."""

    def __init__(
        self,
        emit: Callable[[Text | Reasoning], None],
        show_call: Callable[[str], CallStream],
        earlier: "list[Response]",
    ) -> None:
        self.complete = False
        self.blocks: list[_Block] = []
        self.model: str | None = None
        self.stop_reason = ""
        self.stop_details = ""
        self.container: Json | None = earlier[-1].container if earlier else None
        self._emit, self._show_call = emit, show_call
        self._shown = False
        self._by_index: dict[int | None, _Block] = {}
        self._usage: Json = {}
        self._tags = ThinkTags()
        self._size: int = earlier[-1]._size if earlier else 0
        self._last_character: str = earlier[-1]._last_character if earlier else ""

    @property
    def paused(self) -> bool:
        return self.stop_reason in _PAUSES and not any(block.is_call for block in self.blocks)

    @property
    def is_under_way(self) -> bool:
        """Whether asking again would show a text twice, or have an MCP server act twice."""
        return self._shown or any(block.kind == "mcp_tool_use" for block in self.blocks)

    @property
    def usage(self) -> Usage:
        steps = _uncounted(objects(self._usage, "iterations"))
        return sum(map(_to_usage, steps), _to_usage(self._usage))

    def add(self, event: Json) -> None:
        index = field(event, "index", int)
        match event.get("type"):
            case "content_block_delta":
                self._add_delta(index, field(event, "delta", dict) or {})
            case "content_block_start":
                self._begin(index, field(event, "content_block", dict) or {})
            case "content_block_stop" if block := self._by_index.get(index):
                block.ended, block.cut = True, event.get("incomplete") is True
                if block.cut and block.kind.endswith("tool_use"):
                    block.pieces.clear()
            case "message_start":
                self._add_message(field(event, "message", dict) or {})
            case "message_delta":
                self._add_ending(field(event, "delta", dict) or {}, field(event, "usage", dict))
            case "message_stop":
                self.end()
            case "message":  # The server has sent one JSON body in place of a stream.
                self._add_message(event)
                self.end()

    def end(self) -> None:
        """Take the response for whole."""
        self.complete = True
        self._end_tags()
        for block in self.blocks:
            block.ended = True
        if self.blocks and self.stop_reason == "max_tokens":
            self.blocks[-1].cut = True

    def _add_message(self, message: Json) -> None:
        self.model = field(message, "model", str)
        for index, fields in enumerate(objects(message, "content")):
            self._begin(index, fields)
        self._add_ending(message, field(message, "usage", dict))

    def _add_ending(self, fields: Json, usage: Json | None) -> None:
        self.stop_reason = field(fields, "stop_reason", str) or self.stop_reason
        if details := field(fields, "stop_details", dict):
            words = (field(details, key, str) for key in ("category", "explanation"))
            self.stop_details = ": ".join(filter(None, words))
        if (container := field(fields, "container", dict)) and field(container, "id", str):
            self.container = {key: field(container, key, str) for key in ("id", "expires_at")}
        counts = {key: value for key, value in (usage or {}).items() if value is not None}
        # The counts are totals so far. A gateway that does not repeat the input's gives zeros.
        if not any(map(counts.get, _INPUTS)):
            counts |= {key: self._usage[key] for key in _INPUTS if key in self._usage}
        self._usage |= counts

    def _begin(self, index: int | None, fields: Json) -> _Block:
        if len(self.blocks) == MAX_PARTS_PER_MESSAGE:
            raise too_much(f"{MAX_PARTS_PER_MESSAGE:,} blocks in one reply")
        self._end_tags()
        self._by_index[index] = block = _Block(fields | {"type": field(fields, "type", str) or ""})
        if block.kind == "text" and not (self.blocks and self.blocks[-1].kind == "text"):
            block.gap = "\n\n" if self._last_character.strip() else ""
        self.blocks.append(block)
        if block.kind in ("text", "thinking"):
            self._add_piece(block, field(block.fields, block.kind, str))
            block.fields.pop(block.kind, None)
        elif block.is_call:
            block.shown = self._show_call(field(fields, "name", str) or "")
        elif block.kind == "fallback":  # The model has declined, and another takes over.
            for earlier in self.blocks:
                earlier.withdrawn = earlier.kind in _WITHDRAWN
            self.model = field(field(fields, "to", dict) or {}, "model", str) or self.model
        self._grow(len(json.dumps(block.fields)))
        return block

    def _add_delta(self, index: int | None, delta: Json) -> None:
        kind, key = _PIECES.get(field(delta, "type", str), ("", ""))
        block = self._by_index.get(index)
        if kind and (block is None or block.kind != kind):  # Some gateways announce no block.
            block = self._begin(index, {"type": kind})
        if block is None:
            return
        if key:
            if kind or block.kind not in ("text", "thinking"):
                self._add_piece(block, field(delta, key, str))
            return
        self._grow(len(json.dumps(delta)))
        if citation := field(delta, "citation", dict):
            block.fields["citations"] = [*objects(block.fields, "citations"), citation]
        else:  # A signature, or a summary, comes whole.
            block.fields |= {key: value for key, value in delta.items() if key != "type"}

    def _add_piece(self, block: _Block, piece: str | None) -> None:
        if not piece:
            return
        self._grow(len(piece))
        if block.kind == "text":
            self._add_text(block, *self._tags.feed(piece))
            return
        block.pieces.append(piece)
        if block.kind == "thinking":
            self._show(Reasoning(piece))
        elif block.shown:
            block.shown.write(piece)

    def _add_text(self, block: _Block, thought: str, text: str) -> None:
        if thought:
            block.thoughts.append(thought)
            self._show(Reasoning(thought))
        if text:
            block.pieces.append(text)
            self._last_character = text[-1]
            self._show(Text(text if len(block.pieces) > 1 else block.gap + text))

    def _end_tags(self) -> None:
        """Show any text that was held back as a possible tag. Only the first text can have one."""
        if not self._tags.are_past:
            for block in (block for block in self.blocks if block.kind == "text"):
                self._add_text(block, *self._tags.end())

    def _show(self, part: Text | Reasoning) -> None:
        self._shown = True
        self._emit(part)

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > MAX_MESSAGE_SIZE:
            raise too_much(f"{MAX_MESSAGE_SIZE // MIB} MiB in one reply")


def to_reply(
    responses: list[Response], origin: str, notes: Json, *, has_asides: bool
) -> ModelReply:
    """Return all that has come. Its `finish_detail` is foreign text, which may hold a secret."""
    parts: list[ModelPart] = []
    citations: list[Citation] = []
    length = 0
    blocks = [block for response in responses for block in response.blocks]
    uses = [index for index, block in enumerate(blocks) if block.kind.endswith("_tool_use")]
    asides = set(blocks[: uses[-1]] if has_asides and uses else ())
    for block in blocks:
        text = to_text("".join(block.pieces))
        if block.thoughts:
            parts.append(Reasoning(to_text("".join(block.thoughts))))
        if block.is_call:
            parts.append(_to_call(block, text, origin))
        elif block.kind != "text":
            parts += _to_reasoning(block, text, origin)
        elif block in asides:
            extra = {"origin": origin, "block": {"type": "text"} | _cited_again(block)}
            parts += [Reasoning(text, extra=extra)] if text.strip() else []
        elif text:
            gap = block.gap if length else ""
            parts += [Text(gap)] if gap else []
            start = length + len(gap)
            length = start + len(text)
            if cited := _cited_again(block):
                citations += [_to_citation(each, start, length) for each in cited["citations"]]
                parts.append(Reasoning("", extra={"origin": origin, **cited}))
            parts.append(Text(text))

    last = responses[-1]
    if notes := notes | ({"container": last.container} if last.container else {}):
        parts.append(Reasoning("", extra={"origin": origin, **notes}))
    finish, detail = _FINISHES.get(last.stop_reason, "error"), ""
    if last.stop_reason in (*_WHOLE, *_PAUSES):
        finish = "tool_calls" if any(isinstance(part, ToolCall) for part in parts) else "stop"
    elif finish != "length":
        detail = ": ".join(filter(None, [last.stop_reason, last.stop_details]))
    return ModelReply(
        parts,
        usage=sum((response.usage for response in responses), NO_USAGE),
        model=next((each.model for each in reversed(responses) if each.model), None),
        finish=finish,
        finish_detail=detail,
        citations=citations,
        has_server_output=finish == "stop" and any(block.acts for block in blocks),
    )


def _to_call(block: _Block, text: str, origin: str) -> ToolCall:
    name, id = field(block.fields, "name", str) or "", field(block.fields, "id", str) or ""
    extra = {"origin": origin}
    if id.isascii() and id.replace("_", "").replace("-", "").isalnum():
        extra["id"] = id
    try:
        args = to_json_value(_input(block, text), "the value of the arguments")
    except ValueError as error:
        return ToolCall(name=name, error=str(error), extra=extra)
    return ToolCall(id=block.shown.id if block.shown else "", name=name, args=args, extra=extra)


def _input(block: _Block, text: str) -> Json:
    """Return the input of a tool, or raise `ValueError`.

    Streamed input is whole if it parses. Any other input always parses, because the server closes
    it where it was cut. So that counts as whole only if its block has ended and was not cut.
    """
    value = None if block.cut or not block.ended else block.fields.get("input") or {}
    if text.strip():
        try:
            value = json.loads(text, strict=False)  # Models put raw line breaks in strings.
        except (ValueError, RecursionError):
            value = None
    if isinstance(value, dict):
        return value
    if block.cut:
        raise ValueError("the arguments were cut off at the reply's token limit")
    raise ValueError("the arguments were cut off, or are not one JSON object")


def _to_reasoning(block: _Block, text: str, origin: str) -> list[Reasoning]:
    """Keep a block that is neither text nor a call, to be sent back if it is whole."""
    fields = block.fields
    if block.kind == "thinking":
        if block.withdrawn or not block.ended or (block.cut and not fields.get("signature")):
            return [Reasoning(text)]
        return [Reasoning(text, extra={"origin": origin, "block": {"signature": ""} | fields})]
    if block.kind.endswith("_tool_use"):
        try:
            fields = fields | {"input": _input(block, text)}
        except ValueError:
            return []
    is_whole = block.kind and block.ended and not block.withdrawn
    return [Reasoning("", extra={"origin": origin, "block": fields})] if is_whole else []


def _cited_again(block: _Block) -> Json:
    """Return a text's citations as the server takes them back, which is without their `file_id`."""
    cited = objects(block.fields, "citations")
    cited = [{key: value for key, value in each.items() if key != "file_id"} for each in cited]
    return {"citations": cited} if cited else {}


def _to_citation(fields: Json, start: int, end: int) -> Citation:
    return Citation(
        url=field(fields, "url", str) or field(fields, "source", str),
        title=field(fields, "title", str) or field(fields, "document_title", str),
        quote=field(fields, "cited_text", str),
        start=start,
        end=end,
    )


def _uncounted(steps: list[Json]) -> Iterator[Json]:
    """Yield the steps that are paid for, and that the server leaves out of a response's totals."""
    took_over = [step.get("model") for step in steps if step.get("type") == "fallback_message"]
    for step in steps:
        kind = step.get("type")
        has_declined = kind == "message" and took_over and step.get("model") not in took_over
        if kind in ("compaction", "advisor_message") or (
            has_declined and step.get("output_tokens")
        ):
            yield step


def _to_usage(counts: Json) -> Usage:
    """The server's `input_tokens` leaves out those of the cache, and ours includes them."""
    fresh, read, written = (token_count(counts.get(key)) for key in _INPUTS)
    inputs = [count for count in (fresh, read, written) if count is not None]
    details = field(counts, "output_tokens_details", dict) or {}
    return Usage(
        input_tokens=sum(inputs) if inputs else None,
        output_tokens=token_count(counts.get("output_tokens")),
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=token_count(details.get("thinking_tokens")),
    )
