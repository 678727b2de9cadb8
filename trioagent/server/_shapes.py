"""This module turns the type of a response into the pydantic type that describes its JSON.

Records and events are attrs classes, which `trioagent._json` writes. Their descriptions are made
from those very classes, so a new field or event is described without a word here. Only the few
places where `fields_of` shows more or less than a class has are listed.
"""

import functools
import inspect
import operator
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import attrs
from pydantic import Field, create_model
from typing_extensions import TypeAliasType, is_typeddict

import trioagent

from .. import (
    Answer,
    Event,
    File,
    Image,
    ModelMessage,
    Note,
    Question,
    Receipt,
    StateEvent,
    StopReason,
    Text,
    ToolReport,
    ToolResult,
    ToolUpdate,
    Usage,
    UserMessage,
)

_BASE64 = Annotated[str, Field(json_schema_extra={"contentEncoding": "base64"})]
_HOST = str, Field(default_factory=str, description="Only if ADK has made it: its step or call.")


def shape_of(kind: Any) -> Any:
    """Return a type for pydantic that describes how values of the type `kind` are sent."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return _any_of(*map(shape_of, arguments))
    if origin is Annotated:
        return Annotated[shape_of(arguments[0]), *arguments[1:]]
    if origin in (list, tuple):
        items = [shape_of(each) for each in arguments if each is not ...]
        is_pair = origin is tuple and arguments[-1] is not ...
        return types.GenericAlias(tuple if is_pair else list, tuple(items))
    if origin in (dict, Mapping):
        return types.GenericAlias(dict, (str, shape_of(arguments[1])))
    if kind is Event:
        return _any_event()
    if is_typeddict(kind) or attrs.has(origin or kind):
        return _model_of(origin or kind)
    if isinstance(kind, typing.TypeVar):
        return Any
    return _BASE64 if kind is bytes else kind


def _any_of(*kinds: Any) -> Any:
    return functools.reduce(operator.or_, kinds)


@functools.cache
def _any_event() -> Any:
    exported = (getattr(trioagent, name) for name in trioagent.__all__)
    events: list[Any] = [
        each for each in exported if isinstance(each, type) and issubclass(each, Event)
    ]
    models = [_model_of(each) for each in events if each not in (Event, StateEvent)]
    return _named("Event", Annotated[_any_of(*models), Field(discriminator="type")])


def _named(name: str, kind: Any) -> Any:
    make: Any = TypeAliasType
    return make(name, kind)


@functools.cache
def _model_of(kind: Any) -> Any:
    return _model(kind.__name__, kind, dict(_fields_of(kind)))


def _model(name: str, kind: Any, fields: dict[str, Any]) -> Any:
    # The rest of a docstring is about the class in Python.
    about = inspect.cleandoc(kind.__doc__ or "").partition("\n\n")[0]
    return create_model(name, __doc__=about, **fields)


def _fields_of(kind: Any) -> Iterator[tuple[str, Any]]:
    hints = typing.get_type_hints(kind, include_extras=True)
    if is_typeddict(kind):
        yield from ((name, shape_of(hint)) for name, hint in hints.items())
        return
    if kind not in (Receipt, Usage):
        # A program may have reasons of its own, and each is shown by the name of its class.
        yield "type", str if kind is StopReason else Literal[kind.__name__]
    for field in attrs.fields(kind):
        if field.name == "parts" and kind in (ToolResult, ToolReport, ToolUpdate):
            yield "parts", types.GenericAlias(list, _any_of(*map(_in_result, (Text, Image, File))))
        elif field.name[0] != "_" and (kind, field.name) != (Note, "data"):
            yield field.name, shape_of(hints[field.name])
    if kind in (UserMessage, ModelMessage):
        yield "text", str
    if kind in (Question, Answer):
        yield "id", str
    if issubclass(kind, Event):
        yield "host", _HOST


@functools.cache
def _in_result(kind: Any) -> Any:
    """Describe a part of a tool's result, which has its `size` in place of its bytes."""
    if kind is Text:
        return _model_of(Text)
    fields = {name: each for name, each in _fields_of(kind) if name != "data"}
    return _model(f"{kind.__name__}InResult", kind, fields | {"size": int | None})
