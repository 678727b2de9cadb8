"""This module is the one way from asyncio into Trio.

The work runs in a Trio task, under these rules:

- Every cancel of the asyncio caller is passed on to that task, with the reason that it carries.
- A cancelled caller waits for the task to end, so a run is stored before `CancelledError` goes on.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Self, TypeVar

import trio

from trioagent import RunnerClosed, StopReason, StopScope, StoreError

from ..loops._loop import shield_from_anyio
from ._portals import Portal, find_portal

T = TypeVar("T")


def reason_in(message: object) -> StopReason | None:
    """Return the stop's reason that the message of an asyncio cancel gives, if it gives one."""
    if isinstance(message, type) and issubclass(message, StopReason):
        return message()
    return message if isinstance(message, StopReason) else None


class _CancelReportingFuture(asyncio.Future[None]):
    """A future that passes the message of each cancel to `on_cancel`.

    If a task is cancelled several times before it wakes, only the future that it waits on sees
    every message.
    """

    on_cancel: Callable[[object], None]

    def cancel(self, msg: object = None) -> bool:
        self.on_cancel(msg)
        return super().cancel(msg)


class TrioTask(Generic[T]):
    """One Trio task, as asyncio sees it."""

    def __init__(self, portal: Portal, function: Callable[[], Awaitable[T]]) -> None:
        self.portal = portal
        self._function = function
        self._scope = StopScope()
        self._finished = False
        self._values: list[T] = []
        self._error: BaseException | None = None
        self._waiter: _CancelReportingFuture | None = None

    # These methods run on the asyncio loop.

    def start(self) -> Self:
        self.portal.start(self._main, self._refuse)
        return self

    def cancel(self, message: object) -> None:
        """Stop the task with the reason that a cancel carried, or else cancel it plainly."""
        if (reason := reason_in(message)) is not None:
            self._scope.stop(reason)
        elif not self._finished:
            self.portal.loop.to_trio(setattr, self._scope, "deadline", -math.inf)

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def result(self) -> T:
        await self.wait(lambda: False)
        return self._values[0]

    async def wait(self, enough: Callable[[], object]) -> None:
        """Return once `enough()` is true or the task has returned, or raise the task's error."""
        try:
            while not (enough() or self._finished):
                await self._changed()
        except asyncio.CancelledError as cancel:
            raise await self.cancel_and_wait(cancel) from self._error
        except GeneratorExit:
            self.cancel(None)
            raise
        if self._error is not None:
            raise self._error
        if self._finished and not self._values:
            # The task was cancelled by a Trio scope around the portal.
            raise asyncio.CancelledError

    async def cancel_and_wait(self, cancel: BaseException) -> BaseException:
        """Pass `cancel` and any more on, wait for the task's end, and return what to raise."""
        self.cancel(message := next(iter(cancel.args), None))
        with shield_from_anyio():
            while not self._finished:
                try:
                    await self._changed()
                except asyncio.CancelledError as another:
                    self.cancel(next(iter(another.args), None))
        # The caller must learn that the run is not stored, so this error replaces the cancel.
        if isinstance(self._error, StoreError):
            error, self._error = self._error, None
            return error
        reason = self._scope.reason
        return cancel if reason is None or reason is message else asyncio.CancelledError(reason)

    def _changed(self) -> _CancelReportingFuture:
        waiter = self._waiter = _CancelReportingFuture(loop=self.portal.loop.raw)
        waiter.on_cancel = self.cancel
        return waiter

    def _finish(self) -> None:
        self._finished = True
        self.wake()

    # These methods run on Trio.

    def post(self, function: Callable[..., object], *args: object) -> None:
        self.portal.loop.to_asyncio_if_open(function, *args)

    async def _main(self) -> None:
        try:
            with self._scope:
                self._values.append(await self._function())
        except BaseException as error:
            cancels, rest = BaseExceptionGroup("", [error]).split(trio.Cancelled)
            if cancels is not None:
                self.portal.cancel_caller()
            self._error = rest and rest.exceptions[0]
        self.post(self.portal.leave, self._finish)

    def _refuse(self) -> None:
        self._error = RunnerClosed("the tool call that this runner was entered under is over")
        self.post(self.portal.leave, self._finish)


class _BlockFailed(Exception):
    """An exception raised in the Trio block in place of the one that leaves the asyncio block."""


class TrioBlock(Generic[T]):
    """A Trio context manager that is entered and left in one task, for an asyncio block."""

    def __init__(self, portal: Portal, manager: AbstractAsyncContextManager[T, Any]) -> None:
        self._manager = manager
        self._entered: list[T] = []
        self._leave = trio.Event()
        self._failed = False
        self._task = TrioTask(portal, self._hold)

    async def enter(self) -> T:
        self._task.start()
        await self._task.wait(lambda: self._entered)
        return self._entered[0]

    async def exit(self, exc: BaseException | None) -> None:
        if isinstance(exc, Exception | GeneratorExit | None):
            self._failed = exc is not None
            self._task.portal.loop.to_trio(self._leave.set)
            await self._task.result()
        elif isinstance(exc, asyncio.CancelledError):
            if (error := await self._task.cancel_and_wait(exc)) is not exc:
                raise error
        else:
            await self._task.cancel_and_wait(asyncio.CancelledError())

    async def _hold(self) -> None:
        try:
            async with self._manager as value:
                self._entered.append(value)
                self._task.post(self._task.wake)
                await self._leave.wait()
                if self._failed:
                    raise _BlockFailed
        except _BlockFailed:
            pass
        except ExceptionGroup as group:
            rest = group.split(_BlockFailed)[1] or group
            raise (rest.exceptions[0] if len(rest.exceptions) == 1 else rest) from None


class TrioSide:
    """The way to the Trio run in which a runner is entered, where all of its work must go.

    `portal` is None while the runner is not entered.
    """

    def __init__(self) -> None:
        self.portal: Portal | None = None

    async def find_portal(self) -> Portal:
        """Return the running task's portal, which is to be used before anything is awaited."""
        return find_portal(self.portal)

    async def call(self, function: Callable[[], Awaitable[T]]) -> T:
        return await TrioTask(await self.find_portal(), function).start().result()
