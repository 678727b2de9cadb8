"""Asking a tool's `confirm` predicate. Whatever is in doubt raises, and the call then asks."""

import inspect
from collections.abc import Callable, Mapping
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
