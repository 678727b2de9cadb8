"""The stored form of events and rows: JSON objects, with defaults left out.

The names, order and defaults of the fields that pass through here are part of the store format.
So is the exact text of an encoded user message, because the id of a nested run is derived from
it.

Two releases can share a store during a deploy, so a reader ignores any field that a later release
has added. If such a field is at the top level of a row, it is also written back unchanged. So a new
field that must survive an older worker's write belongs at the top level of the row.
"""

import base64
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import attrs

from ._effects import EffectRow
from ._events import (
    AgentEnded,
    AgentStarted,
    Answer,
    Correction,
    EffectNotice,
    Event,
    ModelMessage,
    Note,
    Question,
    Resting,
    RunEnded,
    Sleep,
    Summary,
    TimeUp,
    ToolReport,
    ToolResult,
    Trim,
    Usage,
    UserMessage,
    Withdrawn,
)
from ._lifecycle import BUILT_IN_REASONS
from ._linger import Linger
from ._media import media_in, size_of
from ._parts import Citation, File, Image, Reasoning, Text, ToolCall
from ._rows import Ownership, RunRow
from ._state import Actions
from ._values import dumps, loads

_CLASSES: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        *(UserMessage, ModelMessage, ToolResult, ToolReport, RunEnded),
        *(AgentStarted, AgentEnded, Question, Answer, Correction, Summary),
        *(Sleep, TimeUp, Withdrawn, Resting, EffectNotice, Note),
        *(Text, Image, File, Reasoning, ToolCall, Citation),
        *BUILT_IN_REASONS,
        *(Usage, Actions, Linger, Trim),
    )
}

# How many characters from the end of a row `decode_ownership` is given.
ROW_TAIL = 300
_NUMBER = r"(\d+(?:\.\d+)?)"
_OWNERSHIP = re.compile(rf'"owner":"([\w.]+)","lease":{_NUMBER},"seen_at":{_NUMBER}[,}}]')


class UnknownKind(ValueError):
    """Something stored is of a class that this release does not have."""


class _Layout(NamedTuple):
    """The fields of one class, worked out once so that packing an object need not inspect it."""

    names: Sequence[str]
    defaults: Sequence[object]
    values_of: Callable[[Any], Iterable[object]]
    # Those of `names` that are in `_NOT_JSON`.
    special: Sequence[str]


def encode_event(event: Event) -> str:
    return dumps(_pack(event))


def decode_event(text: str) -> Event:
    event: Event = _unpack(loads(text))
    return event


def stored_size(event: Event) -> int:
    """Return about how long an event's stored text is, without encoding its media."""
    if not (isinstance(event, UserMessage | ToolResult | ToolReport) and media_in(event)):
        return len(encode_event(event))
    texts = tuple(part for part in event.parts if isinstance(part, Text))
    media = sum(map(size_of, media_in(event))) * 4 // 3
    return media + len(encode_event(attrs.evolve(event, parts=texts)))


def encode_row(row: RunRow) -> str:
    differ = map(operator.ne, row, _ROW_DEFAULTS)
    data = _pack_fields(dict(compress(zip(RunRow._fields, row, strict=True), differ)), _ROW_SPECIAL)
    return dumps(data | data.pop("unknown") if row.unknown else data)


def decode_row(text: str) -> RunRow:
    data = _unpack_fields(loads(text), _ROW_SPECIAL)
    if not data.keys() >= _ROW_REQUIRED:
        raise ValueError("a run's row is incomplete")
    if not data.keys() <= _ROW_FIELDS:
        data["unknown"] = {name: data[name] for name in data if name not in _ROW_FIELDS}
    return RunRow._make(map(data.get, RunRow._fields, _ROW_DEFAULTS))


def encode_effect(effect: EffectRow) -> str:
    defaults = EffectRow._field_defaults
    fields = zip(EffectRow._fields, effect, strict=True)
    # `!=` takes 0 and False for the same, but no result is lost by that: its default is None.
    return dumps({name: value for name, value in fields if value != defaults.get(name, ...)})


def decode_effect(text: str) -> EffectRow:
    data = loads(text)
    return EffectRow(**{name: data[name] for name in EffectRow._fields if name in data})


def decode_ownership(run_id: str, tail: str) -> Ownership:
    """Read a run's owner from the last `ROW_TAIL` characters of its row. It may find none.

    The three fields stand together near the end of a row, after all that a user's data can be in.
    So the last `seen_at` is the row's own, and a database need not parse or send the rest.
    """
    found = _OWNERSHIP.match(tail, max(tail.rfind('"owner":'), 0))
    if found is None or '"seen_at":' in tail[found.end() :]:
        return Ownership(run_id)
    return Ownership(run_id, found[1], float(found[2]), float(found[3]))


def _pack(value: object) -> dict[str, Any]:
    names, defaults, values_of, special = _LAYOUTS[type(value)]
    data = {
        name: item
        for name, item, default in zip(names, values_of(value), defaults)  # noqa: B905
        if item is not default and item != default
    }
    return _pack_fields(data, special)


def _unpack(data: dict[str, Any]) -> Any:
    if (kind := _CLASSES.get(name := data.pop("type"))) is None:
        raise UnknownKind(name)
    fields = _unpack_fields(data, _LAYOUTS[kind].special)
    try:
        return kind(**fields)
    except TypeError:
        return kind(**{name: fields[name] for name in _LAYOUTS[kind].names if name in fields})


def _pack_all(values: Iterable[object]) -> list[dict[str, Any]]:
    return list(map(_pack, values))


def _unpack_all(data: Iterable[dict[str, Any]]) -> tuple[Any, ...]:
    return tuple(map(_unpack, data))


def _pack_fields(data: dict[str, Any], special: Iterable[str]) -> dict[str, Any]:
    for name in special:
        if name in data:
            data[name] = _NOT_JSON[name][0](data[name])
    return data


def _unpack_fields(data: dict[str, Any], special: Iterable[str]) -> dict[str, Any]:
    for name in special:
        if name in data:
            data[name] = _NOT_JSON[name][1](data[name])
    return data


def _layout_of(kind: type) -> _Layout:
    fields = attrs.fields(kind)
    return _Layout(
        ["type", *(field.alias for field in fields)],
        [None, *map(_default, fields)],
        operator.attrgetter("__class__.__name__", *(field.name for field in fields)),
        [field.alias for field in fields if field.alias in _NOT_JSON and field.type is not Any],
    )


def _default(field: "attrs.Attribute[Any]") -> object:
    factory = getattr(field.default, "factory", None)
    return field.default if factory is None else factory()


# By field name, how to pack and unpack the values that are not JSON as they stand.
_NOT_JSON: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "parts": (_pack_all, _unpack_all),
    "citations": (_pack_all, _unpack_all),
    "questions": (_pack_all, _unpack_all),
    "answers": (_pack_all, _unpack_all),
    "held_back": (_pack_all, _unpack_all),
    "actions": (_pack, _unpack),
    "data": (lambda data: base64.b64encode(data).decode("ascii"), base64.b64decode),
    "reason": (_pack, _unpack),
    "linger": (_pack, _unpack),
    "trim": (_pack, _unpack),
    "usage": (_pack, _unpack),
    "usage_elsewhere": (
        lambda usages: {run_id: _pack(usage) for run_id, usage in usages.items()},
        lambda data: {run_id: _unpack(usage) for run_id, usage in data.items()},
    ),
    "removed_keys": (list, tuple),
    "results": (list, tuple),
    "updates": (list, tuple),
    "overtaken": (list, tuple),
    "undoer": (list, tuple),
    "waits": (list, tuple),
}
_LAYOUTS = {kind: _layout_of(kind) for kind in _CLASSES.values()}

_ROW_FIELDS = frozenset(RunRow._fields)
_ROW_REQUIRED = _ROW_FIELDS - RunRow._field_defaults.keys()
_ROW_DEFAULTS = [RunRow._field_defaults.get(name) for name in RunRow._fields]
_ROW_SPECIAL = [name for name in RunRow._fields if name in _NOT_JSON]
