"""Correcting a model's slips of form in the arguments of a call.

A value is changed only if its schema does not allow it, and only if it has exactly one reading that
the schema does allow. These are the readings:

- null, for a field that need not be given, means that the field is left out.
- A string that is the JSON of a list, an object or null means that value.
- A whole number means its digits, and 2.0 means 2.
- A string that differs from one choice only in case or in being quoted means that choice.

One value in the place of a list is not among them, because "a, b" may be one item or two.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ..records._values import dumps, to_json_value

Schema = Mapping[str, Any]

_TYPE_NAMES: dict[type, tuple[str, ...]] = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}
# Above this, a float may have lost digits of the number that the model wrote.
_EXACT = 2**53
_LEFT_OUT: Any = object()


def without_slips(args: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """Return a call's arguments with the slips corrected. An ambiguous value stays as it is."""
    return dict(_Corrector(schema).correct(dict(args), [schema]))


class _Corrector:
    """A walk over a value, beside all the schemas that each piece of it may be meant for."""

    def __init__(self, root: Schema) -> None:
        self._root = root

    def correct(self, value: Any, schemas: list[Any], *, is_optional: bool = False) -> Any:
        forms = [form for schema in schemas for form in self._forms(schema, frozenset())]
        if not any(_allows(form, value) for form in forms):
            readings = {
                dumps(each): each
                for each in _readings(value, forms)
                if any(_allows(form, each) for form in forms)
            }
            if len(readings) != 1:
                return _LEFT_OUT if value is None and is_optional else value
            [value] = readings.values()
        forms = [form for form in forms if _allows(form, value)]
        if isinstance(value, list):
            return [
                self.correct(item, [_item_schema(form, index) for form in forms])
                for index, item in enumerate(value)
            ]
        return self._correct_fields(value, forms) if isinstance(value, dict) else value

    def _correct_fields(self, value: dict[str, Any], forms: list[Schema]) -> dict[str, Any]:
        forms = [form for form in forms if _may_be_meant(form, value)] or forms
        corrected = {}
        for name, item in value.items():
            schemas = [_field_schema(form, name) for form in forms]
            # In a free-form dict, a key that is left out does not say the same as a null.
            is_optional = all(
                name in _properties(form) and name not in _listed(form, "required")
                for form in forms
            )
            if (new := self.correct(item, schemas, is_optional=is_optional)) is not _LEFT_OUT:
                corrected[name] = new
        return corrected

    def _forms(self, schema: Any, seen: frozenset[str]) -> Iterator[Schema]:
        """Yield the members of a union. A schema that is not understood allows any value."""
        if not isinstance(schema, Mapping):
            yield from [] if schema is False else [{}]
        elif isinstance(pointer := schema.get("$ref"), str):
            section, _, key = pointer.removeprefix("#/").partition("/")
            named = self._root.get(section)
            if pointer not in seen:
                target = named.get(key) if isinstance(named, Mapping) else None
                yield from self._forms(target, seen | {pointer})
        elif "type" not in schema and (members := _listed(schema, "anyOf", "oneOf")):
            for member in members:
                yield from self._forms(member, seen)
        else:
            yield schema


def _readings(value: Any, forms: list[Schema]) -> Iterator[Any]:
    """Yield what a value may have been meant as."""
    choices = [choice for form in forms for choice in _choices(form)]
    if isinstance(value, str):
        folded = value.casefold()
        yield from (each for each in choices if isinstance(each, str) and each.casefold() == folded)
        try:
            decoded = to_json_value(json.loads(value, object_pairs_hook=_without_repeats), "it")
        except (ValueError, RecursionError):
            return
        # pydantic reads "2" as a number by itself, unless the tool's author has asked it not to.
        if isinstance(decoded, list | dict | None) or decoded in choices:
            yield decoded
    elif type(value) is int:
        yield str(value)
    elif type(value) is float and value.is_integer() and abs(value) < _EXACT:
        yield int(value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key that is given twice has two readings")
    return fields


def _allows(form: Schema, value: Any) -> bool:
    """Return whether a value is of a schema's type, and is one of its choices if it has any."""
    if choices := _choices(form):
        is_bool = isinstance(value, bool)
        return any(each == value and isinstance(each, bool) == is_bool for each in choices)
    kinds = [kind] if isinstance(kind := form.get("type"), str) else _listed(form, "type")
    return not kinds or any(name in kinds for name in _TYPE_NAMES.get(type(value), kinds))


def _may_be_meant(form: Schema, value: Mapping[str, Any]) -> bool:
    """Return whether an object has the fields that a member of a union needs, and its tag."""
    tags = (
        (value[name], each["const"])
        for name, each in _properties(form).items()
        if name in value and isinstance(each, Mapping) and "const" in each
    )
    has_all = all(name in value for name in _listed(form, "required"))
    return has_all and all(str(given).casefold() == str(tag).casefold() for given, tag in tags)


def _item_schema(form: Schema, index: int) -> Any:
    places = _listed(form, "prefixItems")
    return places[index] if index < len(places) else form.get("items")


def _field_schema(form: Schema, name: str) -> Any:
    return _properties(form).get(name, form.get("additionalProperties"))


def _choices(form: Schema) -> list[Any]:
    return [form["const"]] if "const" in form else _listed(form, "enum")


def _properties(form: Schema) -> Schema:
    return found if isinstance(found := form.get("properties"), Mapping) else {}


def _listed(form: Schema, *words: str) -> list[Any]:
    lists = (form.get(word) for word in words)
    return [item for each in lists if isinstance(each, list | tuple) for item in each]
