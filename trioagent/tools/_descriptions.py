"""Bringing the words in `Annotated[int, "in cents"]` into a JSON Schema, where pydantic does not.

This module imports pydantic, so it is loaded only when a tool or an output type is made.
"""

import contextlib
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

_CONTAINERS = ("builtins", "collections", "collections.abc", "types", "typing")


def words_in(hint: Any) -> Iterator[str]:
    """Yield the texts in an annotation, and in those of its members and items."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        yield from words_in(args[0])
        yield from _texts(args[1:])
    elif origin is types.UnionType or getattr(origin, "__module__", "") in _CONTAINERS:
        for each in args:
            yield from words_in(each)


def describe(schema: dict[str, Any], texts: Iterable[str | None]) -> None:
    """Add texts to the description in a schema, each once."""
    if every := dict.fromkeys(filter(None, [schema.get("description"), *texts])):
        schema["description"] = "\n".join(every)


class WithWords(GenerateJsonSchema):
    """Describes the fields of models, dataclasses and typed dicts by their annotations too."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        made = super().model_schema(schema)
        fields: Mapping[str, FieldInfo] = schema["cls"].model_fields
        words = {
            name: [*words_in(field.annotation), *_texts(field.metadata)]
            for name, field in fields.items()
        }
        return self._with_words(made, schema["schema"], words)

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonSchemaValue:
        made = super().dataclass_schema(schema)
        return self._with_words(made, schema["schema"], _words_of_class(schema["cls"]))

    def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> JsonSchemaValue:
        made = super().typed_dict_schema(schema)
        return self._with_words(made, schema, _words_of_class(schema.get("cls")))

    def _with_words(
        self, made: JsonSchemaValue, core: Any, words: Mapping[str, list[str]]
    ) -> JsonSchemaValue:
        while "fields" not in core and "schema" in core:  # A validator stands around the fields.
            core = core["schema"]
        fields, properties = core.get("fields", {}), made.get("properties", {})
        if isinstance(fields, list):
            fields = {field["name"]: field for field in fields}
        for name, field in fields.items():
            alias = field.get("validation_alias", name)
            choices = [alias] if isinstance(alias, str) else [a[0] for a in alias if a]
            if key := next((each for each in (*choices, name) if each in properties), None):
                describe(properties[key], words.get(name, ()))
        return made


def _words_of_class(kind: Any) -> dict[str, list[str]]:
    hints: Mapping[str, Any] = {}
    with contextlib.suppress(NameError, TypeError):  # pydantic may know names that this does not.
        hints = typing.get_type_hints(kind, include_extras=True)
    return {name: list(words_in(hint)) for name, hint in hints.items()}


def _texts(metadata: Iterable[Any]) -> Iterator[str]:
    """Yield the strings among an annotation's metadata, and those of a `Doc`."""
    for each in metadata:
        if isinstance(text := getattr(each, "documentation", each), str):
            yield text
