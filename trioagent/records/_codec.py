"""The stored form of events and rows: JSON objects, with defaults left out.

The class and field names that pass through here are part of the store format.
"""

import base64
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from ._events import (
    AgentEnded,
    AgentStarted,
    Answer,
    Correction,
    Event,
    ModelMessage,
    Question,
    RunEnded,
    Summary,
    ToolReport,
    ToolResult,
    UserMessage,
)
from ._parts import File, Image, Reasoning, Text, ToolCall
from ._record import RunRow, Usage
from ._state import Actions
from ._status import BUILT_IN_REASONS
from ._values import dumps, loads

_CLASSES: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        *(UserMessage, ModelMessage, ToolResult, ToolReport, RunEnded),
        *(AgentStarted, AgentEnded, Question, Answer, Correction, Summary),
        *(Text, Image, File, Reasoning, ToolCall),
        *BUILT_IN_REASONS,
        *(Usage, Actions),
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


def _pack_all(values: Iterable[object]) -> list[dict[str, Any]]:
    return list(map(_pack, values))


def _unpack_all(data: Iterable[dict[str, Any]]) -> tuple[Any, ...]:
    return tuple(map(_unpack, data))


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
    "parts": (_pack_all, _unpack_all),
    "questions": (_pack_all, _unpack_all),
    "actions": (_pack, _unpack),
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
