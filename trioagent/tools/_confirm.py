"""Whether a call must be confirmed, and for which arguments a yes holds.

Whatever is in doubt in a `confirm` predicate raises, and the call then asks.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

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
    offered = {"args": args, "arguments": args, "ctx": ctx, **args}
    given: dict[str, Any] = {}
    for name, parameter in inspect.signature(predicate).parameters.items():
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
    """Return arguments with their defaults. A server may convert one of another type."""
    declared = {k: v for k, v in schema.get("properties", {}).items() if isinstance(v, Mapping)}
    for name, value in args.items():
        kind = declared.get(name, {}).get("type")
        if isinstance(kind, str) and type(value) not in _JSON_TYPES.get(kind, (type(value),)):
            raise TypeError(f"the argument {name} is not of its declared type, {kind}")
    return {name: each["default"] for name, each in declared.items() if "default" in each} | {
        **args
    }


def with_defaults(value: Any, schema: Any, root: Mapping[str, Any]) -> Any:
    """Return a JSON value with the defaults that its schema states, at every depth.

    A schema has no default that is made anew for each call, such as a time or an id. That is as it
    should be, because a call with one could never be confirmed.
    """
    for part in _parts_of(schema, root, set()) if isinstance(value, Mapping | list) else ():
        if isinstance(value, list):
            value = [with_defaults(item, part.get("items"), root) for item in value]
            continue
        known, others = part.get("properties", {}), part.get("additionalProperties")
        value = {name: with_defaults(value[name], known.get(name, others), root) for name in value}
        for name, each in known.items():
            if isinstance(each, Mapping) and "default" in each:
                value.setdefault(name, each["default"])
    return value


def _parts_of(schema: Any, root: Mapping[str, Any], seen: set[str]) -> Iterator[Mapping[str, Any]]:
    """Yield a schema, and those that it refers to or is a union of."""
    if not isinstance(schema, Mapping):
        return
    yield schema
    if isinstance(name := schema.get("$ref"), str) and name not in seen:
        target = root.get("$defs", {}).get(name.removeprefix("#/$defs/"))
        yield from _parts_of(target, root, seen | {name})
    for word in ("anyOf", "oneOf", "allOf"):
        for each in schema.get(word, ()):
            yield from _parts_of(each, root, seen)
