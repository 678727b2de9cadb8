"""What the agents of one converted app share, and have to close."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from google.adk.plugins.plugin_manager import PluginManager
from google.adk.tools.base_toolset import BaseToolset

from trioagent import Agent, ModelError, ModelRequest, Reasoning, RunContext, Text

from ._agent_model import PreparedRequest
from ._running import Closer
from ._toolset import AdkToolset


class AppParts(Closer):
    """Every agent lists it, so toolsets and plugins are closed once, by the last runner."""

    def __init__(self, plugins: PluginManager) -> None:
        self._toolsets: dict[int, BaseToolset] = {}

        async def close() -> None:
            closes = [toolset.close() for toolset in self._toolsets.values()]
            ends = await asyncio.gather(*closes, plugins.close(), return_exceptions=True)
            if errors := [end for end in ends if isinstance(end, Exception)]:
                raise errors[0] if len(errors) == 1 else ExceptionGroup("closing", errors)

        super().__init__("the toolsets and plugins of an ADK app", close)

    def add(self, toolset: BaseToolset) -> None:
        self._toolsets[id(toolset)] = toolset

    def holder(self, name: str) -> Agent:
        """An agent that never runs, since a `Workflow` keeps open only what its agents have."""
        return Agent(name, model=_NoModel(), tools=[self])

    async def prepare(self, request: ModelRequest, ctx: RunContext) -> ModelRequest:
        # ADK asks for the `output_schema` in its own way.
        return PreparedRequest.of(request, instruction="")


class ListedOnly(AdkToolset):
    """A toolset of a converted agent, whose own requests it edits, and whose app closes it."""

    closes = False

    async def prepare(self, request: ModelRequest, ctx: RunContext) -> ModelRequest:
        return request


class _NoModel:
    async def generate(
        self, request: ModelRequest, emit: Callable[[Text | Reasoning], None]
    ) -> NoReturn:
        raise ModelError(f"{request.agent} only keeps those open: transfer to another agent")
