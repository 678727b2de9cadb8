"""What a model is asked, and what it replies. Neither is stored as it is.

These are public, because users write models and hooks against them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from ._events import NO_USAGE, Finish, ModelMessage, Seen, ToolResult, Usage, UserMessage
from ._parts import Citation, ModelPart
from ._settings import ModelSettings
from ._transcript import as_told_to


@attrs.frozen(kw_only=True)
class ToolSpec:
    """A tool as a model is told of it. `parameters` is a JSON Schema of an object."""

    name: str
    description: str
    parameters: Mapping[str, Any]


@attrs.frozen(kw_only=True)
class ModelRequest:
    """One question to a model.

    In `messages`, every call is followed by its result, in call order. `step` counts the whole
    model messages of this `agent` since the last user message. With an `output_schema`, the
    instruction already asks for an answer that fits it. `is_summary` marks the request of a
    `Compaction`, for which a model is to offer none of its server's own tools.
    """

    instruction: str = ""
    messages: Sequence[Seen]
    tools: Sequence[ToolSpec] = ()
    step: int = 0
    agent: str = ""
    settings: ModelSettings = attrs.field(default=ModelSettings())
    output_schema: Mapping[str, Any] | None = None
    is_summary: bool = attrs.field(default=False, eq=False, repr=False)

    def transcript(self) -> list[UserMessage | ModelMessage | ToolResult]:
        """Return `messages` in the three roles that providers have.

        Reports, corrections, summaries and the messages of other agents come as the user's text.
        """
        return as_told_to(self.agent, self.messages)


@attrs.frozen
class ModelReply:
    """All that a model has sent for one request.

    `model` is the name that the server gives for what has answered. `finish` says how the reply
    ended, and `finish_detail` has the server's own words for a bad ending. The runtime takes no
    reply for whole that ends with "content_filter", "context_overflow" or "error".

    `has_server_output` says that one of the server's own tools has made or done something, such as
    a picture. Such a reply is not empty even with no text, so it is never asked for again.
    """

    parts: Sequence[ModelPart]
    usage: Usage = attrs.field(default=NO_USAGE, kw_only=True)
    model: str | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)
    finish: Finish | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)
    finish_detail: str = attrs.field(default="", kw_only=True, eq=False, repr=False)
    citations: Sequence[Citation] = attrs.field(default=(), kw_only=True, eq=False, repr=False)
    has_server_output: bool = attrs.field(default=False, kw_only=True, eq=False, repr=False)
