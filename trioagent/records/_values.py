"""Turning users' values into the JSON values that are stored.

A value is normalised once, on its way in, so that a fresh run and a resumed one see the same.
"""

import collections
import dataclasses
import datetime
import decimal
import enum
import json
import pathlib
import sys
import uuid
from collections.abc import Callable, ItemsView, KeysView, Mapping, ValuesView
from typing import Any

import attrs

from ._array_values import from_arrays
from ._limits import MAX_ERROR_LENGTH, MAX_NAME_LENGTH, MAX_VALUE_DEPTH, MAX_VALUE_SIZE, MIB


def _make_dumps() -> Callable[[Any], str]:
    """Return `json.dumps` with a C encoder that is built once, and not anew for each value.

    With it a scripted round in memory takes 5% less CPU (165 µs, and not 174).
    """
    encoder: Any = json.encoder
    plain = json.JSONEncoder(separators=(",", ":"), check_circular=False)
    try:
        text = encoder.encode_basestring_ascii
        pieces = encoder.c_make_encoder(
            None, plain.default, text, None, ":", ",", False, False, True
        )
    except (AttributeError, TypeError):
        return plain.encode
    return lambda value: "".join(pieces(value, 0))


# The output is ASCII, so NUL and lone surrogates survive any database.
dumps = _make_dumps()
loads = json.loads
to_readable = json.JSONEncoder(ensure_ascii=False).encode

# The items of a long list are mostly of these types, and are passed on without a call for each.
_SCALARS = frozenset({type(None), bool, int, float})


def to_json_value(value: object, what: str, limit: int = MAX_VALUE_SIZE) -> Any:
    """Return a JSON copy of `value`. Errors call it `what`."""
    return measured_json(value, what, limit)[0]


def measured_json(value: object, what: str, limit: int = MAX_VALUE_SIZE) -> tuple[Any, int]:
    """Return what `to_json_value` does, and its size in bytes."""
    plain = _convert(value, what, MAX_VALUE_DEPTH)
    size = len(dumps(plain))
    if size > limit:
        raise ValueError(
            f"{what} is {size:,} bytes of JSON, over the limit of {limit // MIB} MiB: "
            "keep the data elsewhere and pass a reference to it"
        )
    return plain, size


def with_every_field(value: object, otherwise: Any) -> Any:
    """Return a JSON copy with every field of each dataclass, or `otherwise` if there is none.

    The copy ignores pydantic's exclusions and serializers. Stores may already hold values of this
    form, so it is for comparing with those. It must never be stored, as it may show a hidden field.
    """
    try:
        return _convert(value, "it", MAX_VALUE_DEPTH, every_field=True)
    except (TypeError, ValueError):
        return otherwise


def copy_json(value: Any) -> Any:
    """Return a copy of a JSON value that shares no dict or list with it."""
    if isinstance(value, dict):
        return {key: copy_json(item) for key, item in value.items()}
    return [copy_json(item) for item in value] if isinstance(value, (list, tuple)) else value


def count_values(value: Any) -> int:
    """Return how many values there are inside a JSON dict or list, at any depth."""
    items = value.values() if isinstance(value, dict) else value
    return len(items) + sum(count_values(item) for item in items if type(item) in (dict, list))


def to_text(text: str) -> str:
    """Return `text` as it reads back from JSON, which joins the halves of a surrogate pair."""
    if text.isascii():
        return str.__str__(text)
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def to_name(name: object, what: str) -> str:
    """Check the name or id that errors call `what`, and return it as it is stored."""
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, not {type(name).__name__}")
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"{what} must be 1 to {MAX_NAME_LENGTH} characters long")
    return to_text(name)


def optional_name(name: str | None, what: str) -> str | None:
    return None if name is None else to_name(name, what)


def to_count(number: int, what: str, *, least: int = 0) -> int:
    """Check a whole number, and cap it at what `itertools` and databases take."""
    if not isinstance(number, int) or number < least:
        raise ValueError(f"{what} must be a whole number, {least} or more, not {number!r}")
    return min(number, sys.maxsize)


def describe_error(error: BaseException) -> str:
    """Return an exception as it is stored: its class and message, without a traceback."""
    if isinstance(error, BaseExceptionGroup):
        text = "; ".join(map(describe_error, error.exceptions))
    else:
        try:
            text = f"{type(error).__name__}: {error}".removesuffix(": ")
        except Exception:
            text = type(error).__name__
    return to_text(text[:MAX_ERROR_LENGTH])


def _convert(value: object, what: str, depth: int, every_field: bool = False) -> Any:
    if type(value) in _SCALARS:
        return value
    if type(value) is str:
        return to_text(value)
    if depth < 0:
        raise ValueError(
            f"{what} contains itself, or is nested over {MAX_VALUE_DEPTH} levels deep: flatten it"
        )
    depth -= 1
    if isinstance(value, (list, tuple)):
        return [v if type(v) in _SCALARS else _convert(v, what, depth, every_field) for v in value]
    if type(value) is dict or isinstance(value, Mapping):
        return {_key(k, what): _convert(v, what, depth, every_field) for k, v in value.items()}
    if isinstance(value, set | frozenset):
        return sorted((_convert(item, what, depth, every_field) for item in value), key=dumps)
    return _convert(_simplify(value, what, depth, every_field), what, depth, every_field)


def _key(key: object, what: str) -> str:
    if type(key) is str and key.isascii():
        return key
    plain = _convert(key, what, MAX_VALUE_DEPTH)
    return plain if isinstance(plain, str) else dumps(plain)


def _simplify(value: Any, what: str, depth: int, every_field: bool) -> object:
    """Convert the outer layer of a value that is not JSON. The caller converts what is inside."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if (plain := from_arrays(value, what)) is not value:
        return plain
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, decimal.Decimal | uuid.UUID | pathlib.PurePath):
        return str(value)
    if isinstance(value, collections.deque | ValuesView | KeysView | ItemsView):
        return list(value)
    is_dataclass = dataclasses.is_dataclass(type(value))
    # A dataclass can have declared nothing for pydantic if that has not been loaded.
    if is_dataclass and (every_field or "pydantic" not in sys.modules):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not is_dataclass and attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    return _simplify_with_pydantic(value, what, depth)


def _simplify_with_pydantic(value: Any, what: str, depth: int) -> object:
    import pydantic

    from . import _pydantic_values

    if _pydantic_values.is_secret(value) and depth == MAX_VALUE_DEPTH - 1:
        # Inside a value a secret is masked. Here nothing but the mask would be left.
        raise TypeError(f"{what} is a secret, which is never stored: pass it through ctx.deps")
    fallback = _pydantic_values.Fallback(lambda each: _convert(each, what, depth))
    if isinstance(value, pydantic.BaseModel):
        return _pydantic_values.dump_model(value, fallback)
    if dataclasses.is_dataclass(type(value)):
        return _pydantic_values.dump_dataclass(value, fallback)
    if (plain := _pydantic_values.dump_other(value)) is not None and plain is not value:
        return plain
    raise TypeError(
        f"{what} is not JSON, because it holds a value of type {type(value).__name__}: use dicts, "
        "lists, strings, numbers, dates, dataclasses or pydantic models"
    )
