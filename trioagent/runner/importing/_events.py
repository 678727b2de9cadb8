"""Checking the fields of an event that the runtime has not made itself.

An imported event gets the checks and limits that a live one has had on its way in. Otherwise one
bad value could be stored, and make its whole session unreadable.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from ...models._reply import checked_reply
from ...records._codec import decode_event, encode_event
from ...records._errors import ModelError
from ...records._events import Event, ModelMessage, ToolReport, ToolResult, Trim, Usage, UserMessage
from ...records._limits import MAX_MESSAGE_SIZE
from ...records._parts import Citation, File, Image, ModelPart, Text, ToolCall, to_parts
from ...records._request import ModelReply
from ...records._state import Actions, is_stored
from ...records._values import to_json_value, to_name, to_text
from ...tools._context import check_seconds, to_imported_change

# The year 10000, which no `datetime` holds.
_END_OF_TIME = 253_402_300_800


def checked_event(event: Event) -> Event:
    """Return a copy of the event as it would read back from a store."""
    if not isinstance(event, Event):
        raise TypeError(f"it is a {type(event).__name__}, and no event")
    fields: dict[str, Any] = {}
    checks = _INNER_CHECKS if isinstance(event.branch, str) and event.host is not None else _CHECKS
    for field in attrs.fields(type(event)):
        value = getattr(event, field.name)
        if not isinstance(value, _TYPES.get(field.type, object)):
            raise TypeError(f"its {field.name} cannot be a {type(value).__name__}")
        if check := checks.get(field.name):
            fields[field.name] = check(value, f"its {field.name}")
    if isinstance(event, UserMessage):
        fields["parts"] = to_parts(event.parts)
    elif isinstance(event, ModelMessage):
        fields["parts"] = _model_parts(event, checks["call_id"])
    elif isinstance(event, ToolResult | ToolReport):
        fields["parts"] = _only(Text, Image, File)(event.parts, "its parts")
    with contextlib.suppress(KeyError):
        return decode_event(encode_event(attrs.evolve(event, **fields)))
    raise TypeError(f"no store holds such a {type(event).__name__}")


def _model_parts(
    message: ModelMessage, check_id: Callable[[str, str], str]
) -> tuple[ModelPart, ...]:
    if message.interrupted and message.calls:
        raise ValueError("an interrupted message makes no calls")
    try:
        parts = checked_reply(ModelReply(message.parts)).parts
    except ModelError as error:
        raise ValueError(str(error)) from None
    return tuple(
        attrs.evolve(part, id=check_id(given.id, "the id of a call"), kind=given.kind)
        if isinstance(part, ToolCall) and isinstance(given, ToolCall)
        else part
        for given, part in zip(message.parts, parts, strict=True)
    )


def _call_id(call_id: str, what: str) -> str:
    if not (to_name(call_id, what).isascii() and call_id.isprintable()):
        raise ValueError(f"{what} must be printable ASCII")
    return call_id


def _timestamp(when: float | None, what: str) -> float | None:
    if not (when is None or (isinstance(when, int | float) and 0 <= when < _END_OF_TIME)):
        raise ValueError(f"{what} must be Unix time in seconds, or None")
    return when


def _state_delta(delta: Mapping[str, Any], what: str) -> Mapping[str, Any]:
    return to_imported_change(delta, what).only(is_stored).delta


def _keys(keys: tuple[str, ...], what: str) -> tuple[str, ...]:
    if not (isinstance(keys, tuple | list) and all(isinstance(key, str) for key in keys)):
        raise TypeError(f"{what} must be a tuple of strings")
    return tuple(keys)


def _only(*kinds: type) -> Callable[[Any, str], tuple[Any, ...]]:
    """Return the check of a field that holds any number of objects of these classes."""

    def check(items: Any, what: str) -> tuple[Any, ...]:
        if not (isinstance(items, tuple | list) and all(type(item) in kinds for item in items)):
            raise TypeError(f"{what} must be a tuple of {', '.join(k.__name__ for k in kinds)}")
        return tuple(items)

    return check


def _usage(usage: Usage | None, what: str) -> Usage | None:
    if usage and not all(isinstance(count, int | None) for count in attrs.astuple(usage)):
        raise TypeError(f"{what} must hold whole numbers")
    return usage


# The annotations that `isinstance` can check.
_TYPES: dict[object, Any] = {
    kind: kind
    for kind in (str, int, bool, Usage, Actions, str | None, int | None, Usage | None, Trim | None)
}
_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    **dict.fromkeys(("run_id", "author"), to_name),
    **dict.fromkeys(("value", "updates", "details", "output", "shared"), to_json_value),
    "data": lambda data, what: to_json_value(data, what, 2 * MAX_MESSAGE_SIZE),
    **dict.fromkeys(("args", "full_args"), to_json_value),
    "call_id": _call_id,
    **dict.fromkeys(("timestamp", "deadline", "asked_at", "started_at", "stopped_at"), _timestamp),
    "citations": _only(Citation),
    "timeout": lambda seconds, what: seconds and check_seconds(seconds, what),
    "state_delta": _state_delta,
    **dict.fromkeys(("removed_keys", "waits"), _keys),
    "usage": _usage,
}
# A guest's own code chooses the ids of its questions and calls. Our clients never send those to a
# provider, so they can be any text.
_INNER_CHECKS = _CHECKS | {"call_id": lambda call_id, what: to_text(call_id)}
