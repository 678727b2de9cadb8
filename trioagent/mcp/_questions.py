"""This module turns a server's elicitation into a question, and the answer into the server's form.

A question's key comes from what it asks. So if a call is made again and the server asks the same,
it gets the stored answer. If the server asks something else, the person is asked again.
"""

import collections
import hashlib
import itertools
import json
from collections.abc import Mapping
from typing import Any

import attrs
import jsonschema  # type: ignore[import-untyped]
import mcp_types as types
import pydantic
import referencing

from ..records._questions import Decline
from ..tools._context import ToolContext
from ._server import MCPServerError, Server


@attrs.frozen
class Elicitation:
    """A server's question. `details` has its `message`, and a form's `schema` or a page's `url`."""

    details: Mapping[str, Any]
    key: str


class Numbering:
    """Gives keys to a call's questions. They are numbered, because it may ask one thing twice."""

    def __init__(self) -> None:
        self._counts = collections.Counter[str]()

    def next(self, params: types.ElicitRequestParams, name: str = "") -> Elicitation:
        details: dict[str, Any] = {"message": params.message}
        if isinstance(params, types.ElicitRequestURLParams):
            details["url"] = params.url
        else:
            details["schema"] = params.requested_schema
        digest = hashlib.sha256(json.dumps([name, details], sort_keys=True).encode()).hexdigest()
        self._counts[digest] += 1
        return Elicitation(details, f"{digest[:32]} {self._counts[digest]}")


class Asker:
    """Asks the questions of one attempt at a call."""

    def __init__(self, server: Server, ctx: ToolContext) -> None:
        self._server, self._ctx = server, ctx
        self._answers: dict[str, types.ElicitResult] = {}

    def parse(self, request: object) -> types.ElicitRequestParams:
        """Return the question in one of a result's `inputRequests`."""
        if not self._server.elicitation:
            raise MCPServerError(
                f"{self._server} asked for input, so the call did not finish: give its toolset "
                "elicitation=True"
            )
        try:
            return types.ElicitRequest.model_validate(request, by_name=False).params
        except pydantic.ValidationError:
            raise MCPServerError(
                f"{self._server} asked for something other than a form or a visit to a URL, such "
                "as sampling or roots, which are not supported. The call did not finish."
            ) from None

    async def answer(self, question: Elicitation) -> types.ElicitResult:
        """Return the answer. One that does not fit is asked for again, with the `problem`."""
        details, tries = question.details, itertools.count(1)
        while question.key not in self._answers:
            answer = await self._ctx.ask(details, key=f"{question.key} {next(tries)}")
            try:
                self._answers[question.key] = _to_result(answer, question.details.get("schema"))
            except _Misfit as misfit:
                details = {**question.details, "problem": str(misfit)}
        return self._answers[question.key]


class _Misfit(Exception):
    """An answer is not what was asked for. The message is written for the person."""


def _to_result(answer: object, schema: Mapping[str, Any] | None) -> types.ElicitResult:
    fields = (schema or {}).get("properties")
    fields = {k: v for k, v in fields.items() if isinstance(v, dict)} if fields else {}
    if len(fields) == 1 and not isinstance(answer, dict | Decline):
        [(name, field)] = fields.items()
        if not isinstance(answer, bool) or field.get("type") == "boolean":
            # A person who types 12345 for a string means the digits, though they are JSON.
            is_digits = field.get("type") == "string" and type(answer) is int
            answer = {name: str(answer) if is_digits else answer}
    if answer is False or isinstance(answer, Decline):
        return types.ElicitResult(action="decline")
    if schema is None:
        if answer is not True:
            raise _Misfit("answer true once you have been to the URL, or decline")
        return types.ElicitResult(action="accept")
    if not isinstance(given := {} if answer is True else answer, dict):
        raise _Misfit(f"answer with a JSON object that has the fields {', '.join(fields)}")
    if fields and (unknown := given.keys() - fields.keys()):
        raise _Misfit(f"there is no field {min(unknown)!r}: the fields are {', '.join(fields)}")
    defaults = {name: field.get("default") for name, field in fields.items()}
    content = {k: v for part in (defaults, given) for k, v in part.items() if v is not None}
    _check(content, schema)
    try:
        return types.ElicitResult(action="accept", content=content)
    except pydantic.ValidationError:
        raise _Misfit("each field takes text, a number, true, false or a list of texts") from None


def _check(content: Mapping[str, Any], schema: Mapping[str, Any]) -> None:
    # With a registry of its own, the validator fetches no URL that the schema refers to.
    validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
    try:
        error = next(iter(validator.iter_errors(content)), None)
    except Exception:  # The schema is broken, so the server must judge the answer.
        return
    if error is not None:
        raise _Misfit(": ".join([*map(str, error.path), error.message]))
