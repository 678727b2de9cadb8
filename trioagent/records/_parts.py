"""The parts that messages are made of, and the check of what a user sends.

A user's message holds text, images and files. A model's holds text, reasoning and tool calls. A
tool's result may have images and files beside its value.
"""

import base64
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import attrs
from attrs.validators import instance_of, optional

from ._limits import MAX_MESSAGE_SIZE, MAX_PARTS_PER_MESSAGE, MIB
from ._values import to_text


@attrs.frozen
class Text:
    """Plain text."""

    text: str = attrs.field(validator=instance_of(str))


@attrs.frozen
class Image:
    """An image: its bytes, or a URL for the model's server to fetch."""

    data: bytes | None = attrs.field(
        default=None, validator=optional(instance_of(bytes)), repr=False
    )
    media_type: str = attrs.field(default="image/png", validator=instance_of(str))
    url: str | None = attrs.field(default=None, validator=optional(instance_of(str)), kw_only=True)

    def __attrs_post_init__(self) -> None:
        if (self.data is None) == (self.url is None):
            raise ValueError("an Image takes either its bytes or url=..., and not both")

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        return _pydantic_schema(cls)


@attrs.frozen
class File:
    """A document, such as a PDF."""

    data: bytes = attrs.field(validator=instance_of(bytes), repr=False)
    media_type: str = attrs.field(default="application/pdf", validator=instance_of(str))
    name: str = attrs.field(default="file", validator=instance_of(str), kw_only=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        return _pydantic_schema(cls)


@attrs.frozen
class Reasoning:
    """A model's thinking. `extra` is JSON that its provider needs back, such as a signature."""

    text: str = attrs.field(validator=instance_of(str))
    extra: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True)


@attrs.frozen(kw_only=True)
class ToolCall:
    """A model's request to run a tool.

    The runtime sets `kind`, and `id` unless that is a `CallStream`'s. `error` says why the
    arguments could not be read, and such a call is never run. `extra` is JSON that the provider
    needs back.
    """

    id: str = ""
    name: str
    args: Mapping[str, Any] = attrs.field(factory=dict)
    kind: Literal["plain", "background", "stop"] = "plain"
    error: str | None = None
    extra: Mapping[str, Any] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Citation:
    """A source that a reply names. `quote` is what the source says, if the server gives that.

    `start` and `end` are the characters of the message's `text` that it backs, if that is known.
    """

    url: str | None = attrs.field(default=None, validator=optional(instance_of(str)))
    title: str | None = attrs.field(default=None, validator=optional(instance_of(str)))
    quote: str | None = attrs.field(default=None, validator=optional(instance_of(str)))
    start: int | None = attrs.field(default=None, validator=optional(instance_of(int)))
    end: int | None = attrs.field(default=None, validator=optional(instance_of(int)))


Media: TypeAlias = Image | File
UserPart: TypeAlias = Text | Image | File
ModelPart: TypeAlias = Text | Reasoning | ToolCall
Message: TypeAlias = str | Sequence[str | UserPart]


def as_stored(part: Media) -> Media:
    """Return a part as it reads back from a store, which knows no subclass."""
    if isinstance(part, File):
        return File(part.data, to_text(part.media_type), name=to_text(part.name))
    return Image(part.data, to_text(part.media_type), url=part.url and to_text(part.url))


def media_to_json(part: Media) -> dict[str, Any]:
    """Return the form that a part has inside an effect's stored result."""
    data = None if part.data is None else base64.b64encode(part.data).decode()
    last = {"name": part.name} if isinstance(part, File) else {"url": part.url}
    return {"data": data, "media_type": part.media_type, **last}


def media_from_json(fields: Any) -> Media:
    match fields:
        case {"data": str(data), "media_type": str(media_type), "name": str(name)}:
            return File(base64.b64decode(data), media_type, name=name)
        case {"data": str(data), "media_type": str(media_type), "url": None}:
            return Image(base64.b64decode(data), media_type)
        case {"data": None, "media_type": str(media_type), "url": str(url)}:
            return Image(None, media_type, url=url)
    raise ValueError("it is no Image or File")


def _pydantic_schema(kind: type) -> Any:
    """Return what lets pydantic take a part as an effect's result or as a field of a model.

    It gives no JSON Schema, because a model cannot be asked for a picture.
    """
    from pydantic_core import core_schema

    instance = core_schema.is_instance_schema(kind)
    stored = core_schema.no_info_plain_validator_function(media_from_json)
    return core_schema.json_or_python_schema(stored, instance)


def to_parts(message: Message) -> tuple[UserPart, ...]:
    """Check a user's message, and return its parts."""
    items = message if isinstance(message, list | tuple) else [message]
    if len(items) > MAX_PARTS_PER_MESSAGE:
        raise ValueError(
            f"the message has {len(items):,} parts, over the limit of {MAX_PARTS_PER_MESSAGE:,}: "
            "join its texts, or let a tool read the data"
        )
    parts: list[UserPart] = []
    for item in items:
        if isinstance(item, str | Text):
            parts.append(Text(to_text(item if isinstance(item, str) else item.text)))
        elif isinstance(item, Image | File):
            parts.append(as_stored(item))
        else:
            raise TypeError(
                "a message is a string, or a list of strings, Text, Image and File: "
                f"got {type(item).__name__}"
            )
    if not parts:
        raise ValueError("the message has no parts: pass a string, or at least one part")
    size = sum(len(p.text if isinstance(p, Text) else p.data or "") for p in parts)
    size += sum(len(p.url or "") for p in parts if isinstance(p, Image))
    if size > MAX_MESSAGE_SIZE:
        raise ValueError(
            f"the message is {size:,} bytes, over the limit of {MAX_MESSAGE_SIZE // MIB} MiB: "
            "send less, or let a tool read the data"
        )
    return tuple(parts)
