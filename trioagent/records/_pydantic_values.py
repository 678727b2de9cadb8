"""Turning pydantic's models, and dataclasses that may use pydantic, into JSON.

pydantic decides which fields a dataclass shows, and what a custom serializer makes of each. But
pydantic writes times, durations, sets and keys differently from `_values.py`, and such a value must
be stored in the same form in every kind of dataclass. That form must never change, because a resume
compares values with stored ones. So wherever no serializer has changed a value, the original is put
back into pydantic's dump, for `_values.py` to convert.

A `BaseModel` is different: it is always stored in pydantic's form.

This module imports pydantic, so it is loaded only for a value that may need it.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pydantic
import pydantic_core
from pydantic.fields import FieldInfo

_LISTS = list, tuple, collections.deque
_ANY = pydantic.TypeAdapter[Any](Any)


class _AnyName(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, item: object) -> type:
        return cls


class _Unknown(metaclass=_AnyName):
    """Stands for a name that only a type checker sees, so that other fields keep their rules."""


class Fallback:
    """Converts the values that pydantic does not know, each only once.

    pydantic is asked about one value several times. Without this cache, and without
    `raise_its_error`, the time would multiply at each level of a value that contains itself.
    """

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert
        # By id. Each value is kept too, so that no other gets its id.
        self._done: dict[int, tuple[Any, Any]] = {}
        self._error: Exception | None = None

    def __call__(self, value: Any) -> Any:
        self.raise_its_error()
        if id(value) not in self._done:
            try:
                self._done[id(value)] = value, self._convert(value)
            except (ValueError, TypeError) as error:
                self._error = error
                raise
        return self._done[id(value)][1]

    def raise_its_error(self) -> None:
        if self._error is not None:
            raise self._error from None


def dump_model(model: pydantic.BaseModel, fallback: Fallback) -> Any:
    try:
        return model.model_dump(mode="json")
    except ValueError:  # It holds a lone surrogate, or a value of an unknown type.
        given = model.model_dump()
    try:
        # Some serializers, such as one that masks a field, run only in JSON mode.
        return _in_our_form(given, model.model_dump(mode="json", fallback=fallback), fallback)
    except (ValueError, TypeError):
        fallback.raise_its_error()
        return given


def dump_dataclass(value: Any, fallback: Fallback) -> Any:
    """Return the fields of a dataclass, obeying any exclusions and serializers of pydantic's."""
    kind: Any = type(value)
    if _declares_for_pydantic(kind) and (adapter := _adapter_of_list(kind)) is not None:
        try:
            [dumped] = adapter.dump_python([value], mode="json", fallback=fallback, warnings=False)
        except ValueError:  # A key holds a lone surrogate, or the value has no JSON at all.
            fallback.raise_its_error()
            [dumped] = adapter.dump_python([value], warnings=False)
        return _fields_in_our_form(value, dumped, fallback)
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if not (isinstance(field.default, FieldInfo) and field.default.exclude)
    }


def dump_other(value: Any) -> Any:
    """Return the JSON of a value such as a URL or an address, or None if pydantic has none."""
    kind: Any = type(value)
    # An iterator may never end, and bytes are media, which pydantic would take for text.
    if isinstance(value, Iterator | bytes | bytearray) or not (adapter := _adapter_of_list(kind)):
        return None
    try:
        return adapter.dump_python([value], mode="json", warnings=False)[0]
    except (ValueError, TypeError):
        return None


def is_secret(value: object) -> bool:
    return isinstance(value, pydantic.Secret | pydantic.SecretStr | pydantic.SecretBytes)


@functools.lru_cache(maxsize=512)
def _adapter_of_list(kind: Any) -> pydantic.TypeAdapter[Any] | None:
    """Return an adapter for `list[kind]`, or None if pydantic cannot make one.

    It is for a list because pydantic refuses a config for the adapter of a dataclass itself.
    """
    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    with contextlib.suppress(Exception):
        adapter, unknown = pydantic.TypeAdapter(list[kind], config=config), dict[str, Any]()
        while not adapter.pydantic_complete:
            try:
                adapter.rebuild(force=True, _types_namespace=unknown)
                break
            except pydantic.PydanticUndefinedAnnotation as error:
                if error.name is None or error.name in unknown:
                    raise
                unknown[error.name] = _Unknown
        return adapter
    return None


@functools.lru_cache(maxsize=512)
def _declares_for_pydantic(kind: Any) -> bool:
    """Return whether a dataclass is pydantic's, or has its fields, serializers or config."""
    declared = [field.default for field in dataclasses.fields(kind)]
    declared += (each for base in kind.__mro__ for each in vars(base).values())
    try:
        hints = _hints_of(kind)
    except Exception:  # What cannot be read here may exclude a field.
        return True
    for hint in hints:
        declared += getattr(hint, "__metadata__", ())
        hints += typing.get_args(hint)
    modules = (type(each).__module__ for each in declared)
    return hasattr(kind, "__pydantic_config__") or any(m.startswith("pydantic") for m in modules)


def _hints_of(kind: Any) -> list[Any]:
    """Return the annotations of a dataclass, even if only a type checker sees some of the names.

    An unknown name must not send the dataclass to pydantic, because pydantic drops the fields that
    a value's subclass adds.
    """
    names, fields = dict[str, Any](), kind.__dataclass_fields__
    while True:
        try:
            hints = typing.get_type_hints(kind, localns=names or None, include_extras=True)
            return list(hints.values())
        except NameError as error:
            if (name := error.name) is None or name in names:
                # From Python 3.14, an unknown name in an unquoted annotation gets here. The fields
                # then have their annotations, with a placeholder for that name.
                if any(isinstance(each.type, str) for each in fields.values()):
                    raise
                return [each.type for each in fields.values()]
            names[name] = _Unknown if name in fields else getattr(kind, name, _Unknown)


def _in_our_form(given: Any, dumped: Any, fallback: Fallback) -> Any:
    """Return `dumped`, with the piece of `given` put back wherever no serializer has changed it."""
    if type(given) is int:  # pydantic makes 1.0 of a float field's default of 1.
        return given if type(dumped) is float and dumped == given else dumped
    if isinstance(given, str | bytes | Iterator | None) or is_secret(given):
        return dumped
    if _is_untouched(given, dumped, fallback):
        return given
    if dataclasses.is_dataclass(given):
        return _fields_in_our_form(given, dumped, fallback)
    if isinstance(given, Mapping) and isinstance(dumped, dict):
        keys = {key: key for key in given}
        if keys.keys() != dumped.keys():
            keys = dict(zip(_by_default(dict.fromkeys(given), fallback), given, strict=False))
        if len(keys) == len(given) and keys.keys() >= dumped.keys():
            return {keys[k]: _in_our_form(given[keys[k]], v, fallback) for k, v in dumped.items()}
    is_list = isinstance(given, _LISTS) and isinstance(dumped, _LISTS)
    if is_list and len(given) == len(dumped):
        return [_in_our_form(*pair, fallback) for pair in zip(given, dumped, strict=True)]
    return dumped


def _fields_in_our_form(given: Any, dumped: Any, fallback: Fallback) -> Any:
    if not isinstance(dumped, dict):
        return dumped
    names = {field.name for field in dataclasses.fields(given)}
    return {
        key: _in_our_form(getattr(given, key), item, fallback) if key in names else item
        for key, item in dumped.items()
    }


def _is_untouched(given: Any, dumped: Any, fallback: Fallback) -> bool:
    """Return whether `dumped` is what pydantic makes of a value for which nothing is declared."""
    with contextlib.suppress(ValueError, TypeError):
        # Where it knows no type, pydantic makes null of NaN and infinity.
        defaults = (_by_default(given, fallback, mode) for mode in ("constants", "null"))
        if _without_nan(dumped) in map(_without_nan, defaults):
            return True
    with contextlib.suppress(ValueError, TypeError):  # It may be from pydantic's Python mode.
        return repr(dumped) == repr(_ANY.dump_python(given))
    return False


def _without_nan(data: Any) -> str:
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None))


def _by_default(value: Any, fallback: Fallback, inf_nan_mode: Any = "constants") -> Any:
    return pydantic_core.to_jsonable_python(
        value, by_alias=False, fallback=fallback, inf_nan_mode=inf_nan_mode
    )
