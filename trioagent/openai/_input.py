"""This module turns a history into the `input` of a request. It does no I/O.

The API ties the items of a reply together by their ids. It refuses reasoning without the item that
followed it, and a call or a message without the reasoning that led to it. A stop, a hook or a
filter can leave any part of a reply, so each reply goes back in one of two forms:

- The whole form has all its items with their ids. It is used if this server gave the reply, and no
  item is missing.
- The plain form has its text and its calls with no ids. Every server takes that from every model.

So that a missing item shows, each stored item has its `place` in the reply, as `[index, count]`.
"""

from collections.abc import Collection, Container, Iterable, Sequence
from mimetypes import guess_extension

import attrs

from ..models.wire._content import Item, strict_json
from ..models.wire._conversions import Told, converter_of
from ..models.wire._forms import (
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
from ..records._events import ModelMessage, ToolResult, UserMessage
from ..records._media import left_out
from ..records._parts import File, Text, ToolCall, UserPart
from ..records._request import ModelRequest
from ._output import GAP


@attrs.frozen(eq=False, repr=False)
class Input:
    """The `items` of one request. `replayed` has the ids of those that are in the whole form."""

    items: list[Item]
    replayed: set[str]


def to_input(request: ModelRequest, origin: str, stale: Iterable[str]) -> Input:
    """Convert the history. A reply with an item whose id is `stale` goes in the plain form."""
    tools = {tool.name for tool in request.tools}
    with converter_of(request, _Items, origin, tools, set(stale)) as so_far:
        return Input(so_far.items.copy(), so_far.replayed.copy())


@attrs.define(eq=False, repr=False)
class _Items:
    """A conversation so far."""

    _origin: str
    _tools: Collection[str]
    _stale: Container[str]
    items: list[Item] = attrs.Factory(list)
    replayed: set[str] = attrs.Factory(set)
    _wire_ids: dict[str, str] = attrs.Factory(dict)
    _taken: set[str] = attrs.Factory(set)

    def add(self, events: Sequence[Told]) -> None:
        for event in events:
            if isinstance(event, UserMessage):
                self._add_user(event)
            elif isinstance(event, ToolResult):
                self._add_result(event)
            else:
                self._add_reply(event)

    def _add_user(self, message: UserMessage) -> None:
        # OpenAI takes roles in any order, but the chat templates of other servers do not.
        last = self.items[-1] if self.items else Item()
        if last.get("type") == "function_call_output":
            self.items.append(_assistant(NO_REPLY))
        content = self.items.pop()["content"] if last.get("role") == "user" else []
        content = [*content, *map(_user_part, message.parts)]
        self.items.append(Item(type="message", role="user", content=content))

    def _add_result(self, result: ToolResult) -> None:
        call_id = self._wire_ids.get(result.call_id, result.call_id)
        output = _output(result) if result.parts else result_text(result)
        self.items.append(Item(type="function_call_output", call_id=call_id, output=output))

    def _add_reply(self, message: ModelMessage) -> None:
        pieces = _pieces(message, self._origin)
        if not any(piece.text.strip() or piece.call or piece.is_server_tool for piece in pieces):
            return
        if self._is_whole(pieces):
            self.replayed.update(piece.item["id"] for piece in pieces)
            self.items += [Item(self._whole(piece)) for piece in pieces]
            return
        # Some servers take a call for unanswered if text stands between it and the next call.
        for piece in pieces:
            if piece.text.strip():
                self.items.append(_assistant(piece.text, piece.item.get("phase")))
        self.items += [Item(self._call(piece.call)) for piece in pieces if piece.call]

    def _is_whole(self, pieces: Sequence["_Piece"]) -> bool:
        return all(
            piece.place == [index, len(pieces)]
            and piece.item["id"] not in self.replayed
            and piece.item["id"] not in self._stale
            for index, piece in enumerate(pieces)
        )

    def _whole(self, piece: "_Piece") -> Json:
        if piece.call:
            return piece.item | self._call(piece.call)
        if piece.item["type"] == "message":
            content = [{"type": "output_text", "text": piece.text, "annotations": []}]
            return piece.item | {"role": "assistant", "status": "completed", "content": content}
        return piece.item

    def _call(self, call: ToolCall) -> Json:
        self._wire_ids[call.id] = call_id = wire_id(call, self._origin, self._taken)
        self._taken.add(call_id)
        return {
            "type": "function_call",
            "call_id": call_id,
            "name": wire_name(call, self._tools),
            "arguments": strict_json(call.args),
        }


@attrs.define(eq=False, repr=False)
class _Piece:
    """One item of a stored reply: what was kept of it, and the text or the call that it holds."""

    item: Json
    place: Sequence[int] | None = None
    text: str = ""
    call: ToolCall | None = None

    @property
    def is_server_tool(self) -> bool:
        return self.item.get("type") not in (None, "message", "reasoning", "function_call")


def _pieces(message: ModelMessage, origin: str) -> list[_Piece]:
    pieces: list[_Piece] = []
    for part in message.parts:
        if isinstance(part, Text):
            # `Text` has no `extra`, so a message's id and phase are in the part before it.
            if not (pieces and pieces[-1].item.get("type") == "message"):
                pieces.append(_Piece({"type": "message"}))
            pieces[-1].text += part.text
            continue
        extra = part.extra if part.extra.get("origin") == origin else {}
        piece = _Piece(extra.get("item", {}), extra.get("place"))
        if isinstance(part, ToolCall):
            piece.call = part
        elif not piece.item:
            continue
        elif piece.item.get("type") == "message":
            piece.text = part.text
        pieces.append(piece)
    for piece in [piece for piece in pieces if piece.text][1:]:
        piece.text = piece.text.removeprefix(GAP)
    return pieces


def _assistant(text: str, phase: str | None = None) -> Item:
    message = {"type": "message", "role": "assistant", "content": text}
    return Item(message | {"phase": phase} if phase else message)


def _output(result: ToolResult) -> str | list[Json]:
    """Return a result that has parts. The API takes pictures and files there, but no audio."""
    parts = [
        left_out(part, "you cannot be sent audio in a result")
        if isinstance(part, File) and part.media_type.startswith("audio/")
        else part
        for part in result_parts(result)
    ]
    texts = [part.text for part in parts if isinstance(part, Text)]
    # Servers of text-only models refuse a list.
    return "\n".join(texts) if len(texts) == len(parts) else list(map(_user_part, parts))


def _user_part(part: UserPart) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if not isinstance(part, File) or is_picture(part):
        return {"type": "input_image", "image_url": url_of(part), "detail": "auto"}
    if part.media_type.startswith("audio/"):
        return {"type": "input_audio", "audio_url": url_of(part)}
    if is_text(part):
        return {"type": "input_text", "text": file_text(part)}
    return {"type": "input_file", "filename": _filename(part), "file_data": url_of(part)}


def _filename(file: File) -> str:
    """Return a name with an extension, because the server goes by that to read the file."""
    return file.name if "." in file.name else file.name + (guess_extension(file.media_type) or "")
