"""This module puts a JSON Schema in a form that every provider takes.

If a provider dislikes a single tool's schema, it refuses the whole request. OpenAI wants `items` on
each array and `properties` at the root. Both OpenAI and Anthropic want a plain object at the root,
with no union there. Anthropic also refuses keywords that only the drafts before 2020-12 allow.

The new form has the same fields under the same names, so arguments need no translating back. What
it can no longer enforce is told to the model in a description, and the tool still checks its
arguments against the original.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

_dumps = json.JSONEncoder(ensure_ascii=False, default=dict).encode

_UNIONS = ("anyOf", "oneOf")
_REFUSED_AT_ROOT = frozenset({*_UNIONS, "allOf", "$ref", "not", "enum", "const"})
# These keywords hold one schema, a list of them, and schemas by name.
_HOLD_ONE = frozenset({"items", "additionalProperties", "contains", "not", "if", "then", "else"})
_HOLD_LIST = frozenset({*_UNIONS, "allOf", "prefixItems"})
_HOLD_NAMED = frozenset({"properties", "patternProperties", "$defs", "definitions"})


def portable_schema(schema: Mapping[str, Any]) -> Json:
    """Return the schema of an object, such as a tool's parameters, as providers take it.

    The same schema always gives the same JSON, so a cached prompt stays valid.
    """
    rewriter = _Rewriter(schema)
    root = dict(schema)
    if not _REFUSED_AT_ROOT.isdisjoint(root):
        root = _flatten(root, schema, frozenset())
    root = dict(rewriter.rewrite(root | {"type": "object"}))
    root["properties"] = _named(root, "properties")
    if rewriter.moved:
        root["$defs"] = {**_named(root, "$defs"), **rewriter.moved}
    return root


class _Rewriter:
    """A walk over one schema, which returns a rewritten copy.

    A `$ref` may point into a union or a tuple that the rewriting removes. `moved` collects the
    targets of such references, by the names that they get under `$defs`.
    """

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._names: dict[str, str] = {}
        self.moved: Json = {}

    def rewrite(self, schema: Any) -> Any:
        if not (type(schema) is dict or isinstance(schema, Mapping)):
            return schema
        new = dict(schema)
        for word, value in schema.items():
            if word in _HOLD_NAMED and isinstance(value, Mapping):
                new[word] = {name: self.rewrite(each) for name, each in value.items()}
            elif (word in _HOLD_LIST or word == "items") and isinstance(value, list | tuple):
                new[word] = [self.rewrite(each) for each in value]
            elif word in _HOLD_ONE:
                new[word] = self.rewrite(value)
            elif word == "$ref" and isinstance(value, str):
                new[word] = self._reference(value)
            elif word == "required" and not isinstance(value, list | tuple):
                del new[word]
            elif word in ("exclusiveMinimum", "exclusiveMaximum") and isinstance(value, bool):
                # In draft 4 this is a flag on the bound, and since then it is the bound.
                del new[word]
                if value and (bound := word.removeprefix("exclusive").lower()) in new:
                    new[word] = new.pop(bound)
        kind = new.get("type")
        if kind == "array" or "prefixItems" in new or (type(kind) is list and "array" in kind):
            _give_items(new)
        return new

    def _reference(self, pointer: str) -> str:
        steps = pointer.split("/")
        # Only the members of a union or of a tuple move, and a pointer has a number for those.
        if not any(map(str.isdigit, steps)) or (target := _resolve(pointer, self._root)) is None:
            return pointer
        if pointer not in self._names:
            self._names[pointer] = name = f"moved_{len(self._names)}"
            self.moved[name] = self.rewrite(target)
        return f"#/$defs/{self._names[pointer]}"


def _give_items(array: Json) -> None:
    """Give an array one schema for all of its items, if it has none or has one for each place."""
    places, rest = array.pop("prefixItems", None), array.get("items", True)
    if isinstance(rest, list):  # This is how a tuple was written before 2020-12.
        places, rest = rest, array.pop("additionalItems", True)
    if not (isinstance(places, list) and places):
        array["items"] = rest if isinstance(rest, dict) else {}
        if rest is False:
            array["maxItems"] = 0
        return
    if rest is False:
        array.setdefault("maxItems", len(places))
    is_closed = rest is False or array.get("maxItems") == len(places)
    array["items"] = items = _any_of(places if is_closed else [*places, rest])
    if any(place != items for place in places):
        _describe(array, f"The items are, in this order: {', '.join(map(_dumps, places))}.")


def _flatten(schema: Any, root: Mapping[str, Any], seen: frozenset[str]) -> Json:
    """Return one object's schema that has the fields of all that `schema` combines."""
    if not isinstance(schema, Mapping):
        return {}
    flat = {word: value for word, value in schema.items() if word not in _REFUSED_AT_ROOT}
    parts = [_flatten(member, root, seen) for member in _listed(schema, "allOf")]
    if isinstance(pointer := schema.get("$ref"), str) and pointer not in seen:
        parts.append(_flatten(_resolve(pointer, root), root, seen | {pointer}))
    for word in _UNIONS:
        members = [_flatten(member, root, seen) for member in _listed(schema, word)]
        if members := [each for each in members if "object" in str(each.get("type") or "object")]:
            parts.append(_merge_union(members, "exactly" if word == "oneOf" else "at least"))
    for part in parts:
        properties = dict(_named(flat, "properties"))
        for name, field in _named(part, "properties").items():
            known = properties.get(name)
            both = isinstance(known, Mapping) and isinstance(field, Mapping)
            properties[name] = {**field, **known} if both else field  # type: ignore[dict-item]
        flat["properties"] = properties
        if required := _distinct([*_listed(flat, "required"), *_listed(part, "required")]):
            flat["required"] = required
        if description := part.get("description"):
            _describe(flat, description)
    if parts:
        flat.pop("discriminator", None)
    for word in ("not", "enum", "const"):
        if word in schema:
            _describe(flat, f"It must also fit {_dumps({word: schema[word]})}.")
    return flat


def _merge_union(members: list[Json], how_many: str) -> Json:
    if len(members) == 1:
        return members[0]
    fields: dict[str, list[Any]] = {}
    for member in members:
        for name, field in _named(member, "properties").items():
            fields.setdefault(name, []).append(field)
    required = [_listed(member, "required") for member in members]
    forms = "; ".join(f"({n}) {_form(member)}" for n, member in enumerate(members, 1))
    return {
        "properties": {name: _any_of(each) for name, each in fields.items()},
        "required": [name for name in required[0] if all(name in each for each in required)],
        "description": f"Give the fields of {how_many} one of these forms: {forms}.",
    }


def _form(member: Json) -> str:
    """Say in words which fields one member of a union has."""
    properties, required = _named(member, "properties"), _listed(member, "required")
    words = []
    for name in _distinct([*properties, *required]):
        field = _named(properties, name)
        values = [field["const"]] if "const" in field else _listed(field, "enum")
        tag = f" = {_dumps(values[0])}" if len(values) == 1 else ""
        words.append(f"{name}{tag}{'' if name in required else ' (optional)'}")
    about = f" [{member['description']}]" if member.get("description") else ""
    return (", ".join(words) or "no fields") + about


def _any_of(schemas: Iterable[Any]) -> Any:
    distinct = _distinct(schema for schema in schemas if schema is not False)
    if not distinct or True in distinct or {} in distinct:
        return {}
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _describe(schema: Json, sentence: object) -> None:
    schema["description"] = f"{schema.get('description') or ''} {sentence}".lstrip()


def _resolve(pointer: str, root: Mapping[str, Any]) -> Any:
    """Return what a reference within the schema points to, or None."""
    start, *steps = unquote(pointer).split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        if isinstance(found, list | tuple):
            found = {str(index): item for index, item in enumerate(found)}
        name = step.replace("~1", "/").replace("~0", "~")
        found = found.get(name) if isinstance(found, Mapping) else None
    return found


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({_dumps(value): value for value in values}.values())


def _named(schema: Mapping[str, Any], word: str) -> Mapping[str, Any]:
    return value if isinstance(value := schema.get(word), Mapping) else {}


def _listed(schema: Mapping[str, Any], word: str) -> list[Any]:
    return list(value) if isinstance(value := schema.get(word), list | tuple) else []
