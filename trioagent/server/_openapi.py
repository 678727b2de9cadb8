"""This module builds the description of the routes that is served at /openapi.json."""

from collections.abc import Iterable
from typing import Any

import attrs

from .. import Citation, EffectRecord, RunRecord, Session, Usage
from ._inputs import MAX_LINGER

_ABOUT_ADK = (
    "The routes of `adk api_server` are served too, in ADK's JSON: `/list-apps`, "
    "`/apps/{app}/users/{user}/sessions`, `/run` and `/run_sse`. "
    "They are described in trioagent's docs/adk-http.md."
)
_STRING = {"type": "string"}
_OBJECT = {"type": "object"}
_BOOLEAN = {"type": "boolean"}
_CURSOR = {"type": ["string", "null"], "description": "The `after` of the next page, if any."}
_PAGING = {
    "limit": {"type": "integer", "minimum": 1, "maximum": 1000, "default": 100},
    "after": _STRING,
}


def _object(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required)}


def _one_of(*words: str) -> dict[str, Any]:
    return {"type": "string", "enum": list(words)}


def _list_of(items: object) -> dict[str, Any]:
    return {"type": "array", "items": items}


def _named(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}


def _fields(kind: Any, **known: object) -> dict[str, Any]:
    names = [field.name for field in attrs.fields(kind) if field.name[0] != "_"]
    return _object({name: known.get(name, {}) for name in names}, *names)


def _json(description: str, schema: object) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


_RECORD = _json("The run's record.", _named("RunRecord"))
_STREAM = {
    "description": "One Event in each `data:`. Stored ones have their `seq` as `id:`.",
    "content": {"text/event-stream": {"schema": _STRING}},
}
_STREAMING = {
    "on_disconnect": _one_of("detach", "abort", "continue") | {"default": "detach"},
    "linger": {
        "type": "number",
        "exclusiveMinimum": 0,
        "maximum": MAX_LINGER,
        "description": "Apply `on_disconnect` only once nobody has followed or read the run on "
        "any replica for so many seconds. It also works without a stream.",
    },
    "stream": _BOOLEAN | {"default": True},
}
_PART = _object(
    {"type": _one_of("Text", "Image", "File"), "data": _STRING | {"contentEncoding": "base64"}}
    | dict.fromkeys(("text", "media_type", "url", "name"), _STRING),
    "type",
)
_START = {
    "message": {"anyOf": [_STRING, _list_of({"anyOf": [_STRING, _PART]})]},
    **dict.fromkeys(("session", "user", "run_id"), _STRING),
    "state": _OBJECT,
    "busy": _one_of("reject", "queue", "interrupt", "rollback"),
}
_ANSWERS = {
    "answers": _OBJECT | {"description": "Any JSON value, by the `id` of its question."},
    "declines": _OBJECT
    | {"additionalProperties": _STRING, "description": "A reason, by the `id` of its question."},
}
_TIME_OR_NULL = {"type": ["string", "null"], "format": "date-time"}
_STRING_OR_NULL = {"type": ["string", "null"]}
_COUNT_OR_NULL = {"type": ["integer", "null"]}
_FINISHES = "stop", "tool_calls", "length", "refusal", "content_filter", "context_overflow", "error"
_SCHEMAS = {
    "RunRecord": _fields(
        RunRecord,
        **dict.fromkeys(("id", "app", "user", "session_id", "agent", "status", "text"), _STRING),
        **dict.fromkeys(("created_at", "updated_at"), _STRING | {"format": "date-time"}),
        reason=_object({"type": _STRING, "message": _STRING}) | {"type": ["object", "null"]},
        receipts=_list_of(_object(dict.fromkeys(("call_id", "tool", "status"), _STRING))),
        questions=_list_of(_named("Event")),
        effects=_list_of(_named("EffectRecord")),
        wakes_at=_TIME_OR_NULL,
        usage=_named("Usage") | {"description": "Of this run alone."},
        total_usage=_named("Usage") | {"description": "Of this run and all those nested in it."},
    ),
    "Usage": _fields(
        Usage,
        model_calls={"type": "integer"},
        **dict.fromkeys(("input_tokens", "output_tokens"), _COUNT_OR_NULL),
        **dict.fromkeys(
            ("cache_read_tokens", "cache_write_tokens"),
            _COUNT_OR_NULL | {"description": "A part of `input_tokens`."},
        ),
        reasoning_tokens=_COUNT_OR_NULL | {"description": "A part of `output_tokens`."},
    ),
    "Citation": _fields(
        Citation,
        url=_STRING_OR_NULL | {"description": "A model's text: link to it only if it is http(s)."},
        **dict.fromkeys(("title", "quote"), _STRING_OR_NULL),
        **dict.fromkeys(
            ("start", "end"), _COUNT_OR_NULL | {"description": "In code points of the `text`."}
        ),
    ),
    "EffectRecord": _fields(
        EffectRecord,
        **dict.fromkeys(("name", "label", "key"), _STRING),
        args=_OBJECT,
        status=_one_of("running", "done", "failed", "uncertain", "undo_due", "undone"),
        undo_at=_TIME_OR_NULL,
    ),
    "Event": _object(
        dict.fromkeys(("type", "run_id", "author"), _STRING)
        | {"seq": {"type": ["integer", "null"]}}
        | {"host": _STRING | {"description": "Only if ADK has made it: its step or call."}}
        | {
            "usage": {"anyOf": [_named("Usage"), {"type": "null"}]},
            "model": _STRING_OR_NULL | {"description": "What has answered, in its server's words."},
            "finish": {"enum": [*_FINISHES, None], "description": "How a ModelMessage has ended."},
            "citations": _list_of(_named("Citation")),
        },
        "type",
    ),
    "Session": _fields(Session, id=_STRING, events=_list_of(_named("Event")), state=_OBJECT),
    "Error": _object({"error": _object({"type": _STRING, "message": _STRING})}, "error"),
}


def _operation(
    name: str,
    summary: str,
    responses: dict[str, Any],
    *,
    query: dict[str, Any] | None = None,
    headers: Iterable[str] = (),
    body: object = None,
) -> dict[str, Any]:
    parameters = [{"name": key, "in": "query", "schema": of} for key, of in (query or {}).items()]
    parameters += [{"name": key, "in": "header", "schema": _STRING} for key in headers]
    return {
        "operationId": name,
        "summary": summary,
        "parameters": parameters,
        "responses": responses | {"default": _json("An error.", _named("Error"))},
    } | ({"requestBody": _json("Unknown fields are refused.", body)} if body else {})


def _paths() -> dict[str, dict[str, Any]]:
    started = {"200": _STREAM, "202": _RECORD}
    runs = _object({"runs": _list_of(_named("RunRecord")), "next": _CURSOR})
    filters = dict.fromkeys(("session", "user", "status", "parent"), _STRING)
    node = _object({"record": _named("RunRecord"), "events": _list_of(_named("Event"))})
    reason = {"reason": _one_of("abort", "detach", "rollback"), "message": _STRING}
    stop = _object(reason | {"effects": _one_of("undo", "keep")}, "reason")
    still_due = _object({"runs": _list_of(_named("RunRecord"))})
    summary = _object(dict.fromkeys(("id", "user", "updated_at"), _STRING))
    sessions = _json("A page.", _object({"sessions": _list_of(summary), "next": _CURSOR}))
    user = {"user": _STRING}
    return {
        "/runs": {
            "post": _operation(
                "start", "Start a run", started, body=_object(_START | _STREAMING, "message")
            ),
            "get": _operation(
                "listRuns",
                "List runs",
                {"200": _json("A page.", runs)},
                query=filters | dict.fromkeys(("newest_first", "undo_due"), _BOOLEAN) | _PAGING,
            ),
        },
        "/runs/{id}": {"get": _operation("getRun", "Read a run", {"200": _RECORD})},
        "/runs/{id}/events": {
            "get": _operation(
                "events",
                "Replay a run, then follow it",
                {"200": _STREAM},
                query={"after": {"type": "integer"}, "follow": _BOOLEAN | {"default": True}},
                headers=["Last-Event-ID"],
            )
        },
        "/runs/{id}/tree": {
            "get": _operation(
                "tree",
                "Read a run and those nested in it",
                {"200": _json("Parents come first.", _object({"runs": _list_of(node)}))},
            )
        },
        "/media/{id}": {
            "get": _operation(
                "media",
                "Fetch one picture or file of a run's event",
                {"200": {"description": "Its bytes.", "content": {"*/*": {}}}},
                query={"seq": {"type": "integer"}, "part": {"type": "integer", "default": 0}},
            )
        },
        "/runs/{id}/stop": {"post": _operation("stop", "Stop a run", {"200": _RECORD}, body=stop)},
        "/runs/{id}/resume": {
            "post": _operation(
                "resume", "Resume a run", started, body=_object(_ANSWERS | _STREAMING)
            )
        },
        "/runs/{id}/answer": {
            "post": _operation(
                "answer",
                "Store answers, for a live run too",
                {"200": _RECORD},
                body=_object(_ANSWERS),
            )
        },
        "/runs/{id}/try-undos": {
            "post": _operation(
                "tryUndos",
                "Try the due undos of a run and of those nested in it",
                {"200": _json("The runs that still have an undo due.", still_due)},
            )
        },
        "/runs/{id}/dismiss-undo": {
            "post": _operation(
                "dismissUndo",
                "Give up a due undo",
                {"200": _RECORD},
                body=_object({"key": _STRING}, "key"),
            )
        },
        "/sessions": {
            "get": _operation(
                "listSessions", "List sessions", {"200": sessions}, query=user | _PAGING
            )
        },
        "/sessions/{id}": {
            "get": _operation(
                "getSession", "Read a session", {"200": _json("It.", _named("Session"))}, query=user
            ),
            "delete": _operation(
                "deleteSession", "Delete a session", {"204": {"description": "Gone."}}, query=user
            ),
        },
        "/health": {
            "get": _operation("health", "Check the server", {"200": _json("It is up.", _OBJECT)})
        },
    }


def describe(app: str, root: str) -> dict[str, Any]:
    in_path = {"parameters": [{"name": "id", "in": "path", "required": True, "schema": _STRING}]}
    return {
        "openapi": "3.1.0",
        "info": {"title": f"{app} on trioagent", "version": "1", "description": _ABOUT_ADK},
        "servers": [{"url": root or "/"}],
        "paths": {
            path: item | in_path if "{id}" in path else item for path, item in _paths().items()
        },
        "security": [{}, {"token": []}],
        "components": {
            "schemas": _SCHEMAS,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
