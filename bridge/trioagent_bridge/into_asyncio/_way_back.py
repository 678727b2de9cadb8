"""This module takes the effects, waits and steps that bridged code awaits back to Trio.

Each is a job, and runs in a Trio task inside the call that the code was entered by. The code is to
see what Trio code would see, which takes these rules:

- A cancel from either side reaches the job, and the code waits until the job has unwound.
- If the job returns all the same, the code gets its value. The cancel lands at the next `await`.
- A call rests once all that it has under way is waiting. Trio code gets from one job to the next in
  one step, but asyncio code needs some turns of its loop, so the call is kept awake for those.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeAlias

import trio
from trio.lowlevel import enable_ki_protection

from trioagent import current_stop_reason

from ..loops._loop import Loop, shield_from_anyio

StayAwake: TypeAlias = Callable[[], Callable[[], None]]

# asyncio cannot tell us when a task, and the tasks that it wakes, have gone as far as they can. So
# we wait for a fixed number of turns of the loop. A value or a cancel takes up to three turns to
# pass one `gather`, `wait` or task group, so this is enough for ten of those inside one another.
_TURNS_TO_CATCH_UP = 32


class Caller(Protocol):
    """What a job needs of a `Crossing`, which cannot be imported because it imports this file."""

    loop: Loop
    nursery: trio.Nursery | None

    def cancel(self) -> None: ...


async def run_job(
    caller: Caller, function: Callable[[], Awaitable[Any]], stay_awake: StayAwake, may_rest: bool
) -> Any:
    """Run `function` on Trio for the asyncio code of one crossing, and return its value.

    This is the function that such code finds in the context variable `back_to_trio`.
    """
    task = asyncio.current_task()
    if task is None or task.get_loop() is not caller.loop.raw:
        raise RuntimeError(
            "an effect or a wait was awaited on another loop than that of its tool: await it in "
            "the tool, and put the blocking code in an effect"
        )
    job, earlier_cancels = _Job(caller, function, stay_awake, may_rest), task.cancelling()
    caller.loop.to_trio(contextvars.copy_context().run, job.start)
    try:
        await job.ended.wait()
    except asyncio.CancelledError as first:
        # This cancel may have been asked for before the job began, and be counted already.
        earlier_cancels = max(0, min(earlier_cancels, task.cancelling() - 1))
        cancel = await job.cancel_and_wait(first)
        if not job.values:
            raise cancel from job.error
        caller.loop.raw.call_soon(_cancel_again, task, earlier_cancels, *cancel.args[:1])
    if job.values:
        return job.values[0]
    # If the job has neither a value nor an error, it was cancelled on Trio after the crossing had
    # already sent its one cancel.
    raise job.error or asyncio.CancelledError(*filter(None, [current_stop_reason()]))


def _cancel_again(task: asyncio.Task[Any], earlier_cancels: int, message: object = None) -> None:
    """Deliver a cancel that was put off, unless it has been withdrawn, as by a timeout's exit."""
    if not task.done() and task.cancelling() > earlier_cancels:
        task.uncancel()
        task.cancel(message)


class _Job:
    """One job, from when it is awaited until its Trio task has ended."""

    def __init__(
        self,
        caller: Caller,
        function: Callable[[], Awaitable[Any]],
        stay_awake: StayAwake,
        may_rest: bool,
    ) -> None:
        self.ended = asyncio.Event()
        self.values: list[Any] = []
        self.error: BaseException | None = None
        self._caller, self._loop, self._function = caller, caller.loop, function
        self._stay_awake, self._may_rest = stay_awake, may_rest
        self._scope = trio.CancelScope()

    # These methods run on the asyncio loop.

    async def cancel_and_wait(self, cancel: asyncio.CancelledError) -> asyncio.CancelledError:
        """Pass a cancel on, wait for the job's end, and return the latest cancel."""
        self._loop.to_trio(self._scope.cancel)
        with shield_from_anyio():
            while not self.ended.is_set():
                try:
                    await self.ended.wait()
                except asyncio.CancelledError as another:
                    cancel = another
        return cancel

    def _after_turns(self, turns: int, then: Callable[[], None]) -> None:
        if turns:
            self._loop.raw.call_soon(self._after_turns, turns - 1, then)
        else:
            self._loop.to_trio(then)

    # These methods run on Trio.

    def start(self) -> None:
        if (nursery := self._caller.nursery) is not None:
            nursery.start_soon(self._main, nursery, name="effect or wait of asyncio code")
            return
        self.error = RuntimeError(
            "an effect or a wait was awaited in an asyncio task that has outlived the call which "
            "started it: await it in the tool, or in a task that the tool starts and waits for"
        )
        self._loop.to_asyncio_if_open(self.ended.set)

    @enable_ki_protection
    async def _main(self, nursery: trio.Nursery) -> None:
        if self._may_rest:  # The code may be about to begin others beside it.
            nursery.start_soon(self._let_code_catch_up, self._stay_awake())
        try:
            with self._scope:
                self.values.append(await self._function())
        except BaseException as error:
            cancels, rest = BaseExceptionGroup("", [error]).split(trio.Cancelled)
            if cancels is not None:
                # This goes first, so that a `gather` cannot take the job's end for a result.
                self._caller.cancel()
            self.error = rest and rest.exceptions[0]
        self._loop.to_asyncio_if_open(self.ended.set)
        if len(nursery.child_tasks) > 1:  # One of the others may be waiting to rest.
            await self._let_code_catch_up(self._stay_awake())

    @enable_ki_protection
    async def _let_code_catch_up(self, let_rest: Callable[[], None]) -> None:
        caught_up = trio.Event()
        self._loop.to_asyncio_if_open(self._after_turns, _TURNS_TO_CATCH_UP, caught_up.set)
        try:
            # A cancel is dropped here, because the crossing passes it on to the asyncio code.
            with contextlib.suppress(trio.Cancelled):
                await caught_up.wait()
                await trio.lowlevel.checkpoint()  # The jobs that have come meanwhile begin.
        finally:
            let_rest()
