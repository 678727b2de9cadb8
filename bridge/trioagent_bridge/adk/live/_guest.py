"""This module keeps audio and video out of all that a live session's run is given to store.

That includes the replies and the calls of an `AgentTool`'s agent, which `hosting` makes. It would
store them whole, to give them back to a resume, but a live session is never run again.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, cast

from trioagent import ModelRequest, Note, ToolCall, ToolContext
from trioagent.engine._guest import Guest, InnerTool, Lane, Report

from ._media import without_media


class LiveGuest(Guest):
    """The runtime as a live session sees it."""

    async def store(self, lane: Lane, report: Report, **options: Any) -> None:
        await super().store(lane, _harmless(report), **options)

    async def ask_model(self, lane: Lane, request: ModelRequest, model: Any) -> Note:
        return await super().ask_model(lane, request, cast(Any, _WithoutMedia(model)))

    async def call(self, author: str, call: ToolCall, tool: InnerTool) -> Note | Sequence[str]:
        harmless = tool._replace(
            tool=cast(Any, _WithoutMedia(tool.tool)),
            report=lambda *details: _harmless(tool.report(*details)),
        )
        return await super().call(author, call, harmless)


class _WithoutMedia:
    """A model whose note has no media, or a tool whose result has none."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def report(self, *details: object) -> Report:
        return _harmless(self._original.report(*details))

    def bind(self, args: Mapping[str, Any]) -> Callable[[ToolContext], Awaitable[Any]]:
        original = self._original.bind(args)

        async def invoke(ctx: ToolContext) -> Any:
            return without_media(await original(ctx))

        return invoke


def _harmless(report: Report) -> Report:
    return report._replace(data=without_media(report.data))
