"""How the front ends show values to a script: as JSON that the strictest parser takes."""

import base64
import json
import math
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import attrs

from . import Answer, ModelMessage, Question, Receipt, Usage, UserMessage

_SURROGATE = re.compile(r"[\ud800-\udfff]")


def to_json(value: object) -> str:
    """Return one line of ASCII."""
    return json.dumps(_plain(value), allow_nan=False)


def fields_of(value: Any) -> dict[str, Any]:
    """Return the fields of a record, an event, a part or a reason, after its `type`."""
    fields = attrs.asdict(value, recurse=False, filter=lambda field, _: field.name[0] != "_")
    if isinstance(value, UserMessage | ModelMessage):
        fields["text"] = value.text
    elif isinstance(value, Question | Answer):
        fields["id"] = value.id
    return fields if isinstance(value, Receipt | Usage) else {"type": type(value).__name__} | fields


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
