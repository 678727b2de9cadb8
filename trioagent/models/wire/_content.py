"""This module makes the bytes of a request's body, and does not encode again what it has before.

Every request repeats the whole conversation and all the tools. So a message or a tool is an `Item`,
which keeps its bytes from the first body that has had it, and a later body only joins those.

Media is kept apart from that, because a hundred screenshots are 70 MB of base64, and items last for
only one run. An item holds an `Encoded` in the place of each picture or file. The base64 is kept
for as long as the part itself lives, and every item that has the part shares it.
"""

import base64
import functools
import json
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, Self

import attrs
import trio

from ...records._parts import Media

# Other tasks and a stop are let in after this many bytes have been encoded.
_BYTES_PER_CHECKPOINT = 256 * 1024
# A body goes to the socket in blocks of about this size, so that a large one is never copied whole.
_BLOCK_SIZE = 512 * 1024

_encodings = weakref.WeakKeyDictionary[Media, bytes]()


@attrs.frozen
class Encoded:
    """A JSON string: `prefix`, and then the base64 of a part, or else its URL."""

    part: Media
    prefix: str = ""


class Item(dict[str, Any]):
    """A member of a list in a body, which is encoded only once.

    For that reason, nothing in it may be changed. `item | fields` makes a plain dict.
    """

    __slots__ = ("pieces",)
    pieces: list[bytes]  # It is set when the item is first encoded.


class Content:
    """A body as strict JSON in UTF-8."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._marks = _Marks()
        self._encoder = _strict_encoder(self._marks.stand_in)
        self._work = 0
        self.size = 0

    @classmethod
    async def of(cls, body: Mapping[str, Any]) -> Self:
        """Encode a body. If there is much to encode, other tasks get to run meanwhile."""
        content = cls()
        content._pieces = await content._by_members(body)
        content.size = sum(map(len, content._pieces))
        return content

    def for_httpx(self) -> tuple["bytes | _Blocks", dict[str, str]]:
        """Return a request's `content`, and its headers. Some servers refuse a chunked body."""
        if self.size <= _BLOCK_SIZE:
            return b"".join(self._pieces), {}
        return _Blocks(self._pieces), {"Content-Length": str(self.size)}

    def parsed(self) -> Any:
        """Return a copy of the body as plain JSON values, for a client that encodes it itself."""
        return json.loads(b"".join(self._pieces))

    async def _by_members(self, fields: Mapping[str, Any]) -> list[bytes]:
        """Encode an object, and each member of its lists by itself."""
        pieces: list[bytes] = []
        for name, value in fields.items():
            pieces += (b", " if pieces else b"{", _encoded_name(name))
            if not (type(value) is list and value):
                pieces += await self._encoded(value)
                continue
            pieces.append(b"[")
            for each in value:
                if (encoded := getattr(each, "pieces", None)) is None or type(each) is not Item:
                    encoded = await self._encoded(each)
                    if type(each) is Item:
                        each.pieces = encoded
                pieces += encoded
                pieces.append(b", ")
            pieces[-1] = b"]"
        pieces.append(b"}")
        return pieces

    async def _encoded(self, value: object) -> list[bytes]:
        if isinstance(value, dict) and any(map(_has_several_items, value.values())):
            return await self._by_members(value)
        marks = self._marks
        marks.media.clear()
        pieces = [to_bytes(value, self._encoder)]
        await self._count(pieces[0])
        if marks.media:
            pieces = pieces[0].split(marks.mark.encode())
            for place in range(1, len(pieces), 2):
                part = marks.media[int(pieces[place])]
                if (encoding := _encodings.get(part)) is None:
                    encoding = _encodings[part] = _encode(part)
                    await self._count(encoding)
                pieces[place] = encoding
        return pieces

    async def _count(self, encoded: bytes) -> None:
        self._work += len(encoded)
        if self._work >= _BYTES_PER_CHECKPOINT:
            self._work = 0
            await trio.lowlevel.checkpoint()


@functools.lru_cache(256)
def _encoded_name(name: str) -> bytes:
    return to_bytes(name) + b": "


def _has_several_items(value: object) -> bool:
    return type(value) is list and len(value) > 1 and type(value[0]) is Item


class _Marks:
    """The media in the value that is being encoded.

    In the JSON, each part stands as its number between two marks. `Content` then splits the JSON at
    the marks, and puts the part's base64 there.
    """

    def __init__(self) -> None:
        self.mark = ""
        self.media: list[Media] = []

    def stand_in(self, value: Any) -> object:
        if not isinstance(value, Encoded):
            return dict(value)
        # Nobody can know the mark, so no text of a user's or a model's has it.
        self.mark = self.mark or os.urandom(16).hex()
        self.media.append(value.part)
        return f"{value.prefix}{self.mark}{len(self.media) - 1}{self.mark}"


class _Blocks:
    """Bytes for httpx to send, any number of times. An async generator would need closing."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces = pieces
        self._left: Iterator[bytes] = iter(())

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._left = _in_blocks(self._pieces)
        return self

    async def __anext__(self) -> bytes:
        if (block := next(self._left, None)) is None:
            raise StopAsyncIteration
        return block


def _in_blocks(pieces: list[bytes]) -> Iterator[bytes]:
    """Join small pieces, because each write has a cost. A large piece is passed on as it is."""
    start = size = 0
    for end, length in enumerate(map(len, pieces)):
        if size and size + length > _BLOCK_SIZE:
            yield b"".join(pieces[start:end])
            start, size = end, 0
        size += length
    yield b"".join(pieces[start:])


def _encode(part: Media) -> bytes:
    if part.data is None:
        return to_bytes(getattr(part, "url", ""))[1:-1]
    return base64.b64encode(part.data)


def _strict_encoder(default: Callable[[Any], object]) -> json.JSONEncoder:
    return json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=default)


_PLAIN_ENCODER = _strict_encoder(dict)


def strict_json(value: object, encoder: json.JSONEncoder = _PLAIN_ENCODER) -> str:
    """Write JSON in which NaN and the infinities are null."""
    try:
        return encoder.encode(value)
    except ValueError:
        loose = json.dumps(value, default=encoder.default)
        return encoder.encode(json.loads(loose, parse_constant=lambda _: None))


def to_bytes(value: object, encoder: json.JSONEncoder = _PLAIN_ENCODER) -> bytes:
    """Write strict JSON as UTF-8. Most servers refuse a lone surrogate, so it becomes U+FFFD."""
    text = strict_json(value, encoder)
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace").encode()
