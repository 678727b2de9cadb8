"""This module turns a conversation into messages that the Messages API accepts. It does no I/O.

A prompt is cached by its prefix, and newer models refuse a thinking block if anything before it has
changed. So each request must begin with the one before it, in whichever process it is made: all
that is sent follows from the stored events.

A reply keeps what the server needs back in the `extra` of `Reasoning` parts, under its origin:

- `block` is a block as it came. For thinking or an aside, its text is in the part instead. An aside
  is what a model says before it uses one of the server's tools, if its answer must be JSON.
- `citations` are those of the `Text` part that comes next.
- `left_out` and `new_turn` say what had to be done to the history to get this reply. They are done
  again in every later request.
- `container` is the sandbox in which the server ran code.
"""

import base64
import re
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias
from urllib.parse import unquote_to_bytes

import attrs

from ..models.wire._content import Encoded, Item
from ..models.wire._conversions import Told, converter_of
from ..models.wire._forms import (
    NO_REPLY,
    Json,
    file_text,
    is_text,
    result_parts,
    result_text,
    wire_id,
)
from ..records._errors import MediaRefused
from ..records._events import ModelMessage, ToolResult, UserMessage
from ..records._media import left_out as told_instead
from ..records._parts import File, Image, ModelPart, Reasoning, Text, ToolCall, UserPart
from ..records._request import ModelRequest
from ._tools import Tools

# The user says these where the API needs a message and there is none, or one with nothing in it.
GO_ON = "(Go on.)"
EMPTY = "(An empty message.)"

# What is not sent back: nothing, the thinking, or the blocks of the server's tools as well.
LeftOut: TypeAlias = Literal["", "thinking", "all"]

_THINKING = ("thinking", "redacted_thinking")
_IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
}
# The bytes of each image that is given by a data URL, so that no later request decodes it again.
_decoded = weakref.WeakKeyDictionary[Image, Image]()


@attrs.frozen
class History:
    """The messages of a request, and the notes that its reply is to keep."""

    messages: list[Json]
    notes: Json
    container: Json | None


def to_history(
    request: ModelRequest,
    origin: str,
    tools: Tools,
    *,
    left_out: LeftOut,
    must_think: bool,
    cite_files: bool,
) -> History:
    """Return the conversation as messages, which begin and end with the user's.

    With `must_think`, the server takes only a turn that has begun with thinking.
    """
    with converter_of(request, _Messages, origin, tools, left_out, cite_files) as so_far:
        messages, container = so_far.messages.copy(), so_far.container
        has_server_blocks = so_far.has_server_blocks
    _end_with_user(messages)
    notes: Json = {"left_out": left_out} if left_out else {}
    if must_think and not _turn_began_with_thinking(messages):
        _begin_new_turn(messages)
        notes["new_turn"] = True
    if has_server_blocks:
        _leave_out_unpaired(messages)
    return History(messages, notes, container)


class _Messages:
    """A conversation so far. A message that has to change is replaced, because it is an `Item`."""

    def __init__(self, origin: str, tools: Tools, left_out: LeftOut, cite_files: bool) -> None:
        self._origin, self._tools, self._cite_files = origin, tools, cite_files
        self._left_out = left_out
        self._begin()

    def _begin(self) -> None:
        self.messages: list[Json] = []
        self.container: Json | None = None
        self.has_server_blocks = False
        self._events: list[Told] = []
        self._wire_ids: dict[str, str] = {}
        self._taken: set[str] = set()

    def add(self, events: Sequence[Told]) -> None:
        all_notes = [_notes(event, self._origin) for event in events]
        if self._events and any("left_out" in notes for notes in all_notes):
            # What a reply had to go without is left out of all that came before it.
            events = [*self._events, *events]
            self._begin()
            self.add(events)
            return
        self._events += events
        for event, notes, without in zip(
            events, all_notes, _left_out_of_each(all_notes, self._left_out), strict=True
        ):
            if isinstance(event, UserMessage):
                parts = (part for part in event.parts if not _is_blank(part))
                blocks = [_user_block(part, self._cite_files) for part in parts]
                _add_to_user(self.messages, blocks or [_text(EMPTY)])
            elif isinstance(event, ToolResult):
                id = self._wire_ids.get(event.call_id, event.call_id)
                _add_to_user(self.messages, [_result(event, id, self._cite_files)])
            else:
                self._add_reply(event, notes, without)

    def _add_reply(self, event: ModelMessage, notes: Json, without: LeftOut) -> None:
        self.container = notes.get("container", self.container)
        if notes.get("new_turn"):
            _begin_new_turn(self.messages)
        for call in event.calls:
            self._wire_ids[call.id] = chosen = wire_id(call, self._origin, self._taken)
            self._taken.add(chosen)
        _end_with_user(self.messages)
        if blocks := reply_blocks(event.parts, self._origin, self._tools, without, self._wire_ids):
            self.messages.append(Item(role="assistant", content=blocks))
            self.has_server_blocks |= any(map(_is_of_the_server, blocks))


def reply_blocks(
    parts: Iterable[ModelPart],
    origin: str,
    tools: Tools,
    without: LeftOut = "",
    wire_ids: Json | None = None,
) -> list[Json]:
    """Return the blocks of a model's message. There may be none."""
    blocks: list[Json] = []
    cited: Json = {}
    for part in parts:
        if isinstance(part, ToolCall):
            blocks.append(tools.to_block(part, (wire_ids or {})[part.id]))
        elif isinstance(part, Text):
            # The server refuses a block of blanks, although it writes them between cited ones.
            if part.text.strip():
                blocks.append(_text(part.text) | cited)
            elif blocks and blocks[-1]["type"] == "text":
                blocks[-1]["text"] += part.text
            cited = {}
        elif part.extra.get("origin") == origin and without != "all":
            if "citations" in part.extra:
                cited = {"citations": part.extra["citations"]}
            elif (block := part.extra.get("block")) and not (without and _is_thinking(block)):
                kind = block["type"]
                blocks.append({**block, kind: part.text} if kind in ("thinking", "text") else block)
    return _without_last_thoughts(blocks)


def is_result(block: Json) -> bool:
    return bool(block["type"] == "tool_result")


def _notes(event: object, origin: str) -> Json:
    notes: Json = {}
    for part in event.parts if isinstance(event, ModelMessage) else ():
        if isinstance(part, Reasoning) and part.extra.get("origin") == origin:
            notes |= part.extra
    return notes


def _left_out_of_each(all_notes: Sequence[Json], left_out: LeftOut) -> list[LeftOut]:
    """Return what to leave out of each event, which is all that a later request has left out."""
    each = []
    for notes in reversed(all_notes):
        each.append(left_out)
        if left_out != "all":
            left_out = notes.get("left_out", left_out)
    return each[::-1]


# The order of roles.


def _add_to_user(messages: list[Json], blocks: list[Json]) -> None:
    before = messages.pop()["content"] if messages and messages[-1]["role"] == "user" else []
    # The blocks are items too, so that they keep their bytes when a mark for the cache makes a copy
    # of the message around them.
    messages.append(Item(role="user", content=[*before, *map(Item, blocks)]))


def _end_with_user(messages: list[Json]) -> None:
    """Add a message of the user's, unless the last message is one.

    Newer models refuse to go on from a message of their own, and older ones would extend it.
    """
    if not messages or messages[-1]["role"] != "user":
        _add_to_user(messages, [_text(GO_ON)])


def _turn_began_with_thinking(messages: Sequence[Json]) -> bool:
    """Return whether the model's current turn began with thinking, or has not begun yet.

    A turn goes on for as long as the user's messages give results.
    """
    index = len(messages) - 1
    while index > 0 and is_result(messages[index]["content"][0]):
        index -= 2
    return index == len(messages) - 1 or _is_thinking(messages[index + 1]["content"][0])


def _begin_new_turn(messages: list[Json]) -> None:
    """End the turn after its results, because another model's calls have no thinking to send."""
    blocks = messages[-1]["content"] if messages else []
    if results := [block for block in blocks if is_result(block)]:
        messages[-1] = Item(role="user", content=results)
        messages.append(Item(role="assistant", content=[_text(NO_REPLY)]))
        _add_to_user(messages, blocks[len(results) :] or [_text(GO_ON)])


# The server's own tools.


def _is_of_the_server(block: Json) -> bool:
    return "tool_use_id" in block or block["type"].endswith("_tool_use")


def _leave_out_unpaired(messages: list[Json]) -> None:
    """Leave out each use of a server's tool that has no result in its turn, and the reverse.

    The server runs a tool that was called beside one of ours only once it has our results, so its
    own result opens its next message. A stop, a fallback or a summary can come between the two.
    """
    turns: list[dict[int, list[Json]]] = [{}]  # Each has the model's blocks, by their message.
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            turns[-1][index] = message["content"]
        elif not all(map(is_result, message["content"])):
            turns.append({})
    for turn in turns:
        blocks = [block for content in turn.values() for block in content]
        ended = {block["tool_use_id"] for block in blocks if "tool_use_id" in block}
        if turn and turn is turns[-1]:  # The server has yet to run these.
            ended |= {block.get("id") for block in turn[max(turn)]}
        kept: set[object] = set()
        for index, content in turn.items():
            paired = [block for block in content if _is_paired(block, ended, kept)]
            if len(paired) < len(content):
                paired = _without_last_thoughts(paired) or [_text(NO_REPLY)]
                messages[index] = {"role": "assistant", "content": paired}


def _is_paired(block: Json, ended: set[Any], kept: set[object]) -> bool:
    """Whether to send a block. The uses that are sent are added to `kept`."""
    if "tool_use_id" in block:
        return block["tool_use_id"] in kept
    if not block["type"].endswith("_tool_use"):
        return True
    caller = (block.get("caller") or {}).get("tool_id")  # Code that the server runs can call tools.
    if block.get("id") in ended and (caller is None or caller in kept):
        kept.add(block.get("id"))
    return block.get("id") in kept


# Blocks.


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _is_blank(part: UserPart) -> bool:
    return isinstance(part, Text) and not part.text.strip()


def _is_thinking(block: Json) -> bool:
    return block["type"] in _THINKING


def _without_last_thoughts(blocks: list[Json]) -> list[Json]:
    """Remove the thinking at the end, because the server refuses a message that ends with it."""
    while blocks and _is_thinking(blocks[-1]):
        blocks.pop()
    return blocks


def _result(result: ToolResult, id: str, cite_files: bool) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": id}
    if result.parts:
        block["content"] = [_block_of_result(part, cite_files) for part in result_parts(result)]
    else:
        text = result_text(result)
        block["content"] = text.strip() and text
    return block | ({"is_error": True} if result.error_code else {})


def _block_of_result(part: UserPart, cite_files: bool) -> Json:
    # The server wants citations on all of a request's documents or on none.
    try:
        return _user_block(part, cite_files)
    except MediaRefused:
        assert not isinstance(part, Text)
        return _text(told_instead(part, "you can read only PNG, JPEG, GIF, WebP and PDF").text)


def _user_block(part: UserPart, cite_files: bool) -> Json:
    if isinstance(part, Text):
        return _text(part.text)
    if isinstance(part, Image) and part.url is not None:
        if not part.url.startswith("data:"):
            return {"type": "image", "source": {"type": "url", "url": part.url}}
        part = _decoded.get(part) or _decoded.setdefault(part, _from_data_url(part.url))
    if isinstance(part, Image) or part.media_type.startswith("image/"):
        return {"type": "image", "source": _base64(part, _image_type(part))}
    if is_text(part):
        text = part.data.decode(errors="replace")
        # Some servers skip a document in silence, so text is one only if it is to be cited.
        if not (cite_files and text.strip()):
            return _text(file_text(part))
        source = {"type": "text", "media_type": "text/plain", "data": text}
    elif part.media_type == "application/pdf":
        source = _base64(part, part.media_type)
    else:
        raise MediaRefused(
            f"Claude cannot read a file of type {part.media_type[:100]!r}: "
            "send a picture, a PDF or text"
        )
    document = {"type": "document", "source": source, "title": part.name[:500] or "file"}
    return document | ({"citations": {"enabled": True}} if cite_files else {})


def _base64(part: Image | File, media_type: str) -> Json:
    return {"type": "base64", "media_type": media_type, "data": Encoded(part)}


def _image_type(image: Image | File) -> str:
    """Return the type that the bytes show, because the server refuses a JPEG labelled as PNG."""
    for media_type, signature in _IMAGE_SIGNATURES.items():
        if re.match(signature, image.data or b"", re.DOTALL):
            return media_type
    if image.media_type not in _IMAGE_SIGNATURES:
        raise MediaRefused(
            f"Claude cannot read a picture of type {image.media_type[:100]!r}: "
            "send PNG, JPEG, GIF or WebP"
        )
    return image.media_type


def _from_data_url(url: str) -> Image:
    head, _, body = url.removeprefix("data:").partition(",")
    try:
        data = unquote_to_bytes(body)
        return Image(base64.b64decode(data) if ";base64" in head else data, head.partition(";")[0])
    except ValueError:
        raise MediaRefused("a picture's data URL is malformed: give Image its bytes") from None
