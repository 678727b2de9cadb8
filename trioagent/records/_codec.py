"""The stored form of events and rows: JSON objects, with defaults left out.

The class and field names that pass through here are part of the store format.
"""

import base64
from collections.abc import Callable
from typing import Any

import attrs

from ._events import Event, ModelMessage, RunEnded, ToolReport, ToolResult, UserMessage
from ._parts import File, Image, Reasoning, Text, ToolCall
from ._record import RunRow, Usage
from ._status import BUILT_IN_REASONS
from ._values import dumps, loads

_CLASSES: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        *(UserMessage, ModelMessage, ToolResult, ToolReport, RunEnded),
        *(Text, Image, File, Reasoning, ToolCall),
        *BUILT_IN_REASONS,
        Usage,
    )
}


def encode_event(event: Event) -> str:
    return dumps(_pack(event))


def decode_event(text: str) -> Event:
    event: Event = _unpack(loads(text))
    return event


def encode_row(row: RunRow) -> str:
    return dumps(_pack_fields(row, _ROW_FIELDS, {}))


def decode_row(text: str) -> RunRow:
    return RunRow(**_unpack_fields(loads(text)))


def _pack(value: object) -> dict[str, Any]:
    return _pack_fields(value, _FIELDS[type(value)], {"type": type(value).__name__})


def _unpack(data: dict[str, Any]) -> Any:
    return _CLASSES[data.pop("type")](**_unpack_fields(data))


def _pack_fields(
    value: object, fields: list[tuple[str, object]], data: dict[str, Any]
) -> dict[str, Any]:
    for name, default in fields:
        item = getattr(value, name)
        if item is not default and item != default:
            data[name] = _NOT_JSON[name][0](item) if name in _NOT_JSON else item
    return data


def _unpack_fields(data: dict[str, Any]) -> dict[str, Any]:
    for name in data.keys() & _NOT_JSON.keys():
        data[name] = _NOT_JSON[name][1](data[name])
    return data


def _default(field: "attrs.Attribute[Any]") -> object:
    factory = getattr(field.default, "factory", None)
    return field.default if factory is None else factory()


# By field name, how to pack and unpack the values that are not JSON as they stand.
_NOT_JSON: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "parts": (lambda parts: list(map(_pack, parts)), lambda data: tuple(map(_unpack, data))),
    "data": (lambda data: base64.b64encode(data).decode("ascii"), base64.b64decode),
    "reason": (_pack, _unpack),
    "usage": (_pack, _unpack),
    "removed_keys": (list, tuple),
    "updates": (list, tuple),
}
_FIELDS = {
    cls: [(field.name, _default(field)) for field in attrs.fields(cls)] for cls in _CLASSES.values()
}
_ROW_FIELDS = [(name, RunRow._field_defaults.get(name, attrs.NOTHING)) for name in RunRow._fields]
