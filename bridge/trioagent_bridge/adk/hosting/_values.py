"""This module stores what a node or a tool has given, so that it comes back with its type.

ADK hands Python objects from one node to the next. A value that is not plain JSON is therefore
stored with the name of its class, and pydantic makes it again. No module is imported for that: the
code that is given the value has its class already.
"""

import functools
import sys
from typing import Any

import pydantic
import pydantic_core

_CLASS = "$class"
_BYTES = pydantic.ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class Unstorable(Exception):
    """A value cannot be stored, or cannot be made again. The text names its class."""


def pack(value: object) -> Any:
    """Return JSON data for `unpack`, which raises if a part of `value` has no JSON form."""
    kind: Any = type(value)
    if value is None or kind in (str, int, bool):
        return value
    if isinstance(value, float):
        return value if value - value == 0 else {_CLASS: "float", "value": repr(value)}
    if isinstance(value, list):
        return list(map(pack, value))
    if isinstance(value, dict):
        if _CLASS not in value and all(type(key) is str for key in value):
            return {key: pack(item) for key, item in value.items()}
        return {_CLASS: "dict", "value": [[pack(k), pack(v)] for k, v in value.items()]}
    if kind in (tuple, set, frozenset):
        return {_CLASS: kind.__name__, "value": list(map(pack, value))}  # type: ignore[call-overload]
    try:
        data = _adapter(kind).dump_python(value, mode="json", round_trip=True, by_alias=True)
    except (TypeError, ValueError, pydantic.PydanticUserError):
        return {_CLASS: _name_of(kind)}
    return {_CLASS: _name_of(kind), "value": data}


def unpack(data: Any) -> Any:
    """Return the value that was packed, or raise `Unstorable`."""
    if isinstance(data, list):
        return list(map(unpack, data))
    if not isinstance(data, dict):
        return data
    if (name := data.get(_CLASS)) is None:
        return {key: unpack(item) for key, item in data.items()}
    if "value" not in data:
        raise Unstorable(name.rpartition(":")[2])
    if name == "float":
        return float(data["value"])
    if container := {"dict": dict, "tuple": tuple, "set": set, "frozenset": frozenset}.get(name):
        return container(map(unpack, data["value"]))
    if (kind := _class_named(name)) is None:
        # It was defined in a function, or has moved. ADK gives a node the type that it asks for.
        return data["value"]
    try:
        return _adapter(kind).validate_json(pydantic_core.to_json(data["value"]))
    except ValueError:
        raise Unstorable(kind.__name__) from None


def pack_error(error: Exception, text: str) -> dict[str, Any]:
    """Return JSON data for `unpack_error`, with `text` for what the error says."""
    fields = {k: v for k, v in vars(error).items() if type(v) is int or k == "status"}
    classes = [_name_of(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)]
    return {"classes": classes, "text": text, "fields": pack(fields)}


def unpack_error(data: dict[str, Any]) -> Exception:
    """Return an error that the same `except` clauses catch, and that says the same."""
    for kind in filter(None, map(_class_named, data["classes"])):
        try:
            error: Exception = kind.__new__(kind, data["text"])
            error.args = (data["text"],)
            vars(error).update(unpack(data["fields"]))
            str(error)
        except Exception:  # The class needs more than was stored, so its base is taken.
            continue
        return error
    return Exception(data["text"])


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _class_named(name: str) -> Any:
    module, _, path = name.partition(":")
    found = functools.reduce(
        lambda outer, inner: getattr(outer, inner, None), path.split("."), sys.modules.get(module)
    )
    return found if isinstance(found, type) else None


@functools.lru_cache(maxsize=256)
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind, config=_BYTES if kind is bytes else None)
