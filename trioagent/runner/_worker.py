"""What the runs of one entered runner share."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any, Protocol

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from ..agents._agent import Agent
from ..records._record import RunRecord
from ..stopping._reasons import Handover, StopReason
from ..stopping._scope import StopScope
from ..stores._store import Store
from ._link import Link, open_link
from ._resources import Resources


@attrs.frozen(kw_only=True)
class Settings:
    """A runner's options. A store or app that is None is inherited, where there is a parent."""

    agent: Agent | None
    store: Store | None
    app: str | None
    plain_cancel: StopReason
    grace: float
    lease: float
    max_model_calls: int
    make_deps: Callable[[RunRecord], Any] | None


class LiveRun(Protocol):
    @property
    def scope(self) -> StopScope: ...

    async def wait_settled(self) -> None: ...


class Worker:
    link: Link

    def __init__(self, settings: Settings, store: Store, app: str | None) -> None:
        self.settings = settings
        self.app = app
        self.live: set[LiveRun] = set()
        self.draining = False
        self._store = store
        self._stores = Resources()
        self._parts = Resources()

    async def open(self) -> None:
        self.link = await self._stores.use(self._store, open_link)

    async def open_parts(self, agent: Agent) -> None:
        """Make sure that an agent's model and toolsets are open."""
        if hasattr(agent.model, "aclose"):
            await self._parts.use(agent.model, _closing)
        for toolset in agent._toolsets:
            await self._parts.use(toolset, lambda toolset: toolset)

    async def drain(self) -> None:
        self.draining = True
        runs = list(self.live)
        for run in runs:
            run.scope.stop(Handover("its worker is leaving"))
        for run in runs:
            await run.wait_settled()

    @enable_ki_protection
    async def close(self, reason: StopReason | None) -> None:
        patience = self._store._patience
        # Shielded so that runs are stored before what they use is closed. They bound themselves,
        # by their grace and a few writes.
        with trio.move_on_after(self.settings.grace + 5 * patience, shield=True):
            await self.drain()
        await self._parts.release(self.settings.grace, reason)
        await self._stores.release(patience)


def _closing(model: Any) -> AbstractAsyncContextManager[object]:
    return aclosing(model)
