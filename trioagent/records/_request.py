"""What a model is asked, and what it replies."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from ._history import Seen
from ._parts import ModelPart
from ._record import Usage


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
    messages: Sequence[Seen]
    tools: Sequence[ToolSpec] = ()
    step: int = 0


@attrs.frozen
class ModelReply:
    """A model's whole reply."""

    parts: Sequence[ModelPart]
    usage: Usage = attrs.field(default=Usage(), kw_only=True)
