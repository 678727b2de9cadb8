"""This module builds /openapi.json from the models that the routes are declared with."""

import http
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from starlette.routing import BaseRoute
from typing_extensions import TypedDict

from ._inputs import Query
from ._operation import Content, Operation
from ._shapes import shape_of

_ABOUT_ADK = (
    "The routes of `adk api_server` are served too, in ADK's JSON: `/list-apps`, "
    "`/apps/{app}/users/{user}/sessions`, `/run` and `/run_sse`. "
    "They are described in trioagent's docs/reference/adk-http.md."
)
_STRING = {"type": "string"}


class ErrorDetail(TypedDict):
    type: str
    message: str


class Error(TypedDict):
    error: ErrorDetail


class _WithoutFieldTitles(GenerateJsonSchema):
    """Client generators would make a type of each title, which only repeats a field's name."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def describe(routes: Iterable[BaseRoute]) -> dict[str, Any]:
    """Return the whole description but for its `info` and `servers`."""
    operations = [route for route in routes if isinstance(route, Operation)]
    kinds: list[Any] = [Error]
    for operation in operations:
        kinds += [operation.body, *map(_kind_of, operation.responses.values())]
    kinds = [kind for kind in dict.fromkeys(kinds) if kind is not None]
    found, named = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(shape_of(kind))) for kind in kinds],
        ref_template="#/components/schemas/{model}",
        schema_generator=_WithoutFieldTitles,
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    paths: dict[str, dict[str, Any]] = {}
    for each in operations:
        paths.setdefault(each.path_format, {})[each.method.lower()] = _operation(each, schemas)
    return {
        "openapi": "3.1.0",
        "paths": paths,
        "security": [{}, {"token": []}],
        "components": {
            "schemas": named["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def heading(app: str, root: str) -> dict[str, Any]:
    """Return the part of the description that depends on where the app is served."""
    return {
        "info": {"title": f"{app} on trioagent", "version": "1", "description": _ABOUT_ADK},
        "servers": [{"url": root or "/"}],
    }


def _kind_of(response: Any) -> Any:
    return response.items if isinstance(response, Content) else response


def _operation(operation: Operation, schemas: dict[Any, Any]) -> dict[str, Any]:
    responses = {
        str(status): _response(http.HTTPStatus(status).phrase, response, schemas)
        for status, response in operation.responses.items()
    }
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": _STRING}
        for name in operation.param_convertors
    ]
    described = {
        "operationId": operation.name,
        "summary": operation.summary,
        "parameters": in_path + (_parameters(operation.query) if operation.query else []),
        "responses": responses | {"default": _response("An error.", Error, schemas)},
    }
    if (body := operation.body) is not None:
        described["requestBody"] = {
            "required": any(field.is_required() for field in body.model_fields.values()),
            "content": {"application/json": {"schema": schemas[body]}},
        }
    return described


def _parameters(query: type[Query]) -> list[dict[str, Any]]:
    whole = query.model_json_schema(schema_generator=_WithoutFieldTitles)
    found = []
    for name, schema in whole["properties"].items():
        if schema.get("default", ...) is None:
            # A URL has no null: the parameter is left out.
            del schema["default"]
            kinds = [each for each in schema.pop("anyOf") if each != {"type": "null"}]
            schema |= kinds[0] if len(kinds) == 1 else {"anyOf": kinds}
        required = name in whole.get("required", ())
        found.append({"name": name, "in": "query", "required": required, "schema": schema})
    return found + [{"name": name, "in": "header", "schema": _STRING} for name in query.headers]


def _response(description: str, response: Any, schemas: dict[Any, Any]) -> dict[str, Any]:
    if not isinstance(response, Content):
        content = {"application/json": {"schema": schemas[response]}}
        return {"description": description, "content": content}
    if response.media_type is None:
        return {"description": response.description}
    media: dict[str, Any] = {}
    if response.items is not None:
        # OpenAPI 3.1 has no word for the items of a stream.
        media = {"schema": _STRING, "x-data-schema": schemas[response.items]}
    return {"description": response.description, "content": {response.media_type: media}}
