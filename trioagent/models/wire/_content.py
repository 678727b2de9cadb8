"""This module makes the bytes of a request's body, without encoding its media anew each time.

Every request repeats the whole conversation, and a hundred screenshots are 70 MB of base64. So a
body holds an `Encoded` in the place of each. The JSON around those is small. Each part is encoded
once, is kept for as long as the part itself lives, and goes to the socket as a piece of its own.
"""

import base64
import json
import os
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any, Self

import attrs
import trio

from ...records._parts import Media

_encodings = weakref.WeakKeyDictionary[Media, bytes]()


@attrs.frozen
class Encoded:
    """A JSON string: `prefix`, and then the base64 of a part, or else its URL."""

    part: Media
    prefix: str = ""


class Content:
    """A body as strict JSON in UTF-8. It can be iterated any number of times."""

    def __init__(self, body: object) -> None:
        self._media: list[Encoded] = []
        self._mark = ""
        self._json = to_bytes(body, self._stand_in)
        self._encodings: list[bytes] = []

    @classmethod
    async def of(cls, body: object) -> Self:
        """Make one, and let other tasks run after each part that has had to be encoded."""
        content = cls(body)
        for each in content._media:
            if (encoding := _encodings.get(each.part)) is None:
                encoding = _encodings[each.part] = _encode(each.part)
                await trio.lowlevel.checkpoint()
            content._encodings.append(encoding)
        return content

    @property
    def size_of_media(self) -> int:
        return sum(map(len, self._encodings))

    def for_httpx(self) -> tuple["bytes | _Pieces", dict[str, str]]:
        """Return a request's `content`, and its headers. Some servers refuse a chunked body."""
        if not self._media:
            return self._json, {}
        first, *rest = self._json.split(self._mark.encode())
        pieces = [first]
        for number, after in zip(rest[::2], rest[1::2], strict=True):
            pieces += [self._encodings[int(number)], after]
        return _Pieces(pieces), {"Content-Length": str(sum(map(len, pieces)))}

    def parsed(self) -> Any:
        """Return a copy of the body as plain JSON values, for a client that encodes it itself."""
        return json.loads(self._json, object_hook=self._filled_in if self._media else None)

    def _stand_in(self, value: Any) -> object:
        if not isinstance(value, Encoded):
            return dict(value)
        # Nobody can know the mark, so no text of a user's or a model's has it.
        self._mark = self._mark or os.urandom(16).hex()
        self._media.append(value)
        return f"{value.prefix}{self._mark}{len(self._media) - 1}{self._mark}"

    def _filled_in(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        filled = dict(fields)
        for name, value in fields.items():
            if isinstance(value, str) and value.endswith(self._mark):
                prefix, number, _ = value.split(self._mark)
                url = getattr(self._media[int(number)].part, "url", None)
                filled[name] = url or prefix + self._encodings[int(number)].decode()
        return filled


class _Pieces:
    """Bytes for httpx to send one by one. A generator would need closing after a cancel."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = pieces
        self._left: Iterator[bytes] = iter(())

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._left = iter(self._pieces)
        return self

    async def __anext__(self) -> bytes:
        if (piece := next(self._left, None)) is None:
            raise StopAsyncIteration
        return piece


def _encode(part: Media) -> bytes:
    if part.data is None:
        return to_bytes(getattr(part, "url", ""))[1:-1]
    return base64.b64encode(part.data)


def strict_json(value: object, default: Any = dict) -> str:
    """Write JSON in which NaN and the infinities are null."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=default)
    except ValueError:
        finite = json.loads(json.dumps(value, default=default), parse_constant=lambda _: None)
        return json.dumps(finite, ensure_ascii=False)


def to_bytes(value: object, default: Any = dict) -> bytes:
    """Write strict JSON as UTF-8. Most servers refuse a lone surrogate, so it becomes U+FFFD."""
    text = strict_json(value, default)
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace").encode()
