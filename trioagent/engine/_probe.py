"""Where the race kit listens: right around the calls into tools, effects and models.

The kit must also see the calls of runners that tools make for themselves, so wrapping the agents
that it was given would not do. Outside the kit, `probe` is None.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import trio

from ..models._reply import Draft
from ..records._request import ModelReply, ModelRequest
from ..tools._context import ToolContext
from ..tools._effect import Effect, EffectContext
from ..tools._tool import Tool


class Probe(Protocol):
    """What the engine asks of the race kit, which sits above it and so cannot be imported."""

    def tool(
        self, tool: Tool, invoke: Callable[[ToolContext], Any], grace: float
    ) -> Callable[[ToolContext], Any]:
        """Return what to call in place of `invoke`."""

    def effect(
        self, effect: Effect[..., Any], role: str, ctx: EffectContext, call: Callable[[], Any]
    ) -> Callable[[], Any]:
        """Return what to call in place of `call`, which is the "effect", its "check" or its "undo".

        What is returned is called where `call` would be: on Trio, in a thread, or through `via`.
        """

    async def model(
        self, draft: Draft, request: ModelRequest, ask: Callable[[], Awaitable[ModelReply]]
    ) -> ModelReply:
        """Return what `ask` does."""


probe = trio.lowlevel.RunVar[Probe | None]("trioagent.probe", default=None)
