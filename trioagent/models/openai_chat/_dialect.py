"""This module learns which form of a request a server takes, from what it turns down.

A change is tried when a refusal calls for it, and is kept for later requests only once a request
with it has succeeded. A field that the user has set is never left out.
"""

import re

import attrs

from ..wire._failures import Failure
from ..wire._forms import Json
from ._reply import REASONING_FIELDS

_LIMITS = ("max_tokens", "max_completion_tokens")
# These words show that the server objects to the limit's value, and not to its name. The limit is
# then not renamed, because the server might ignore a name that it does not know.
_BAD_VALUE = (
    "too (large|high|big|small|low)|(less|more|larger|higher|smaller) than|greater|at (most|least)"
    "|range|between|exceed|maximum|minimum|positive|[<>]|(above|below|over|up to|limit of) [0-9]"
)
_MISSING = "missing|must be passed|required"
# Gemini 3 takes this in place of a signature, on a call that another model has made.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


@attrs.define
class Dialect:
    """What is known of one server.

    `refused` are the optional fields that it does not take, and `needed` are those that it wants
    on every message with calls. `limit` is its name for the limit on tokens, if it has refused one.
    """

    refused: set[str] = attrs.Factory(set)
    needed: set[str] = attrs.Factory(set)
    limit: str | None = None
    takes_stream_options: bool = False
    suspects_stream_options: bool = False


class Negotiation:
    """The forms of one request that are tried. `chosen` are the fields that the user has set."""

    def __init__(self, dialect: Dialect, body: Json, chosen: Json) -> None:
        self._dialect = dialect
        self._body = body
        self._optional = {
            key
            for key in body.keys() & {"stream_options", "response_format"}
            if not (key in chosen and chosen[key] is body[key])
        }
        self._refused = set(dialect.refused)
        self._needed = set(dialect.needed)
        self._limit = dialect.limit
        self._has_renamed = False
        # These fields are left out of this request only, as the server may take them in others.
        self._doubted: set[str] = set()

    def body(self) -> Json:
        without = (self._refused | self._doubted) & self._optional
        body = {key: value for key, value in self._body.items() if key not in without}
        if self._limit:
            # Of two limits the later one wins, which is the agent's over the model's.
            body = {self._limit if key in _LIMITS else key: value for key, value in body.items()}
        if self._needed or self._refused & REASONING_FIELDS:
            body["messages"] = [self._message(message) for message in body["messages"]]
        return body

    def adapt(self, failure: Failure) -> bool:
        """Change the request as a refusal calls for, and return whether there was any change."""
        return failure.status in (400, 422) and (
            self._add_needed(failure)
            or self._drop_named(failure)
            or self._rename_limit(failure)
            or self._doubt_stream_options(failure)
        )

    def succeed(self) -> None:
        dialect = self._dialect
        if "stream_options" in self._doubted:
            # The refusal may have had another cause that has passed. Budgets need the usage that
            # `stream_options` asks for. So the field is left out for good only once that has helped
            # two requests, and no request with the field has succeeded.
            if dialect.suspects_stream_options and not dialect.takes_stream_options:
                self._refused.add("stream_options")
            dialect.suspects_stream_options = True
        elif "stream_options" not in self._refused:
            dialect.takes_stream_options = True
        dialect.refused |= self._refused
        dialect.needed |= self._needed
        dialect.limit = self._limit or dialect.limit

    def _message(self, message: Json) -> Json:
        if "tool_calls" not in message and self._refused.isdisjoint(message):
            return message  # A copy would have to be encoded again.
        message = dict(message)
        if calls := message.get("tool_calls"):
            if "reasoning_content" in self._needed:  # Kimi takes an empty one for none.
                message["reasoning_content"] = message.get("reasoning_content") or " "
            if "thought_signature" in self._needed:  # Only the first of parallel calls has one.
                message["tool_calls"] = [{"extra_content": _UNSIGNED} | calls[0], *calls[1:]]
        return {key: value for key, value in message.items() if key not in self._refused}

    def _add_needed(self, failure: Failure) -> bool:
        if not re.search(_MISSING, failure.detail, re.IGNORECASE):
            return False
        named = set(filter(failure.blames, {"reasoning_content", "thought_signature"}))
        new = named - self._needed
        self._needed |= new
        return bool(new)

    def _drop_named(self, failure: Failure) -> bool:
        sent = {key for key in REASONING_FIELDS for each in self._body["messages"] if key in each}
        droppable = (sent | self._optional) - self._refused - self._doubted - self._needed
        named = set(filter(failure.blames, droppable))
        # Some servers name only the innermost field, or only the type of the format.
        for inner, key in (("include_usage", "stream_options"), ("json_schema", "response_format")):
            if key in droppable and failure.blames(inner):
                named.add(key)
        for key in named:
            # A refused schema is left out of this request only, because the server may take another
            # agent's. The instruction has the schema too, so the model still knows the format.
            is_of_schema = key == "response_format" and "invalid schema" in failure.detail.lower()
            (self._doubted if is_of_schema else self._refused).add(key)
        return bool(named)

    def _rename_limit(self, failure: Failure) -> bool:
        sent = [key for key in self._body if key in _LIMITS]
        if (
            self._has_renamed
            or not (sent and any(map(failure.blames, _LIMITS)))
            or re.search(_BAD_VALUE, failure.detail, re.IGNORECASE)
        ):
            return False
        refused = self._limit or next(filter(failure.blames, sent), sent[0])
        [self._limit] = set(_LIMITS) - {refused}
        self._has_renamed = True
        return True

    def _doubt_stream_options(self, failure: Failure) -> bool:
        """After a refusal that names nothing, leave out the field that is likeliest unknown."""
        is_sent = "stream_options" in self._optional - self._refused - self._doubted
        if self._dialect.takes_stream_options or not (is_sent and failure.is_vague):
            return False
        # A 422 comes from a check of the body's form, so it would come again. A 400 may not.
        (self._refused if failure.status == 422 else self._doubted).add("stream_options")
        return True
