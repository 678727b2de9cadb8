"""Keeping stores, toolsets and models open for as long as any runner uses them.

Each is entered and left in a system task of its own. Runners need not leave in the order in
which they came, so no runner's nursery could hold that task. A system task is also out of reach of
a caller's cancel, which therefore cannot cut a close short.
"""

import contextlib
import contextvars
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import attrs
import trio

from ..agents._agent import Agent, BaseAgent
from ..records._errors import RunnerClosed
from ..records._values import describe_error
from ..stopping._reasons import StopReason
from ..stopping._scope import StopScope

logger = logging.getLogger("trioagent")

R = TypeVar("R")
T = TypeVar("T")

_open = trio.lowlevel.RunVar[dict[int, "_OpenResource"]]("trioagent.resources")


async def _leave_alone(value: object) -> None:
    await trio.sleep_forever()


class Resources:
    """One user's hold on some resources that others may use too."""

    def __init__(self) -> None:
        self._held: dict[int, _OpenResource] = {}
        self._released = False

    async def use(
        self,
        resource: R,
        enter: Callable[[R], AbstractAsyncContextManager[T]],
        tend: Callable[[T], Awaitable[object]] = _leave_alone,
    ) -> T:
        """Return what `enter(resource)` gave, entering it if nobody has, or if it has crashed.

        `tend` runs for as long as it is open. After a cancel or an error the hold remains, and
        `release` must still be called.
        """
        all_open = _open.get({})
        _open.set(all_open)
        key = id(resource)
        while (entry := all_open.get(key)) is not None and not entry.users:
            await entry.closed.wait()
        if self._released:
            raise RunnerClosed("this runner has left, and takes no new runs: use another")
        if entry is None:
            entry = all_open[key] = _OpenResource(resource, enter, tend)
        if key not in self._held:
            self._held[key] = entry
            entry.users += 1
        value: T = await entry.opened()
        return value

    async def release(self, seconds: float, reason: StopReason | None = None) -> None:
        """Close, side by side, what nobody else uses. A cancel does not cut this short."""
        deadline = trio.current_time() + seconds
        held, self._held, self._released = self._held.values(), {}, True
        last = [entry for entry in held if entry.leave(deadline, reason)]
        if not last:
            return
        with trio.CancelScope(shield=True, deadline=deadline):
            for entry in last:
                await entry.closed.wait()
        for entry in [entry for entry in last if entry.overran]:
            logger.warning("%s took over %g s to close, and was cut short", entry, seconds)
            # It gets a moment to unwind before the caller goes on.
            with trio.CancelScope(shield=True, deadline=deadline + min(seconds, 1)):
                await entry.closed.wait()


async def open_resources(root: BaseAgent, resources: Resources) -> None:
    """Use the toolsets of the agents under `root`, and those of their models that need closing."""
    for agent in root._family():
        if isinstance(agent, Agent):
            model: Any
            for model in agent._models:
                if hasattr(model, "aclose"):
                    await resources.use(model, contextlib.aclosing)
            for toolset in agent._toolsets:
                await resources.use(toolset, lambda toolset: toolset)


@contextlib.asynccontextmanager
async def resources_open(agent: BaseAgent, grace: float) -> AsyncIterator[None]:
    """Keep open the models and toolsets of an agent that may have been made at run time."""
    resources = Resources()
    try:
        await open_resources(agent, resources)
        yield
    finally:
        await resources.release(grace)


async def revive(resource: object) -> None:
    """Enter a resource again if it has crashed while it is still in use."""
    entry = _open.get({}).get(id(resource))
    if entry is not None and entry.users:
        await entry.opened()


@attrs.define(eq=False, repr=False, slots=False)
class _OpenResource:
    """One resource, the count of its users, and the system task that holds it open."""

    _resource: Any
    _enter: Callable[[Any], AbstractAsyncContextManager[Any]]
    _tend: Callable[[Any], Awaitable[object]]
    users: int = 0

    def __attrs_post_init__(self) -> None:
        self._start()

    def __str__(self) -> str:
        return type(self._resource).__name__  # Its repr may hold a secret.

    @property
    def overran(self) -> bool:
        return self._error is None and (self._limit.cancelled_caught or not self.closed.is_set())

    async def opened(self) -> Any:
        if self.closed.is_set():
            self._start()
        if not self._ready.is_set():
            await self._ready.wait()
        if self._error is not None:
            raise self._error
        return self._value

    def leave(self, deadline: float, reason: StopReason | None) -> bool:
        """Take one user off, and return whether that was the last, and has begun the close."""
        self.users -= 1
        if self.users:
            return False
        if self.closed.is_set():
            del _open.get()[id(self._resource)]
            return False
        self._in_use.cancel()
        # `_why` is cancelled either way. That cuts short a resource which is still opening. One
        # that is open is shielded from the cancel, so its close only hears the reason.
        self._limit.deadline, self._limit.shield = deadline, self._ready.is_set()
        self._why.deadline = -math.inf
        if reason is not None:
            self._why.stop(reason)
        return True

    def _start(self) -> None:
        self.closed, self._ready = trio.Event(), trio.Event()
        # `_why` carries the reason for the close, `_limit` bounds it, and `_in_use` begins it.
        self._why, self._limit, self._in_use = StopScope(), trio.CancelScope(), trio.CancelScope()
        self._value: Any = None
        self._error: BaseException | None = None
        trio.lowlevel.spawn_system_task(
            self._hold, name=f"trioagent {self}", context=contextvars.copy_context()
        )

    async def _hold(self) -> None:
        try:
            with self._why, self._limit:
                async with self._enter(self._resource) as self._value:
                    self._ready.set()
                    self._limit.shield = self._in_use.cancel_called  # It opened despite `leave`.
                    with self._in_use:
                        await self._tend(self._value)
        except BaseException as error:  # Anything that left a system task would crash Trio.
            if self._ready.is_set():
                logger.error("%s failed: %s", self, describe_error(error), exc_info=error)
            else:
                self._error = error
        finally:
            if not self._ready.is_set():
                self._error = self._error or RunnerClosed(f"its runner left as {self} opened")
                self._ready.set()
            if not self.users:
                del _open.get()[id(self._resource)]
            self.closed.set()
