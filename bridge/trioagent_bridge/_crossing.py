"""The one way from Trio into asyncio: a task that is cancelled once, and waited for in bounds."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple

import trio
from trio.lowlevel import enable_ki_protection

from trioagent import StopReason, StopScope, current_stop_reason, within_grace

from ._loop import Loop
from ._loops import current_loop

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# The crossing that the running asyncio code came in by.
came_by = contextvars.ContextVar["Crossing | None"]("trioagent_bridge.came_by", default=None)

_MOMENT = 0.05
# How Trio code fails on an asyncio loop: on Trio's own thread, and on another.
_NEEDS_TRIO = re.compile(
    r"RuntimeError: Task got bad yield: (WaitTaskRescheduled|<class 'trio\.)"
    "|RuntimeError: must be called from async context"
    "|AttributeError: 'RunContext' object has no attribute '(runner|task)'"
)


class Crossing:
    """One asyncio task, as Trio sees it. Make it inside a `StopScope`, for its reasons."""

    def __init__(
        self, loop: Loop, function: Callable[[], Any], name: str, guests: trio.Nursery | None = None
    ) -> None:
        self.loop = loop
        # Where the task may have Trio code run, under the caller's scopes.
        self.guests = guests
        self.finished = False
        self._name = name
        self._value: Any = None
        self._error: BaseException | None = None
        self._unwanted = False
        self._cancelled = False
        self._waiter: trio.lowlevel.Task | None = None
        self._endings: list[Callable[[], Coroutine[Any, Any, None]]] = []
        loop.to_asyncio(self._start, function, contextvars.copy_context())

    # On Trio.

    def wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None:
            trio.lowlevel.reschedule(waiter)

    async def changed(self, *, or_give_up: bool = False) -> None:
        def abort(raise_cancel: object) -> trio.lowlevel.Abort:
            # Trio calls this inside `cancel()`, so the function cannot start after the stop.
            self._unwanted |= or_give_up
            self._waiter = None
            return trio.lowlevel.Abort.SUCCEEDED

        if self._waiter is not None:
            raise trio.BusyResourceError(f"another task is already waiting for {self._name}")
        self._waiter = trio.lowlevel.current_task()
        await trio.lowlevel.wait_task_rescheduled(abort)

    def cancel(self) -> None:
        if not (self._cancelled or self.finished):
            self._cancelled = self._unwanted = True
            with contextlib.suppress(RuntimeError):  # The application has closed its loop.
                self.loop.to_asyncio(self._cancel, current_stop_reason())

    async def join(self, *, gently: bool = False) -> BaseException | None:
        """Wait for the task's end, and return what interrupted that, if anything.

        The task is then cancelled: at once, or if `gently`, only once the grace is over.
        """
        try:
            while not self.finished:
                await self.changed(or_give_up=not gently)
            if isinstance(self._error, asyncio.CancelledError) and not self._cancelled:
                # `asyncio.run` cancels all its tasks as it ends, so a stop may be on its way.
                await trio.sleep(_MOMENT)
        except (trio.Cancelled, KeyboardInterrupt) as interruption:
            try:
                await self.unwind(gently=gently)
            except KeyboardInterrupt as impatience:
                return impatience
            return interruption
        return None

    async def unwind(self, *, gently: bool = False) -> None:
        if not gently:
            self.cancel()
        try:
            with within_grace(f"the asyncio task {self._name}"):
                while not self.finished:
                    await self.changed()
        finally:
            self.cancel()

    def result(self, interruption: BaseException | None = None) -> Any:
        """Return or raise what came of the task. Where that is only our cancel, return None."""
        error, self._error = self._error, None
        was_cancelled = not self.finished or isinstance(error, asyncio.CancelledError)
        try:
            if interruption and (was_cancelled or not isinstance(interruption, trio.Cancelled)):
                raise interruption
            if was_cancelled and not self._cancelled:
                raise RuntimeError(
                    f"the asyncio task {self._name} was cancelled, and not by a stop: something "
                    "that it awaited was cancelled"
                ) from error
            if error is not None and not was_cancelled:
                if _needs_trio(error):
                    raise RuntimeError(
                        f"{self._name} is Trio code, and was run on asyncio: "
                        "use it without the bridge, as a plain tool or function"
                    ) from error
                raise error
            return self._value if self.finished else None
        finally:
            del error, interruption

    def _finish(self) -> None:
        self.finished = True
        self.wake()

    # On the loop.

    def at_end(self, ending: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Have the task await `ending` after its function, however that ends.

        No cancel reaches it. Trio waits for it as for the function: under a stop, for the grace.
        """
        self._endings.append(ending)

    def _start(self, function: Callable[[], Any], context: contextvars.Context) -> None:
        self._task = self.loop.raw.create_task(
            self._main(function), name=self._name, context=context
        )
        self.loop.tasks.add(self._task)
        self._task.add_done_callback(self._done)

    async def _main(self, function: Callable[[], Any]) -> None:
        came_by.set(self)
        try:
            if self._unwanted:
                raise asyncio.CancelledError
            value = function()
            self._value = await value if inspect.isawaitable(value) else value
        except GeneratorExit:
            raise
        except BaseException as error:  # SystemExit too, which would end the loop.
            self._error = error
        while self._endings:
            ending = asyncio.create_task(self._endings.pop()(), name=f"the end of {self._name}")
            while not ending.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([ending])
        # Telling Trio from here saves a turn of the loop. An eager task has no callback yet.
        task = asyncio.current_task()
        if task is not None and task.remove_done_callback(self._done):
            self.loop.tasks.discard(task)
            self.loop.to_trio(self._finish)

    def _cancel(self, reason: StopReason | None) -> None:
        self._task.cancel(reason)

    def _done(self, task: asyncio.Task[None]) -> None:
        self.loop.tasks.discard(task)
        try:
            task.result()
        except BaseException as error:
            self._error = error
        self.loop.to_trio(self._finish)


@enable_ki_protection
async def call_asyncio(function: Callable[[*Ts], Awaitable[T]], /, *args: *Ts) -> T:
    """Call an asyncio function in a task of its own, and return what it returns.

    A cancel reaches that task once, with the stop's reason as its message. If it still returns
    within the grace, so does this call. If it ends no other way by then, it is left behind.
    """
    name = name_of(function)
    loop = await current_loop()
    with StopScope():
        async with trio.open_nursery() as guests:
            crossing = Crossing(loop, functools.partial(function, *args), name, guests)
            interruption = await crossing.join()
            crossing.guests = None
            if guests.child_tasks:
                guests.cancel_scope.cancel()
        value: T = crossing.result(interruption)
    return value


def _needs_trio(error: BaseException) -> bool:
    kind = type(error)
    return kind in (RuntimeError, AttributeError) and bool(
        _NEEDS_TRIO.match(f"{kind.__name__}: {error}")
    )


def name_of(function: object) -> str:
    if not callable(function):
        if inspect.iscoroutine(function):
            function.close()
        raise TypeError(
            f"pass the function and then its arguments, not a {type(function).__name__} object"
        )
    while isinstance(function, functools.partial) and not hasattr(function, "__qualname__"):
        function = function.func
    return str(getattr(function, "__qualname__", type(function).__name__))
