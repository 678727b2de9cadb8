"""Taking the pictures and files out of what a tool gives, and the words that stand for them.

A result is stored as a JSON `value` and its media `parts`. The value has a label in the place of
each part, so whoever reads only the value still learns that the part was there. That goes for a
terminal, a span, a summary, a model of the user's own, and a worker of the first release.
"""

import base64
import collections
import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any, NamedTuple

import attrs

from ._events import Event, ToolReport, ToolResult, UserMessage
from ._limits import MAX_MESSAGE_SIZE, MAX_NAME_LENGTH, MAX_PARTS_PER_MESSAGE, MAX_VALUE_DEPTH, MIB
from ._parts import File, Image, Media, Text, UserPart, as_stored
from ._values import to_json_value, to_readable

logger = logging.getLogger("trioagent")

# Plain bytes are stored as a file of this type. Nothing says what they are, so no model gets them.
_UNKNOWN_TYPE = "application/octet-stream"

_LONGEST_URL_SHOWN = 2000
_SCALARS = frozenset({type(None), bool, int, float, str})
_BYTES = (bytes, bytearray, memoryview)
_MEDIA = (Image, File, *_BYTES)
_COLLECTIONS = (list, tuple, collections.deque, Set, ValuesView)


class Split(NamedTuple):
    """A value with labels in the places of its `parts`. `remarks` are for the tool's author."""

    value: Any
    parts: tuple[Media, ...] = ()
    remarks: Sequence[str] = ()


def split_media(value: object, limit: int = MAX_MESSAGE_SIZE) -> Split:
    """Take the media out of a value. What does not fit in `limit` bytes is only named."""
    if type(value) in _SCALARS:
        return Split(value)
    splitter = _Splitter(limit)
    rest = replace_media(value, splitter.take)
    return Split(rest, tuple(splitter.parts), list(splitter.remarks))


def replace_media(value: object, replace: Callable[[Any], object]) -> Any:
    """Return a value with `replace` applied to its media and bytes, or itself if it has none."""
    try:
        return _replaced(value, replace, MAX_VALUE_DEPTH) if _holds_media(value) else value
    except _TooDeep:  # Turning it into JSON gives the error.
        return value


def check_for_media(value: object, what: str) -> None:
    """Refuse a picture or a file in a value that is stored as plain JSON.

    An `Image` that is only a URL can be stored so. It gets a warning, because no model will see it.
    """

    def check(item: object) -> None:
        if isinstance(item, Image | File):
            text = f"{what} is JSON, so no model would see {describe_media(item)} in it"
            text += ": have a tool return that, or send it in a message"
            if item.data is not None:
                raise TypeError(text)
            logger.warning("%s", text)

    replace_media(value, check)


def media_in(message: Event) -> list[Media]:
    parts = message.parts if isinstance(message, (UserMessage, ToolResult, ToolReport)) else ()
    return [part for part in parts if not isinstance(part, Text)]


def describe_media(part: Media) -> str:
    kind = part.media_type[:MAX_NAME_LENGTH]
    if isinstance(part, File):
        return f"the file {part.name[:MAX_NAME_LENGTH]!r} ({kind})"
    return "an image given by its URL" if part.url else f"an image ({kind})"


def label_of(part: Media) -> str:
    """Return what stands for a part in a value. Stored values have it, so it must not change."""
    about = f"{part.media_type[:MAX_NAME_LENGTH]}, {len(part.data or b''):,} bytes"
    if isinstance(part, File):
        return f"[File {part.name[:MAX_NAME_LENGTH]}: {about}]"
    if part.url is None:
        return f"[Image: {about}]"
    is_shown = len(part.url) <= _LONGEST_URL_SHOWN and not part.url.startswith("data:")
    return f"[Image at {part.url if is_shown else 'a URL'}]"


def left_out(part: Media, why: str) -> Text:
    """Return what a model is told in place of a part."""
    return Text(f"[Left out here, because {why}: {describe_media(part)}]")


def without_plain_bytes(parts: Sequence[UserPart]) -> tuple[UserPart, ...]:
    """Return a result's parts as any model is to be sent them."""
    return tuple(
        left_out(part, "its type is unknown")
        if isinstance(part, File) and part.media_type == _UNKNOWN_TYPE
        else part
        for part in parts
    )


def size_of(part: Media) -> int:
    return len(part.data or b"") + len(getattr(part, "url", None) or "")


def in_reading_order(value: Any, parts: Sequence[UserPart]) -> Iterator[UserPart]:
    """Yield a value as text, with its parts. In a list, each part follows its own label."""
    waiting = [part for part in reversed(parts) if not isinstance(part, Text)]
    for item in value if isinstance(value, list) else [value]:
        if (text := item if isinstance(item, str) else to_readable(item)).strip():
            yield Text(text)
        if waiting and item == label_of(waiting[-1]):
            yield waiting.pop()
    yield from reversed(waiting)
    yield from (part for part in parts if isinstance(part, Text))


class _TooDeep(Exception):
    """A value contains itself, or is nested too deeply to be stored."""


def _holds_media(value: object, depth: int = MAX_VALUE_DEPTH) -> bool:
    if type(value) in _SCALARS:
        return False
    if depth < 0:
        raise _TooDeep
    if isinstance(value, _MEDIA):
        return True
    for item in _items_of(value):
        if type(item) not in _SCALARS and _holds_media(item, depth - 1):
            return True
    return False


def _items_of(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, _COLLECTIONS):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if _is_model(value):
        return [*vars(value).values(), *(value.model_extra or {}).values()]
    if dataclasses.is_dataclass(kind := type(value)):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return attrs.astuple(value, recurse=False) if attrs.has(kind) else ()


def _is_model(value: object) -> bool:
    return "pydantic" in sys.modules and isinstance(value, sys.modules["pydantic"].BaseModel)


def _replaced(value: Any, replace: Callable[[Any], object], depth: int) -> Any:
    if isinstance(value, Text):
        return value.text
    if isinstance(value, _MEDIA):
        return replace(value)
    if not _holds_media(value, depth):
        return value
    if isinstance(value, Mapping):
        return {key: _replaced(item, replace, depth - 1) for key, item in value.items()}
    if isinstance(value, _COLLECTIONS):
        return [_replaced(item, replace, depth - 1) for item in value]
    return _replaced(_fields_of(value, depth), replace, depth - 1)


def _fields_of(record: Any, depth: int) -> Any:
    """Return as much of a record as it lets out: pydantic may exclude a field, or mask it."""
    if attrs.has(type(record)):
        return attrs.asdict(record, recurse=False)
    from ._pydantic_values import Fallback, dump_dataclass, dump_model

    # These labels only let pydantic finish its dump. A field that no serializer has changed comes
    # back with its original media, which the caller then replaces.
    def with_labels(item: object) -> Any:
        return to_json_value(_replaced(item, _Splitter(MAX_MESSAGE_SIZE).take, depth - 1), "it")

    return (dump_model if _is_model(record) else dump_dataclass)(record, Fallback(with_labels))


def _with_its_bytes(part: Media) -> Media:
    """Decode a data URL, so that its picture is stored, sent and served as any other is."""
    url = part.url if isinstance(part, Image) else None
    head, found, body = (url or "").partition(";base64,")
    if found and head.startswith("data:"):
        with contextlib.suppress(ValueError):
            return Image(base64.b64decode(body), head.removeprefix("data:"))
    return part


@attrs.define
class _Splitter:
    _limit: int
    _size: int = 0
    parts: list[Media] = attrs.Factory(list)
    remarks: dict[str, None] = attrs.Factory(dict)

    def take(self, given: Media | bytes | bytearray | memoryview) -> str:
        part: Media
        if isinstance(given, Image | File):
            part = _with_its_bytes(as_stored(given))
        else:
            part = File(bytes(given), _UNKNOWN_TYPE, name="bytes")
            remark = (
                "plain bytes, which no model is shown: decode them, or return "
                "Image(data, media_type) or File(data, media_type)"
            )
            self.remarks[remark] = None
        if len(self.parts) >= MAX_PARTS_PER_MESSAGE:
            over = f"{MAX_PARTS_PER_MESSAGE:,} pictures and files"
        elif self._size + size_of(part) > self._limit:
            over = f"{self._limit // MIB} MiB of media"
        else:
            self._size += size_of(part)
            self.parts.append(part)
            return label_of(part)
        self.remarks[f"over {over}, so the model is only told of the rest: give less"] = None
        return left_out(part, f"its {size_of(part):,} bytes go over the limit of {over}").text
