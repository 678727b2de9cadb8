"""What the runtime asks of a model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs

from ..records._events import ModelMessage, ToolReport, ToolResult, UserMessage
from ..records._parts import ModelPart, Reasoning, Text
from ..records._record import Usage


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
    model messages since the last user message.
    """

    instruction: str = ""
    messages: Sequence[UserMessage | ModelMessage | ToolResult | ToolReport]
    tools: Sequence[ToolSpec] = ()
    step: int = 0


@attrs.frozen
class ModelReply:
    """A model's whole reply."""

    parts: Sequence[ModelPart]
    usage: Usage = attrs.field(default=Usage(), kw_only=True)


class Model(Protocol):
    """A language model. If it has an `aclose` method, the last runner that uses it calls that."""

    async def generate(
        self, request: ModelRequest, emit: Callable[[Text | Reasoning], None]
    ) -> ModelReply:
        """Return the whole reply, passing each new piece of it to `emit` on the way.

        A cancel must close the connection. What was emitted by then is the partial answer.
        """
        ...
