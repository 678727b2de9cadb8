"""The tool with which a model stops its background tools.

The agent's loop does the stopping, as soon as the call is stored. The tool itself only waits for a
moment, and tells the model how far that has got.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import trio

from ..agents._agent import STOP_STREAMING
from ..stopping._tree import blocks_around_caller
from ..tools._context import ToolContext
from ..tools._tool import Tool, string_argument, string_parameter
from ._attempt import CallScope

# For how many seconds the model is kept waiting before it is told that the stop is pending.
_WAIT = 1.0


class StopStreaming(Tool):
    """The tool that is added for an agent with background tools. Its name is ADK's."""

    def __init__(self) -> None:
        super().__init__(STOP_STREAMING)

    @property
    def description(self) -> str:
        return "Stop all the running calls of a background tool."

    @property
    def parameters(self) -> Mapping[str, Any]:
        return string_parameter("function_name", description="The tool's name.")

    def bind(self, args: Mapping[str, Any]) -> Callable[[ToolContext], Any]:
        string_argument(args, "function_name")
        return _report


async def _report(ctx: ToolContext) -> dict[str, str]:
    step = next(b for b in blocks_around_caller() if isinstance(b, CallScope)).attempt.step
    outcome = functools.partial(step.conversation.background.outcome, ctx.call_id)
    with trio.move_on_after(_WAIT):
        while outcome() == "pending":
            await step.run.journal.changed()
    return {"status": outcome()}
