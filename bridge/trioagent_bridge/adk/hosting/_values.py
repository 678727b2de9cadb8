"""This module stores what a node or a tool has given, so that it comes back with its type.

ADK hands Python objects from one node to the next. A value that is not plain JSON is therefore
stored with the name of its class, and pydantic makes it again. No module is imported for that: the
code that is given the value has its class already.
"""

import collections
import functools
import json
import sys
from typing import Any

import pydantic
import pydantic_core

from ..context._notes import parts_of, readable

_CLASS = "$class"
_BYTES = pydantic.ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
_CONTAINERS: dict[str, Any] = {"dict": dict, "tuple": tuple, "set": set, "frozenset": frozenset}
_CONTAINERS["OrderedDict"] = collections.OrderedDict
_CONTAINERS["Counter"] = lambda items: collections.Counter(dict(items))


class Unstorable(Exception):
    """A value cannot be stored, or cannot be made again. The text names its class."""


def pack(value: object) -> Any:
    """Return JSON data for `unpack`, which raises if a part of `value` has no JSON form."""
    return _pack(value) if readable(value) is value else {_CLASS: _name_of(type(value))}


def without_types(packed: Any) -> Any:
    """Return packed data without its classes, so that it is the same after a trip through JSON."""
    return json.loads(
        json.dumps(packed), object_hook=lambda d: d.get("value", d) if _CLASS in d else d
    )


def _pack(value: Any) -> Any:
    kind: Any = type(value)
    if value is None or kind in (str, int, bool):
        return value
    if isinstance(value, float):
        return value if value - value == 0 else {_CLASS: "float", "value": repr(value)}
    if isinstance(value, list):
        return list(map(_pack, value))
    if isinstance(value, dict):
        return _pack_dict(value)
    if kind is tuple:
        return {_CLASS: "tuple", "value": list(map(_pack, value))}
    if kind in (set, frozenset):  # They are sorted, because each process has an order of its own.
        return {_CLASS: kind.__name__, "value": sorted(map(_pack, value), key=json.dumps)}
    if _hides_a_part(value):
        return {_CLASS: _name_of(kind)}
    try:
        data = _adapter(kind).dump_python(value, mode="json", round_trip=True, by_alias=True)
    except (TypeError, ValueError, pydantic.PydanticUserError):
        return {_CLASS: _name_of(kind)}
    return {_CLASS: _name_of(kind), "value": data}


def _pack_dict(value: dict[Any, Any]) -> Any:
    name = type(value).__name__
    if isinstance(value, collections.defaultdict):
        factory = value.default_factory
        if not isinstance(factory, type):
            return {_CLASS: _name_of(type(value))}
        return {_CLASS: "defaultdict", "value": _pack_dict(dict(value)), "of": _name_of(factory)}
    if name not in ("OrderedDict", "Counter"):
        name = "dict"
        if _CLASS not in value and all(type(key) is str for key in value):
            return {key: _pack(item) for key, item in value.items()}
    return {_CLASS: name, "value": [[_pack(key), _pack(item)] for key, item in value.items()]}


def _hides_a_part(value: object) -> bool:
    """Return whether pydantic would leave out a part of a value, or store stars in its place."""
    if isinstance(value, pydantic.Secret | pydantic.SecretStr | pydantic.SecretBytes):
        return True
    if isinstance(value, pydantic.BaseModel):
        fields = type(value).model_fields.items()
        if any(field.exclude and getattr(value, name) != field.default for name, field in fields):
            return True
    return any(map(_hides_a_part, parts_of(value)))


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
    if name == "defaultdict":
        return collections.defaultdict(_class_named(data["of"]), unpack(data["value"]))
    if container := _CONTAINERS.get(name):
        return container(map(unpack, data["value"]))
    if (kind := _class_named(name)) is None:
        # The class was defined in a function, or has moved. The plain data will do, because ADK
        # converts a node's input to the type that the node asks for.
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
