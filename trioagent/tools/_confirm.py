"""Whether a call must be confirmed, and for which arguments a yes holds.

If a `confirm` predicate cannot be given just what it expects, these functions raise. The engine
then asks for the confirmation, which is the safe side.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._annotations import read_signature

_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "array": (list,),
    "object": (dict,),
}


async def ask_predicate(
    predicate: Callable[..., object], args: Mapping[str, Any], ctx: object
) -> bool:
    """Call a `confirm` predicate with what its parameters name, and return its verdict."""
    offered = {"args": args, "arguments": args, "ctx": ctx, **args}
    given: dict[str, Any] = {}
    for name, parameter in read_signature(predicate).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            given |= args
        elif name in offered:
            given[name] = offered[name]
        elif parameter.default is parameter.empty:
            raise TypeError(
                f"it takes {name!r}, which the call does not have: name one of {', '.join(offered)}"
            )
    verdict = predicate(**given)
    return bool(await verdict if inspect.isawaitable(verdict) else verdict)


def as_declared(schema: Mapping[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
    """Return arguments with their defaults, or raise if one is not of its declared type.

    The tool's server might convert such a value, and so act on another than the predicate saw.
    """
    declared = {k: v for k, v in schema.get("properties", {}).items() if isinstance(v, Mapping)}
    for name, value in args.items():
        kind = declared.get(name, {}).get("type")
        if isinstance(kind, str) and type(value) not in _JSON_TYPES.get(kind, (type(value),)):
            raise TypeError(f"the argument {name} is not of its declared type, {kind}")
    defaults = {name: each["default"] for name, each in declared.items() if "default" in each}
    return {**defaults, **args}


def with_defaults(value: Any, schemas: Sequence[Any], root: Mapping[str, Any]) -> Any:
    """Return a JSON value with the defaults that its schemas state, at every depth.

    A schema does not state a default that is made anew for each call, such as a time or an id. That
    is just as well, because such a value would differ each time, and no yes would ever hold.
    """
    if not isinstance(value, Mapping | list):
        return value
    parts = [part for schema in schemas for part in _parts_of(schema, value, root)]
    if isinstance(value, list):
        return [with_defaults(item, [part.get("items") for part in parts], root) for item in value]
    full: dict[str, Any] = {}
    for name, item in value.items():
        inner = [_under(p, "properties").get(name, p.get("additionalProperties")) for p in parts]
        full[name] = with_defaults(item, inner, root)
    defaults: dict[str, list[Any]] = {}
    for name, each in (pair for part in parts for pair in _under(part, "properties").items()):
        if name not in value and "default" in each:
            known = defaults.setdefault(name, [])
            known += [each["default"]] * (each["default"] not in known)
    for name, known in defaults.items():
        # Where the value fits several members of a union, only the tool can tell which it is.
        full[name] = known[0] if len(known) == 1 else {"one of": known}
    return full


def _parts_of(
    schema: Any, value: Any, root: Mapping[str, Any], seen: frozenset[str] = frozenset()
) -> list[Mapping[str, Any]]:
    """Return a schema, those that it refers to, and the members of its unions that may fit."""
    if not isinstance(schema, Mapping):
        return []
    parts = [schema]
    if isinstance(name := schema.get("$ref"), str) and name not in seen:
        section, _, key = name.removeprefix("#/").partition("/")
        parts += _parts_of(_under(root, section).get(key), value, root, seen | {name})
    for word in ("allOf", "anyOf", "oneOf"):
        for member in members if isinstance(members := schema.get(word), list) else ():
            found = _parts_of(member, value, root, seen)
            if word == "allOf" or not any(_rules_out(part, value) for part in found):
                parts += found
    return parts


def _rules_out(schema: Mapping[str, Any], value: Any) -> bool:
    """Return whether an object lacks a field that a schema needs, or has another tag."""
    if not isinstance(value, Mapping):
        return False
    properties, required = _under(schema, "properties"), schema.get("required")
    lacks_one = isinstance(required, list) and any(name not in value for name in required)
    tags = ((name, each["const"]) for name, each in properties.items() if "const" in each)
    return lacks_one or any(value.get(name, tag) != tag for name, tag in tags)


def _under(schema: Mapping[str, Any], word: str) -> dict[str, Mapping[str, Any]]:
    """Return the named schemas under a keyword. A server may send anything there."""
    named = found if isinstance(found := schema.get(word), Mapping) else {}
    return {name: each for name, each in named.items() if isinstance(each, Mapping)}
