"""What the runs of one entered runner share."""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import trio
from trio.lowlevel import enable_ki_protection

from ..agents._agent import Agent, BaseAgent
from ..agents._resources import Resources
from ..stopping._reasons import Handover, StopReason
from ..stores._store import Store
from ._family import agents_under
from ._link import Link, link_to
from ._settings import Settings

if TYPE_CHECKING:
    from ._supervisor import Supervisor

LEAVING = Handover("its worker is leaving")


class Worker:
    link: Link

    def __init__(self, settings: Settings, store: Store, app: str | None, *, nested: bool) -> None:
        self.settings = settings
        self.app = app
        # Whether it was entered under a tool call, and so is that tool's own business.
        self.nested = nested
        self.live: dict[Supervisor, None] = {}
        # By run, why `recover` last had to leave it, so that a poll says so only once.
        self.unrecovered: dict[str, str] = {}
        self.recovering: set[str] = set()
        self.draining = False
        self.closed = False
        self._store = store
        self._stores = Resources()
        self._parts = Resources()

    async def open(self) -> None:
        self.link = await link_to(self._store, self._stores)
        for agent in agents_under(self.settings.agent):
            await _open_parts(agent, self._parts)

    @contextlib.asynccontextmanager
    async def parts_of(self, agent: BaseAgent) -> AsyncIterator[None]:
        """Keep open the model and toolsets of an agent that may have been made at run time."""
        parts = Resources()
        try:
            await _open_parts(agent, parts)
            yield
        finally:
            await parts.release(self.settings.grace)

    def hand_over(self) -> None:
        self.draining = True
        for run in list(self.live):
            run.hand_over(LEAVING)

    async def drain(self) -> None:
        self.hand_over()
        for run in list(self.live):
            await run.wait_settled()

    @enable_ki_protection
    async def close(self, reason: StopReason | None) -> None:
        settings, patience = self.settings, self._store._transaction_timeout
        self.hand_over()
        if self.live:
            # Shielded so that runs are stored before what they use is closed. They bound
            # themselves, by their grace, their handler and a few writes.
            seconds = settings.grace + settings.on_abort_timeout + 8 * patience
            with trio.move_on_after(seconds, shield=True):
                await self.drain()
        await self._parts.release(settings.grace, reason)
        self.closed = True
        await self._stores.release(patience)


async def _open_parts(root: BaseAgent, parts: Resources) -> None:
    for agent in root._family():
        if isinstance(agent, Agent):
            model: Any
            for model in agent._models:
                if hasattr(model, "aclose"):
                    await parts.use(model, contextlib.aclosing)
            for toolset in agent._toolsets:
                await parts.use(toolset, lambda toolset: toolset)
