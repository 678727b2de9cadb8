"""Keeping stores, toolsets and models open for as long as any runner uses them.

Each is entered and left in a system task of its own. Runners need not leave in the order in
which they came, so no runner's nursery could hold that task; and there, no caller's cancel can
cut a close short.
"""

import contextvars
import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import trio

from ..records._errors import RunnerClosed
from ..records._values import describe_error
from ..stopping._reasons import StopReason
from ..stopping._scope import StopScope

logger = logging.getLogger("trioagent")

R = TypeVar("R")
T = TypeVar("T")

_open = trio.lowlevel.RunVar[dict[int, "_Shared"]]("trioagent.resources")


async def _leave_alone(value: object) -> None:
    await trio.sleep_forever()


class Resources:
    """One user's hold on some shared resources."""

    def __init__(self) -> None:
        self._held: dict[int, _Shared] = {}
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
        everyones = _open.get({})
        _open.set(everyones)
        key = id(resource)
        while (shared := everyones.get(key)) is not None and not shared.users:
            await shared.closed.wait()
        if self._released:
            raise RunnerClosed("this runner has left, and takes no new runs: use another")
        if shared is None:
            shared = everyones[key] = _Shared(resource, enter, tend)
        if key not in self._held:
            self._held[key] = shared
            shared.users += 1
        value: T = await shared.opened()
        return value

    async def release(self, seconds: float, reason: StopReason | None = None) -> None:
        """Close, side by side, what nobody else uses. A cancel does not cut this short."""
        deadline = trio.current_time() + seconds
        held, self._held, self._released = self._held.values(), {}, True
        last = [shared for shared in held if shared.leave(deadline, reason)]
        if not last:
            return
        with trio.CancelScope(shield=True, deadline=deadline):
            for shared in last:
                await shared.closed.wait()
        for shared in [shared for shared in last if shared.overran]:
            logger.warning("%s took over %g s to close, and was cut short", shared, seconds)
            # Lets it unwind before the caller goes on.
            with trio.CancelScope(shield=True, deadline=deadline + min(seconds, 1)):
                await shared.closed.wait()


async def revive(resource: object) -> None:
    """Enter a resource again if it has crashed while it is still in use."""
    shared = _open.get({}).get(id(resource))
    if shared is not None and shared.users:
        await shared.opened()


class _Shared:
    def __init__(
        self,
        resource: R,
        enter: Callable[[R], AbstractAsyncContextManager[T]],
        tend: Callable[[T], Awaitable[object]],
    ) -> None:
        self.users = 0
        self._resource = resource
        self._enter = enter
        self._tend = tend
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
        """Return whether this began the close."""
        self.users -= 1
        if self.users:
            return False
        if self.closed.is_set():
            del _open.get()[id(self._resource)]
            return False
        self._in_use.cancel()
        # An opening is cancelled. The close hears the reason, and is shielded from its cancel.
        self._limit.deadline, self._limit.shield = deadline, self._ready.is_set()
        self._why.deadline = -math.inf
        if reason is not None:
            self._why.stop(reason)
        return True

    def _start(self) -> None:
        self.closed, self._ready = trio.Event(), trio.Event()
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
                    self._limit.shield = self._in_use.cancel_called  # It opened all the same.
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
