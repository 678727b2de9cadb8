"""The tool with which a model stops its background tools.

The loop does the stopping, as soon as the call is stored. The tool only waits, and reports.
"""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

import trio

from ..tools._context import ToolContext
from ..tools._tool import InvalidArguments, Tool

if TYPE_CHECKING:
    from ._attempt import Attempt

_WAIT = 1.0


class StopStreaming(Tool):
    def __init__(self) -> None:
        super().__init__("stop_streaming")

    @property
    def description(self) -> str:
        return "Stop all the running calls of a background tool."

    @property
    def parameters(self) -> Mapping[str, Any]:
        return {
            "type": "object",
            "properties": {"function_name": {"type": "string", "description": "The tool's name."}},
            "required": ["function_name"],
            "additionalProperties": False,
        }

    def bind(self, args: Mapping[str, Any]) -> Callable[[ToolContext], Any]:
        if args.keys() != {"function_name"} or not isinstance(args["function_name"], str):
            raise InvalidArguments("it takes one argument, function_name, which is a string")
        return _report


async def _report(ctx: ToolContext) -> dict[str, str]:
    place = cast("Attempt", ctx._call).place
    outcome = functools.partial(place.lane.jobs.outcome, ctx.call_id)
    with trio.move_on_after(_WAIT):
        while outcome() == "pending":
            await place.host.changed()
    return {"status": outcome()}
