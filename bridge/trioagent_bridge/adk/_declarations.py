"""This module converts ADK's function declarations to JSON Schema. It does no I/O."""

from typing import Any

from google.genai import types

from trioagent import ToolSpec

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_SPELLINGS = {"ref": "$ref", "defs": "$defs"}


def to_spec(declaration: types.FunctionDeclaration) -> ToolSpec:
    if declaration.parameters_json_schema:
        schema = _convert(declaration.parameters_json_schema, of_gemini=False)
    else:
        given = declaration.parameters or types.Schema()
        fields = given.model_dump(mode="json", by_alias=True, exclude_none=True)
        schema = {"type": "object", "properties": {}, **_convert(fields, of_gemini=True)}
    return ToolSpec(
        name=declaration.name or "", description=declaration.description or "", parameters=schema
    )


def _convert(schema: Any, *, of_gemini: bool) -> Any:
    """Return a schema as standard JSON Schema.

    Gemini's dialect has types in capitals, `nullable`, and references with no dollar sign.
    """
    if isinstance(schema, list):
        return [_convert(item, of_gemini=of_gemini) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {}
    for key, value in schema.items():
        key = _SPELLINGS.get(key, key) if of_gemini else key
        if key in _SCHEMAS:
            value = _convert(value, of_gemini=of_gemini)
        elif key in _NAMED_SCHEMAS and isinstance(value, dict):
            value = {name: _convert(item, of_gemini=of_gemini) for name, item in value.items()}
        elif key == "type" and isinstance(value, str):
            value = value.lower()
        elif key == "$ref" and of_gemini:
            value = value.replace("#/defs/", "#/$defs/")
        converted[key] = value
    if of_gemini:
        converted.pop("propertyOrdering", None)
        if converted.get("type") == "type_unspecified":
            del converted["type"]
        if converted.pop("nullable", False):
            _allow_null(converted)
    return converted


def _allow_null(schema: dict[str, Any]) -> None:
    if "type" in schema and schema["type"] != "null":
        schema["type"] = [schema["type"], "null"]
    for key, null in (("anyOf", {"type": "null"}), ("enum", None)):
        if key in schema and null not in schema[key]:
            schema[key] = [*schema[key], null]
