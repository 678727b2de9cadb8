"""Where the race kit listens: right around the calls into tools and models.

It must see those of runners that tools make for themselves too, so it cannot wrap the agents.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import trio

from ..records._request import ModelReply, ModelRequest
from ..tools._context import ToolContext
from ..tools._tool import Tool
from ._reply import Draft


class Probe(Protocol):
    def tool(
        self, tool: Tool, invoke: Callable[[ToolContext], Any], grace: float
    ) -> Callable[[ToolContext], Any]:
        """Return what to call in place of `invoke`."""

    async def model(
        self, draft: Draft, request: ModelRequest, ask: Callable[[], Awaitable[ModelReply]]
    ) -> ModelReply:
        """Return what `ask` does."""


probe = trio.lowlevel.RunVar[Probe | None]("trioagent.probe", default=None)
