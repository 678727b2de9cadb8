"""The JSON that the server and the command line write, in a form that any parser takes.

It has no NaN and no half of a surrogate pair. It leaves out secret answers, the data of notes and
the bytes of a result's media.
"""

import base64
import json
import math
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import attrs

from . import (
    Answer,
    Event,
    File,
    Image,
    ModelMessage,
    Note,
    Question,
    Receipt,
    ToolReport,
    ToolResult,
    ToolUpdate,
    Usage,
    UserMessage,
)

_SURROGATE = re.compile(r"[\ud800-\udfff]")
# This matches an encrypted answer: every Fernet token has this start, and at least this length.
_ENCRYPTED = re.compile(r"gAAAAA[\w=-]{90,}")


def to_json(value: object) -> str:
    """Return a value as JSON, in one line of ASCII."""
    return json.dumps(_plain(value), allow_nan=False)


def fields_of(value: Any) -> dict[str, Any]:
    """Return the public fields of a record, an event, a part or a reason, with its `type` first."""
    fields = attrs.asdict(value, recurse=False, filter=lambda field, _: field.name[0] != "_")
    if isinstance(value, UserMessage | ModelMessage):
        fields["text"] = value.text
    elif isinstance(value, Question | Answer):
        fields["id"] = value.id
        if isinstance(value, Answer) and is_secret(value):
            fields["value"] = None
    elif isinstance(value, ToolResult | ToolReport | ToolUpdate):
        fields["parts"] = list(map(_without_bytes, value.parts))
    elif isinstance(value, Note):
        del fields["data"]  # It is a guest's own bookkeeping, and may be large or hold a secret.
    if isinstance(value, Event) and (host := value.host) is not None:
        fields["host"] = host
    return fields if isinstance(value, Receipt | Usage) else {"type": type(value).__name__} | fields


def is_secret(answer: Answer) -> bool:
    """Return whether an answer is stored encrypted, as that to a sign-in is."""
    match answer.value:
        case {"sealed": str(token), **rest}:
            return not rest and _ENCRYPTED.fullmatch(token) is not None
    return False


def _without_bytes(part: object) -> dict[str, Any]:
    """Describe a part of a result, with the size of its data in place of the data.

    A session may have hundreds of pictures, so a client fetches each one separately.
    """
    fields = fields_of(part)
    if isinstance(part, Image | File):
        del fields["data"]
        fields["size"] = None if part.data is None else len(part.data)
        if (fields.get("url") or "").startswith("data:"):
            fields["url"] = None
    return fields


def _plain(value: object) -> object:
    # The commonest kinds come first, because a result may hold a million values.
    match value:
        case str():
            return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
        case float():
            return value if math.isfinite(value) else None
        case None | int():
            return value
        case list() | tuple():
            return [_plain(item) for item in value]
        case dict() | Mapping():
            return {_plain(key): _plain(item) for key, item in value.items()}
        case bytes():
            return base64.b64encode(value).decode()
        case datetime():
            return value.isoformat()
    if attrs.has(type(value)):
        return _plain(fields_of(value))
    import pydantic_core  # Only a typed output gets here, and that has loaded it.

    return _plain(pydantic_core.to_jsonable_python(value, fallback=str))
