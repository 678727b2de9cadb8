"""Keeping stores, toolsets and models open for as long as any runner uses them.

Each is entered and left in a system task of its own. Runners need not leave in the order in
which they came, so no runner's nursery could hold that task; and there, no caller's cancel can
cut a close short.
"""

import contextvars
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import trio

from ..records._values import describe_error
from ..stopping._reasons import StopReason
from ..stopping._scope import StopScope

logger = logging.getLogger("trioagent")

R = TypeVar("R")
T = TypeVar("T")

_open = trio.lowlevel.RunVar[dict[int, "_Shared"]]("trioagent.resources")


class Resources:
    """One user's hold on some shared resources."""

    def __init__(self) -> None:
        self._held: dict[int, _Shared] = {}

    async def use(self, resource: R, enter: Callable[[R], AbstractAsyncContextManager[T]]) -> T:
        """Return what `enter(resource)` gave, entering it if nobody has, or if it has crashed.

        After a cancel or an error the hold remains, and `release` must still be called.
        """
        everyones = _open.get({})
        _open.set(everyones)
        key = id(resource)
        while (shared := everyones.get(key)) is not None and shared.closing.is_set():
            await shared.closed.wait()
        if shared is None:
            shared = everyones[key] = _Shared(resource, enter)
        if self._held.get(key) is not shared:
            self._held[key] = shared
            shared.users += 1
        if not shared.ready.is_set():
            await shared.ready.wait()
        if shared.error is not None:
            raise shared.error
        value: T = shared.value
        return value

    async def release(self, seconds: float, reason: StopReason | None = None) -> None:
        """Close, side by side, what nobody else uses. A cancel does not cut this short."""
        deadline = trio.current_time() + seconds
        held, self._held = self._held.values(), {}
        last = [shared for shared in held if shared.leave(deadline, reason)]
        with trio.CancelScope(shield=True, deadline=deadline):
            for shared in last:
                await shared.closed.wait()
        for shared in last:
            if shared.overran:
                logger.warning("%s took over %g s to close, and was cut short", shared, seconds)
        # Lets those that were cut short unwind before the caller goes on.
        with trio.move_on_after(min(seconds, 1), shield=True):
            for shared in last:
                await shared.closed.wait()


class _Shared:
    def __init__(self, resource: R, enter: Callable[[R], AbstractAsyncContextManager[Any]]) -> None:
        self.users = 0
        self.value: Any = None
        self.error: BaseException | None = None
        self.ready, self.closing, self.closed = trio.Event(), trio.Event(), trio.Event()
        self._resource = resource
        self._why = StopScope()
        self._limit = trio.CancelScope()
        trio.lowlevel.spawn_system_task(
            self._hold, enter, name=f"trioagent {self}", context=contextvars.copy_context()
        )

    def __str__(self) -> str:
        return type(self._resource).__name__  # Its repr may hold a secret.

    @property
    def overran(self) -> bool:
        return self.ready.is_set() and (self._limit.cancelled_caught or not self.closed.is_set())

    def leave(self, deadline: float, reason: StopReason | None) -> bool:
        self.users -= 1
        if self.users:
            return False
        self.closing.set()
        if not self.ready.is_set():
            self._limit.cancel()
        # The close hears the reason, and is shielded from the cancel that comes with it.
        self._limit.deadline, self._limit.shield = deadline, True
        if reason is not None:
            self._why.stop(reason)
        return True

    async def _hold(self, enter: Callable[[Any], AbstractAsyncContextManager[Any]]) -> None:
        try:
            with self._why, self._limit:
                async with enter(self._resource) as self.value:
                    self.ready.set()
                    await self.closing.wait()
        except BaseException as error:  # Anything that left a system task would crash Trio.
            if self.ready.is_set():
                logger.error("%s failed: %s", self, describe_error(error), exc_info=error)
            else:
                self.error = error
                self.ready.set()
        finally:
            del _open.get()[id(self._resource)]
            self.closed.set()
