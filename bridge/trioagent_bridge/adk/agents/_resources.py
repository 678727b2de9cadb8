"""This module keeps a converted app's toolsets and plugins open, and closes them once."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from google.adk.tools.base_toolset import BaseToolset

from trioagent import Agent, ModelError, ModelRequest, Reasoning, RunContext, Text

from .._artifacts import OffersArtifacts
from .._running import Closer
from ..context._services import Services
from ..tools._toolset import AdkToolset
from ._model import PreparedRequest


class AppResources(Closer, OffersArtifacts):
    """A toolset with no tools, which closes an app's toolsets and plugins.

    Every agent of the app lists it, so they are closed once, by the last runner to leave.
    """

    def __init__(self, services: Services) -> None:
        self._services, plugins = services, services.plugins
        self._toolsets: dict[int, BaseToolset] = {}

        async def close() -> None:
            closes = [toolset.close() for toolset in self._toolsets.values()]
            ends = await asyncio.gather(*closes, plugins.close(), return_exceptions=True)
            if errors := [end for end in ends if isinstance(end, Exception)]:
                raise errors[0] if len(errors) == 1 else ExceptionGroup("closing", errors)

        super().__init__("the toolsets and plugins of an ADK app", close)

    def add(self, toolset: BaseToolset) -> None:
        self._toolsets[id(toolset)] = toolset

    def placeholder_agent(self, name: str) -> Agent:
        """Return an agent that lists this toolset and never runs.

        A `Workflow` needs one, because it keeps open only the toolsets of its agents.
        """
        return Agent(name, model=_NoModel(), tools=[self])

    async def prepare(self, request: ModelRequest, ctx: RunContext) -> ModelRequest:
        # Our instruction is cleared, because ADK asks for the `output_schema` in its own way.
        return PreparedRequest.of(request, instruction="")


class AgentToolset(AdkToolset):
    """A toolset of a converted agent, which only lists its tools.

    ADK lets it edit the request as that is built, and `AppResources` closes it.
    """

    closes = False

    async def prepare(self, request: ModelRequest, ctx: RunContext) -> ModelRequest:
        return request


class _NoModel:
    """The model of a placeholder agent, which fails if it is ever asked."""

    async def generate(
        self, request: ModelRequest, emit: Callable[[Text | Reasoning], None]
    ) -> NoReturn:
        raise ModelError(f"{request.agent} only keeps those open: transfer to another agent")
