"""This module builds the body of a request, and gives up what the server will not take back.

Only what was added unasked is ever given up: earlier thinking, the blocks and the container of the
server's tools, and a format that the instruction asks for as well. A user's setting is always sent.
"""

import contextlib
import datetime
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from ..models.wire._content import strict_json
from ..models.wire._conversions import converted_tools
from ..models.wire._failures import Failure
from ..models.wire._forms import Json
from ..models.wire._tool_choice import settle_tool_choice
from ..records._errors import ContextOverflow
from ..records._parts import ModelPart
from ..records._request import ModelRequest
from ..records._settings import without_tools
from ._history import History, LeftOut, reply_blocks, to_history
from ._tools import Tools

logger = logging.getLogger("trioagent")

# The API wants a limit. Every current model can write this much, and twice as much.
DEFAULT_MAX_TOKENS = 32_000
OWN_FIELDS = frozenset({"model", "messages", "system", "tools", "stream"})

# The server's words for each thing that it will not take back.
_FORMAT = r"output_config(?!\.effort)|output.format|structured output|grammar|schema is too"
_THINKING = r"`(redacted_)?thinking`|thinking.block|\.thinking\b"
_SERVER_BLOCKS = r"(srv|mcp)toolu_|\w_tool_(use|result)|encrypted_|citation"


@attrs.frozen(kw_only=True)
class Options:
    """What a `Claude` puts in each of its requests."""

    model: str
    thinking: Json | None
    server_tools: Sequence[Json]
    cache_control: Json | None
    cite_files: bool
    extra_body: Json

    def for_summary(self) -> "Options":
        """Return the options for a summary, which needs no tools, and is of no use in the cache."""
        body = without_tools(self.extra_body)
        return attrs.evolve(self, server_tools=(), cache_control=None, extra_body=body)


class Question:
    """One question, in the form in which the server is next to be asked it.

    With `has_asides`, the answer must be JSON, so what the model says before it uses one of the
    server's tools counts as reasoning.
    """

    def __init__(
        self, request: ModelRequest, options: Options, origin: str, refused_formats: set[str]
    ) -> None:
        self.origin = origin
        self.tools = converted_tools(request.tools, Tools)
        self.has_asides = request.output_schema is not None and bool(options.server_tools)
        self._request = request
        self._options = options
        self._refused_formats = refused_formats
        self._fields = _fields(request, options, self.tools)
        self._format: Json | None = None
        self._suspected_format = ""
        self._left_out: LeftOut = ""
        self._history = self._to_history("")
        self._container = _live_id(self._history.container) if options.server_tools else None

    @property
    def notes(self) -> Json:
        """What the reply is to keep, so that later requests begin as this one does."""
        return self._history.notes

    def body(self, paused: Sequence[ModelPart], container: Json | None) -> Json:
        """Return the body. `paused` is the reply so far, if the server is to go on with it."""
        body: Json = self._fields | {"messages": list(self._history.messages)}
        self._format = _output_format(self._request, self._options, self._fields)
        if self._suspected_format or strict_json(self._format) in self._refused_formats:
            self._format = None
        if self._format:
            body["output_config"] = {**body.get("output_config", {}), "format": self._format}
        if id := container["id"] if container else self._container:
            given = body.get("container")
            body["container"] = {"id": id, **given} if isinstance(given, dict) else given or id
        if self._options.cache_control:
            _mark_for_cache(body, self._options.cache_control)
        if blocks := reply_blocks(paused, self.origin, self.tools):
            if blocks[-1]["type"] == "text":  # The server refuses to go on from a blank.
                blocks[-1]["text"] = blocks[-1]["text"].rstrip()
            body["messages"].append({"role": "assistant", "content": blocks})
        return body

    def adapt(self, failure: Failure) -> bool:
        """Leave out what a failure blames, and return whether that has changed the request."""
        if failure.status not in (400, 404, 422) or failure.kind is ContextOverflow:
            return False
        said = failure.detail
        if self._options.cache_control and re.search("cache_control|prompt caching", said):
            failure.remedy = "if it has no prompt cache, pass cache=False"
        if self._format and re.search(_FORMAT, said, re.IGNORECASE):
            self._suspected_format = strict_json(self._format)
            logger.info("Claude's server refused an output schema, so only the instruction has it")
            return True
        if self._container and "container" in said.lower():
            self._container = None
            logger.info("Claude's server no longer has the container, so it starts a new one")
            return True
        if re.search(_SERVER_BLOCKS, said):
            return self._leave_out("all", "the thinking and the results of its tools")
        if re.search(_THINKING, said) and not self._left_out:
            return self._leave_out("thinking", "the thinking")
        return False

    def succeed(self) -> None:
        """Give a format up for later requests too, now that it has proved to be the cause."""
        if self._suspected_format:
            self._refused_formats.add(self._suspected_format)

    def _leave_out(self, left_out: LeftOut, what: str) -> bool:
        history = self._to_history(left_out)
        if history.messages == self._history.messages:
            return False
        self._left_out, self._history = left_out, history
        logger.info("Claude's server will not take back %s, so it is asked without", what)
        return True

    def _to_history(self, left_out: LeftOut) -> History:
        return to_history(
            self._request,
            self.origin,
            self.tools,
            left_out=left_out,
            must_think=_budget(self._fields) > 0,
            cite_files=self._options.cite_files,
        )


def check_extra_body(extra_body: Mapping[str, Any], error: type[Exception]) -> None:
    if own := sorted(OWN_FIELDS & extra_body.keys()):
        hint = ": the server's own go in server_tools" if own[0] == "tools" else ""
        raise error(f"extra_body cannot set {own[0]!r}, which Claude decides{hint}")
    if not isinstance(extra_body.get("output_config", {}), dict):
        raise error("the output_config in extra_body must be a dict")


def _fields(request: ModelRequest, options: Options, tools: Tools) -> Json:
    """Return all of the body but the messages."""
    settings, choice = request.settings, request.settings.tool_choice
    fields: Json = {"model": options.model}
    if request.instruction.strip():
        fields["system"] = [{"type": "text", "text": request.instruction}]
    if definitions := [*options.server_tools, *tools.definitions]:
        fields["tools"] = definitions
    if options.thinking is not None:
        fields["thinking"] = options.thinking
    fields |= options.extra_body
    for name in ("temperature", "top_p", "max_tokens"):
        if (value := getattr(settings, name)) is not None:
            fields[name] = value
    if choice is not None:
        kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
        fields["tool_choice"] = {"type": kind} if kind else {"type": "tool", "name": choice}
    fields |= settings.extra_body
    settle_tool_choice(fields, settings)
    # Thinking counts towards the limit, so a large budget must leave room for an answer.
    fields.setdefault("max_tokens", max(DEFAULT_MAX_TOKENS, _budget(fields) + 8000))
    return fields


def _budget(fields: Json) -> int:
    thinking = fields.get("thinking")
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    return budget if isinstance(budget, int) else 0


def _output_format(request: ModelRequest, options: Options, fields: Json) -> Json | None:
    """Return the format to which the server is to hold the answer, if it can do so faithfully."""
    schema = request.output_schema
    # Beside tools, a forced format can make the model skip a call. The server refuses it beside
    # citations.
    if schema is None or "tools" in fields or options.cite_files:
        return None
    if "format" in fields.get("output_config", {}) or _has_open_object(schema):
        return None
    import anthropic  # The client has loaded it by now.

    try:
        return {"type": "json_schema", "schema": anthropic.transform_schema(dict(schema))}
    except (ValueError, TypeError):  # Such as for a field that can hold any value.
        return None


def _has_open_object(schema: object) -> bool:
    """Whether a schema has a dict or a tuple. The server's form would allow only an empty dict."""
    if isinstance(schema, Mapping):
        is_object = schema.get("type") == "object"
        if is_object and ("properties" not in schema or schema.get("additionalProperties")):
            return True
        return "prefixItems" in schema or any(map(_has_open_object, schema.values()))
    return isinstance(schema, list) and any(map(_has_open_object, schema))


def _live_id(container: Json | None) -> str | None:
    if container is None:
        return None
    with contextlib.suppress(KeyError, TypeError, ValueError):
        expires_at = datetime.datetime.fromisoformat(container["expires_at"])
        if expires_at <= datetime.datetime.now(datetime.UTC):
            return None
    return str(container["id"])


def _mark_for_cache(body: Json, cache_control: Json) -> None:
    """Use three of the four marks that a request may have, in copies of the lists in `body`.

    The first mark is after the tools and the instruction, which other sessions share. The last is
    at the end. The third is where the previous request ended, because the server looks for a cached
    prefix only 20 blocks back from a mark.
    """

    def marked(blocks: Sequence[Json]) -> list[Json]:
        return [*blocks[:-1], {"cache_control": cache_control} | blocks[-1]]

    if "system" in body:
        body["system"] = marked(body["system"])
    elif "tools" in body and not body["tools"][-1].get("defer_loading"):
        body["tools"] = marked(body["tools"])
    messages = body["messages"]
    for index in (-1, -3)[: 1 + (len(messages) > 2)]:
        messages[index] = {"role": "user", "content": marked(messages[index]["content"])}
