"""This module is the one way from Trio into asyncio.

A crossing runs one function in an asyncio task of its own, and keeps these rules:

- The task is cancelled at most once, with the stop's reason as the cancel's message.
- A function whose call was cancelled before it began is never entered.
- After a cancel, Trio waits for the task for no longer than the grace. A value that the task
  returns in that time is kept.
"""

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

from trioagent import StopReason, StopScope, back_to_trio, current_stop_reason, within_grace

from ..loops._choice import current_loop
from ..loops._loop import Loop
from ._way_back import run_job

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# In asyncio code that was called from Trio, this is the crossing that called it.
current_crossing = contextvars.ContextVar["Crossing | None"](
    "trioagent_bridge.crossing", default=None
)

_SECONDS_FOR_A_STOP = 0.05
# These are the errors that Trio code raises when it is run on an asyncio loop, whether on Trio's
# own thread or on another.
_NEEDS_TRIO = re.compile(
    r"RuntimeError: Task got bad yield: (WaitTaskRescheduled|<class 'trio\.)"
    "|RuntimeError: must be called from async context"
    "|AttributeError: 'RunContext' object has no attribute '(runner|task)'"
)


class Crossing:
    """One asyncio task, as Trio sees it.

    Make it inside a `StopScope`, so that the task can look up the reason of a stop.
    """

    def __init__(
        self,
        loop: Loop,
        function: Callable[[], Any],
        name: str,
        nursery: trio.Nursery,
        *,
        nests_runs: bool = False,
    ) -> None:
        self.loop = loop
        # The task may start Trio code in this nursery, which is under the caller's cancel scopes.
        self.nursery: trio.Nursery | None = nursery
        # Whether the task may also start the runs of an `AsyncioRunner` there. If not, it may start
        # only effects and waits.
        self.nests_runs = nests_runs
        self.finished = False
        self._name = name
        self._value: Any = None
        self._error: BaseException | None = None
        self._unwanted = False
        self._cancelled = False
        self._cancel_delivered = False
        self._waiter: trio.lowlevel.Task | None = None
        self._endings: list[Callable[[], Coroutine[Any, Any, None]]] = []
        self._context = contextvars.copy_context()
        loop.to_asyncio(self._start, function)

    # These methods run on Trio.

    def wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None:
            trio.lowlevel.reschedule(waiter)

    async def changed(self, *, cancel_prevents_start: bool = False) -> None:
        """Wait until `wake` is called, as it is when the task ends."""

        def abort(raise_cancel: object) -> trio.lowlevel.Abort:
            # Trio calls this inside `cancel()`, so the function cannot start after the stop.
            self._unwanted |= cancel_prevents_start
            self._waiter = None
            return trio.lowlevel.Abort.SUCCEEDED

        if self._waiter is not None:
            raise trio.BusyResourceError(f"another task is already waiting for {self._name}")
        self._waiter = trio.lowlevel.current_task()
        await trio.lowlevel.wait_task_rescheduled(abort)

    def cancel(self) -> None:
        if not (self._cancelled or self.finished):
            self._cancelled = self._unwanted = True
            self.loop.to_asyncio_if_open(self._cancel, current_stop_reason())

    async def join(self, *, cancel_after_grace: bool = False) -> BaseException | None:
        """Wait for the task's end, and return the exception that interrupted the wait, if any.

        An interruption cancels the task at once, or with `cancel_after_grace`, when the grace ends.
        """
        try:
            while not self.finished:
                await self.changed(cancel_prevents_start=not cancel_after_grace)
            if isinstance(self._error, asyncio.CancelledError) and not self._cancelled:
                # `asyncio.run` cancels all its tasks as it ends, so a stop may be on its way.
                await trio.sleep(_SECONDS_FOR_A_STOP)
        except (trio.Cancelled, KeyboardInterrupt) as interruption:
            try:
                await self.unwind(cancel_after_grace=cancel_after_grace)
            except KeyboardInterrupt as second_interrupt:
                return second_interrupt
            return interruption
        return None

    async def unwind(self, *, cancel_after_grace: bool = False) -> None:
        """Cancel the task, and wait for its end until the grace is over."""
        if not cancel_after_grace:
            self.cancel()
        try:
            with within_grace(f"the asyncio task {self._name}"):
                while not self.finished:
                    await self.changed()
        finally:
            self.cancel()

    def close_nursery(self) -> None:
        """Cancel the Trio code that the task has left running, and let it start no more."""
        nursery, self.nursery = self.nursery, None
        if nursery is not None and nursery.child_tasks:
            nursery.cancel_scope.cancel()

    def result(self, interruption: BaseException | None = None) -> Any:
        """Return the task's value or raise its error. Return None if our cancel ended it."""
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
                        "use it without the bridge, as a plain tool, effect or function"
                    ) from error
                raise error
            return self._value if self.finished else None
        finally:
            del error, interruption

    def _finish(self) -> None:
        self.finished = True
        self.wake()

    # These methods run on the asyncio loop.

    def at_end(self, ending: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Have the task await `ending` after its function, however that function ends.

        No cancel reaches `ending`. Trio waits for it as it does for the function, which under a
        stop means until the grace is over.
        """
        self._endings.append(ending)

    def _start(self, function: Callable[[], Any]) -> None:
        if self.loop.freeze_guard is not None:
            self.loop.freeze_guard.add(self._cancel_if_stopped)
        self._task = self.loop.raw.create_task(
            self._main(function), name=self._name, context=self._context
        )
        self.loop.tasks.add(self._task)
        self._task.add_done_callback(self._done)

    async def _main(self, function: Callable[[], Any]) -> None:
        current_crossing.set(self)
        back_to_trio.set(functools.partial(run_job, self))
        try:
            if self._unwanted:
                raise asyncio.CancelledError
            value = function()
            self._value = await value if inspect.isawaitable(value) else value
        except GeneratorExit:
            raise
        except BaseException as error:  # SystemExit is caught too, because it would end the loop.
            self._error = error
        while self._endings:
            ending = asyncio.create_task(self._endings.pop()(), name=f"the end of {self._name}")
            while not ending.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([ending])
        # Telling Trio from here, and not from the done callback, saves an iteration of the loop. A
        # task that was started eagerly has no callback yet, so `_done` will tell Trio instead.
        task = asyncio.current_task()
        if task is not None and task.remove_done_callback(self._done):
            self._tell_trio(task)

    def _cancel(self, reason: StopReason | None) -> None:
        if not self._cancel_delivered:
            self._cancel_delivered = True
            self._task.cancel(reason)

    def _cancel_if_stopped(self) -> None:
        """Cancel the task now if its caller has been stopped. Trio's cancel would come too late."""
        if self._unwanted:
            self._cancel(self._context.run(current_stop_reason))

    def _done(self, task: asyncio.Task[None]) -> None:
        try:
            task.result()
        except BaseException as error:
            self._error = error
        self._tell_trio(task)

    def _tell_trio(self, task: asyncio.Task[None]) -> None:
        self.loop.tasks.discard(task)
        if self.loop.freeze_guard is not None:
            self.loop.freeze_guard.discard(self._cancel_if_stopped)
        self.loop.to_trio(self._finish)


@enable_ki_protection
async def call_asyncio(function: Callable[[*Ts], Awaitable[T]], /, *args: *Ts) -> T:
    """Call an asyncio function in a task of its own, and return what it returns.

    A cancel reaches that task once, with the stop's reason as its message. If the function still
    returns within the grace, this call returns its value. If the task is still running when the
    grace is over, it is left behind.
    """
    name = name_of(function)
    loop = await current_loop()
    with StopScope():
        async with trio.open_nursery() as nursery:
            call = functools.partial(function, *args)
            crossing = Crossing(loop, call, name, nursery, nests_runs=True)
            interruption = await crossing.join()
            crossing.close_nursery()
        value: T = crossing.result(interruption)
    return value


def _needs_trio(error: BaseException) -> bool:
    kind = type(error)
    return kind in (RuntimeError, AttributeError) and bool(
        _NEEDS_TRIO.match(f"{kind.__name__}: {error}")
    )


def name_of(function: object) -> str:
    """Return a function's name for logs and errors. Raises `TypeError` if it is not callable."""
    if not callable(function):
        if inspect.iscoroutine(function):
            function.close()
        raise TypeError(
            f"pass the function and then its arguments, not a {type(function).__name__} object"
        )
    while isinstance(function, functools.partial) and not hasattr(function, "__qualname__"):
        function = function.func
    return str(getattr(function, "__qualname__", type(function).__name__))
