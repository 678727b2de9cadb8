"""Having pydantic serialise what is pydantic's.

pydantic says which fields there are, and what a custom serializer makes of each. But a time, a
duration, a set or a key that has no serializer of its own is stored in one form, in whatever kind
of dataclass it stands, and pydantic's form is another. Those are put back as they were given, for
`_values.py` to convert. The form must not change, because a resume compares values with stored
ones. A `BaseModel` is always stored in pydantic's form.

This module imports pydantic, so it is loaded only for a value that may need it.
"""

import collections
import contextlib
import dataclasses
import datetime
import enum
import functools
import json
import math
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pydantic
import pydantic_core
from pydantic.fields import FieldInfo

# Converts a value that pydantic does not know, or raises.
Fallback = Callable[[Any], Any]

_HAVE_OUR_FORM = datetime.date, datetime.time, datetime.timedelta, enum.Enum, set, frozenset


def dump_model(model: pydantic.BaseModel, fallback: Fallback) -> Any:
    try:
        return model.model_dump(mode="json")
    except ValueError:  # It holds a lone surrogate, or a value of an unknown type.
        given = model.model_dump()
    try:
        # Some serializers, such as one that masks a field, run only in JSON mode.
        return _in_our_form(given, model.model_dump(mode="json", fallback=fallback), fallback)
    except (ValueError, TypeError):
        return given


def dump_dataclass(value: Any, fallback: Fallback) -> Any:
    """Return the fields of a dataclass, as far as what it declares for pydantic lets them out."""
    kind: Any = type(value)
    if _declares_for_pydantic(kind) and (adapter := _adapter_of_list(kind)) is not None:
        try:
            [dumped] = adapter.dump_python([value], mode="json", fallback=fallback, warnings=False)
        except ValueError:
            return adapter.dump_python([value], warnings=False)[0]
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
    """Return an adapter for `list[kind]`. One for a dataclass itself could take no config."""
    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    with contextlib.suppress(pydantic.PydanticUserError, NameError):
        if (adapter := pydantic.TypeAdapter(list[kind], config=config)).pydantic_complete:
            return adapter
    return None


@functools.lru_cache(maxsize=512)
def _declares_for_pydantic(kind: Any) -> bool:
    """Return whether a dataclass is pydantic's, or has its fields, serializers or config."""
    fields = dataclasses.fields(kind)
    declared = [field.default for field in fields]
    declared += (each for base in kind.__mro__ for each in vars(base).values())
    try:
        hints = list(typing.get_type_hints(kind, include_extras=True).values())
    except Exception:
        hints = [field.type for field in fields]
    for hint in hints:
        declared += getattr(hint, "__metadata__", ())
        hints += typing.get_args(hint)
    modules = (type(each).__module__ for each in declared)
    return hasattr(kind, "__pydantic_config__") or any(m.startswith("pydantic") for m in modules)


def _in_our_form(given: Any, dumped: Any, fallback: Fallback) -> Any:
    """Return `dumped`, with the pieces of `given` that no custom serializer has touched."""
    if isinstance(given, pydantic.BaseModel):
        return dumped
    if isinstance(given, _HAVE_OUR_FORM):
        return given if _is_untouched(given, dumped, fallback) else dumped
    if type(given) is int:  # pydantic makes 1.0 of a float field's default of 1.
        return given if type(dumped) is float and dumped == given else dumped
    if isinstance(given, float):
        return given if dumped is None and not math.isfinite(given) else dumped
    if dataclasses.is_dataclass(given):
        # In a field of type Any, pydantic does not look at what a plain dataclass declares.
        is_untouched = _is_untouched(given, dumped, fallback)
        return given if is_untouched else _fields_in_our_form(given, dumped, fallback)
    if isinstance(given, Mapping) and isinstance(dumped, dict):
        keys = dict(zip(_by_default(dict.fromkeys(given), fallback), given, strict=False))
        if len(keys) == len(given) and keys.keys() >= dumped.keys():
            return {keys[k]: _in_our_form(given[keys[k]], v, fallback) for k, v in dumped.items()}
    is_list = isinstance(given, list | tuple | collections.deque) and isinstance(dumped, list)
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
    try:
        return bool(_without_nan(dumped) == _without_nan(_by_default(given, fallback)))
    except (ValueError, TypeError):  # Only a custom serializer could have made JSON of it.
        return False


def _without_nan(data: Any) -> Any:
    """Return JSON with null for NaN and infinity, as pydantic has it in some places."""
    return json.loads(json.dumps(data), parse_constant=lambda _: None)


def _by_default(value: Any, fallback: Fallback) -> Any:
    return pydantic_core.to_jsonable_python(value, by_alias=False, fallback=fallback)
