"""This module makes the body of a request, all but its `input`. It does no I/O."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from .._schemas import portable_schema
from ..models.wire._content import Item, strict_json
from ..models.wire._conversions import converted_tools
from ..models.wire._forms import Json
from ..models.wire._tool_choice import settle_tool_choice
from ..records._errors import ModelError
from ..records._request import ModelRequest, ToolSpec
from ..records._settings import without_tools
from ._tools import results_to_include

ENCRYPTED_REASONING = "reasoning.encrypted_content"

_OWN_FIELDS = {
    **dict.fromkeys(("model", "input", "stream"), "OpenAIResponses decides it"),
    **dict.fromkeys(("previous_response_id", "conversation"), "the history is in the store"),
    "instructions": "give the agent an instruction",
    "tools": "pass server_tools, or give the agent tools",
    "background": "a stop could not end such a response",
}


def check_extra_body(extra_body: Mapping[str, Any], error: type[Exception]) -> None:
    if own := sorted(_OWN_FIELDS.keys() & extra_body.keys()):
        raise error(f"extra_body cannot set {own[0]!r}: {_OWN_FIELDS[own[0]]}")


def to_body(
    request: ModelRequest, server_tools: Sequence[Json], own_fields: Json, refused: Container[str]
) -> Json:
    """Return the fields for a request, less those that we add unasked and that are `refused`.

    The agent's settings go over the model's `own_fields`.
    """
    settings = request.settings
    check_extra_body(settings.extra_body, ModelError)
    if request.is_summary:
        server_tools, own_fields = (), without_tools(own_fields)
    include = [ENCRYPTED_REASONING] if ENCRYPTED_REASONING not in refused else []
    body = {
        "store": False,
        "instructions": request.instruction or None,
        "include": [*include, *results_to_include(server_tools)] or None,
        "tools": [*converted_tools(request.tools, _functions), *server_tools] or None,
        "text": _format(request, refused),
    }
    chosen = {
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "max_output_tokens": settings.max_tokens,
        "tool_choice": _tool_choice(request, server_tools),
    }
    merged = _given(body)
    for fields in (own_fields, _given(chosen), settings.extra_body):
        for name, value in fields.items():
            merged[name] = _merge(name, merged.get(name), value)
    settle_tool_choice(merged, settings)
    return merged


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _merge(name: str, old: object, new: object) -> object:
    """Let `new` replace `old`, except in the fields that hold several unrelated settings."""
    if name == "include" and isinstance(old, list) and isinstance(new, list):
        return [*old, *(each for each in new if each not in old)]
    if name in ("reasoning", "text") and isinstance(old, dict) and isinstance(new, dict):
        return old | new
    return new


def _functions(tools: Sequence[ToolSpec]) -> list[Item]:
    return [
        Item(
            type="function",
            name=tool.name,
            description=tool.description,
            parameters=portable_schema(tool.parameters),
            # Left to itself, this API makes every optional parameter a required one.
            strict=False,
        )
        for tool in tools
    ]


def format_key(request: ModelRequest) -> str:
    """Return what stands for the output's format among the things that a server has refused."""
    return strict_json(request.output_schema)


def _format(request: ModelRequest, refused: Container[str]) -> Json | None:
    # Beside tools, some servers that force the format leave the model no way to call them.
    schema = request.output_schema
    if schema is None or schema.get("type") != "object" or request.tools:
        return None
    if format_key(request) in refused:  # The instruction names the format too.
        return None
    form = {"type": "json_schema", "name": "answer", "schema": portable_schema(schema)}
    return {"format": form | {"strict": False}}


def _tool_choice(request: ModelRequest, server_tools: Sequence[Json]) -> Json | str | None:
    choice = request.settings.tool_choice
    if choice in (None, "auto", "none", "required"):
        return choice
    is_function = any(tool.name == choice for tool in request.tools)
    if not is_function and any(tool["type"] == choice for tool in server_tools):
        return {"type": choice}
    return {"type": "function", "name": choice}
