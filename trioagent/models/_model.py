"""What the runtime asks of a model."""

from collections.abc import Callable
from typing import Protocol

from ..records._parts import Reasoning, Text
from ..records._request import ModelReply, ModelRequest


class Model(Protocol):
    """A language model. If it has an `aclose` method, the last runner that uses it calls that."""

    async def generate(
        self, request: ModelRequest, emit: Callable[[Text | Reasoning], None]
    ) -> ModelReply:
        """Return the whole reply, passing each new piece of it to `emit` on the way.

        A cancel must close the connection. What was emitted by then is the partial answer. To
        show readers the arguments of a call as they arrive, use a `CallStream`.
        """
        ...
