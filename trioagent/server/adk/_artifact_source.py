"""This module finds the artifacts of a served agent.

They live in one of ADK's services, which is asyncio code that the server must not import. So each
tool or toolset that the bridge makes with such a service has an attribute `_adk_artifacts`, with
the methods of `Artifacts`. That name and those methods are all that the two sides share.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from ... import Agent, AgentTool, BaseAgent, Loop, Parallel, Sequential, Workflow
from ._parts import Json


class Place(NamedTuple):
    """The session whose artifacts are meant. A name that begins `user:` is the user's own."""

    app: str
    user: str
    session: str


class Artifacts(Protocol):
    """Versioned files, whose contents and metadata are in ADK's JSON.

    A `version` of None is the latest. A method raises `ValueError` only if the request is at fault,
    with a text that the client may see.
    """

    async def names(self, place: Place) -> list[str]: ...

    async def versions(self, place: Place, name: str) -> list[int]: ...

    async def load(self, place: Place, name: str, version: int | None) -> Json | None: ...

    async def metadata(self, place: Place, name: str, version: int | None) -> Json | None: ...

    async def all_metadata(self, place: Place, name: str) -> list[Json]: ...

    async def save(self, place: Place, name: str, part: Json, metadata: Json | None) -> int:
        """Return the new version, or raise pydantic's `ValidationError` if `part` is no `Part`."""

    async def delete(self, place: Place, name: str) -> None: ...


def artifacts_of(agent: BaseAgent) -> Artifacts | None:
    """Return the artifacts of the part that is nearest to the root, among those that have any."""
    agents = [agent]
    for each in agents:
        for tool in each.tools if isinstance(each, Agent) else ():
            found: Artifacts | None = getattr(tool, "_adk_artifacts", None)
            if found is not None:
                return found
        agents += [inner for inner in _agents_in(each) if inner not in agents]
    return None


def _agents_in(agent: BaseAgent) -> Iterator[BaseAgent]:
    if isinstance(agent, Agent):
        yield from agent.sub_agents
        yield from (tool.agent for tool in agent.tools if isinstance(tool, AgentTool))
    elif isinstance(agent, Sequential | Parallel | Loop | Workflow):
        yield from agent.agents
