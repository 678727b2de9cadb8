"""This module stands between an invocation and the `async for` loop that reads it.

The run's block is held by a task of its own, because a generator is told nothing of what happens to
its caller between two events. That task is cancelled with the reason of each stop, wherever the
caller is when the stop comes.
"""

import asyncio
import contextlib
import contextvars
import functools
import logging
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any

from google.adk.events.event import Event

from trioagent import Abort, Detach, StopReason, StoreError, current_stop_reason
from trioagent.runner._guest_sessions import SessionKey

from ...into_trio._tasks import reason_in
from ...loops._loop import shield_from_anyio
from .._private_api import CALLER_CLOSED_EARLY
from ..hosting._programs import CallerLeft

logger = logging.getLogger("trioagent")

BY_SIGNAL = Abort("its abort_signal was set")

# The invocations that the running code is a part of. A context may outlive them, and must not keep
# their runner open.
_around = contextvars.ContextVar[tuple[weakref.ref["Relay"], ...]]("trioagent.relays", default=())
_listeners = weakref.WeakKeyDictionary[asyncio.Task[Any], list[Callable[[StopReason], None]]]()


class InvocationCancelled(Exception):
    """An invocation's task was cancelled, and the task that reads its events was not."""


class Relay:
    """The events of one invocation on their way to its caller. Make it in the caller's task.

    `is_the_last` says whether an event is an answer or a question after which the invocation has no
    more work. It is None for a live session, whose caller may hang up after any event.
    """

    def __init__(self, is_the_last: Callable[[Event], bool] | None) -> None:
        self._is_the_last = is_the_last
        self.loop, self.reader = asyncio.get_running_loop(), asyncio.current_task()
        self._hearing = contextlib.ExitStack()
        self._events: list[Event] = []
        self._changed = asyncio.Event()
        # While an event is with the caller, this is done once the caller wants the next.
        self._wanted: asyncio.Future[None] | None = None
        self._is_parked = False
        # Whether the caller has had the last event, and whether that is an answer.
        self._had_last_event = self._had_the_answer = False
        # A nested run's answer is yielded only once the run has ended. A tool that returns as soon
        # as it has the answer would otherwise end its call first, and that aborts the run.
        self.is_nested = False
        # Whether the run goes on to its end without waiting for the caller.
        self._runs_ahead = False
        # Whether the caller reads no more, and whether the run has been told to stop.
        self.has_left = False
        self._is_stopping = False
        self._reason: StopReason | None = None
        self.task: asyncio.Task[None]

    async def take(self, event: Event) -> None:
        """Hand an event to the caller, and return once it asks for the next, as ADK's code does."""
        if not self.has_left:
            self._events.append(event)
            self._runs_ahead |= self.is_nested and self._is_the_answer(event)
            if not self._runs_ahead:
                self._wanted = self.loop.create_future()
                self._changed.set()
                if self._is_the_last is not None and self._is_the_last(event):
                    self._end_in_spite_of_the_loops_end()
                await self._wanted
        if self.has_left and self._had_last_event:
            raise CallerLeft

    async def events(self, work: Callable[[], Awaitable[None]]) -> AsyncGenerator[Event, None]:
        """Run `work` in the task, yield what it gives to `take`, and raise its error."""

        async def main() -> None:
            _around.set((*_around.get(), weakref.ref(self)))
            await work()

        self.task = asyncio.create_task(main(), name="an AdkRunner's invocation")
        self.task.add_done_callback(lambda _: self._hearing.close())
        self.task.add_done_callback(lambda _: self._changed.set())
        self._hear_the_reader()
        try:
            while self._events or not self.task.done():
                if self._events and (self.task.done() or not self._runs_ahead):
                    event, wanted = self._events.pop(0), self._wanted
                    self._note_what_it_has_had(event)
                    self._is_parked = True
                    yield event
                    self._is_parked = False
                    self._hear_the_reader()
                    if wanted is not None and not wanted.done():
                        wanted.set_result(None)
                else:
                    self._changed.clear()
                    await self._changed.wait()
        except asyncio.CancelledError as cancel:
            # ADK's sync `run` cancels its task with this message when its own caller has left.
            if (message := next(iter(cancel.args), None)) == CALLER_CLOSED_EARLY:
                self.leave()
            else:  # ADK cancels its nodes with no message, so their runners look the reason up.
                self.stop(reason_in(message) or current_stop_reason())
            await self._wait_after_leaving()
            raise
        except BaseException:
            self.leave()
            await self._wait_after_leaving()
            raise
        if self.task.cancelled() and current_stop_reason() is None:
            raise InvocationCancelled(self._reason)
        self.task.result()

    def stop(self, reason: StopReason | None) -> None:
        """Stop the run. With no reason, it is as the runner's `plain_cancel` says."""
        if not self._is_stopping or reason not in (None, self._reason):
            self._is_stopping, self._reason, self._had_last_event = True, reason, False
            self.task.cancel(reason)

    def leave(self) -> None:
        """Let the run end if the caller has had its last event, and else detach it."""
        if self.has_left or self._is_stopping:
            return
        self.has_left = True
        if self._had_last_event:
            self._let_it_go_on()
        else:
            self.stop(Detach("its caller has left the loop"))

    def run_ahead(self) -> None:
        """Have the run go on to its end, if the caller is busy with its answer."""
        if self._is_parked and self._had_the_answer:
            self._runs_ahead = True
            self._let_it_go_on()

    def is_leaving(self, *, is_moving_on: bool) -> bool:
        """Return whether the invocation's task is about to end without the caller's help.

        `is_moving_on` says that other work is about to begin in the session, so the caller will not
        come back for more events. It is not enough that the caller's task has returned, because
        each event may be read in a task of its own.
        """
        if self._is_parked and (reader := self.reader) is not None:
            is_free = reader.done() or reader is asyncio.current_task()
            if reader.cancelled() or (is_free and is_moving_on):
                self.leave()
        return self.has_left or self._is_stopping or self._runs_ahead

    def _is_the_answer(self, event: Event) -> bool:
        return bool(
            self._is_the_last and self._is_the_last(event) and not event.long_running_tool_ids
        )

    def _note_what_it_has_had(self, event: Event) -> None:
        # An event that says nothing, such as a callback's change of the state, may follow the last.
        if self._is_the_last is None or event.content or event.output is not None:
            self._had_last_event = self._had_the_answer = False
        self._had_last_event |= self._is_the_last is None or self._is_the_last(event)
        self._had_the_answer |= self._is_the_answer(event)

    def _let_it_go_on(self) -> None:
        if self._wanted is not None and not self._wanted.done():
            self._wanted.set_result(None)

    def _hear_the_reader(self) -> None:
        """Listen for cancels of the running task, which is now the caller.

        The caller may have passed the generator on to another task since the last event.
        """
        self.reader = asyncio.current_task()
        self._hearing.close()
        if not self.task.done():
            self._hearing.enter_context(hearing_stops(self.reader, self.stop))

    def _end_in_spite_of_the_loops_end(self) -> None:
        """Let the run end even if the caller returns from `asyncio.run` with its last event.

        `asyncio.run` then cancels all tasks while its loop stands still, and waits for them. So the
        relay's task and the running one, which is ADK's, are given a `cancel` that treats such a
        cancel as the caller's leaving the loop.
        """

        def cancel(task: asyncio.Task[Any], msg: object = None) -> bool:
            relay = this()
            if relay is None or relay.loop.is_running() or not relay._had_last_event:
                return type(task).cancel(task, msg)
            relay.leave()
            return True

        this = weakref.ref(self)
        for task in filter(None, (self.task, asyncio.current_task())):
            task.cancel = functools.partial(cancel, task)  # type: ignore[method-assign]

    async def _wait_after_leaving(self) -> None:
        """Wait until the run is stored, in spite of cancels, and raise only the store's error."""
        cancel: asyncio.CancelledError | None = None
        with shield_from_anyio():
            while not self.task.done():
                try:
                    await asyncio.wait([self.task])
                except asyncio.CancelledError as another:
                    cancel = another
                    if (reason := reason_in(next(iter(another.args), None))) is not None:
                        self.stop(reason)
        if not self.task.cancelled() and (error := self.task.exception()) is not None:
            if isinstance(error, StoreError):
                raise error
            logger.error("an invocation failed after its caller had left: %r", error)
        if cancel is not None:
            raise cancel


class Relays:
    """The invocations that are under way in this process, in the sessions of one store."""

    def __init__(self) -> None:
        self._live: dict[Relay, SessionKey] = {}
        # If a caller's leaving has detached its invocation, the caller may still abort it. These
        # are the listeners for that, and the tasks of the Aborts that they have heard.
        self._listening: dict[SessionKey, contextlib.ExitStack] = {}
        self._aborts: dict[asyncio.Task[None], SessionKey] = {}

    @contextlib.contextmanager
    def holding(self, relay: Relay, key: SessionKey) -> Iterator[None]:
        self._live[relay] = key
        try:
            yield
        finally:
            del self._live[relay]

    def listen_on(
        self,
        key: SessionKey,
        caller: asyncio.Task[Any] | None,
        signal: asyncio.Event | None,
        abort: Callable[[StopReason], Awaitable[None]],
    ) -> None:
        """Let a task that has left an invocation's loop still abort it, for as long as it lasts."""
        if caller is None or caller.done():
            return

        async def abort_in_spite_of_a_cancel(reason: StopReason) -> None:
            try:
                await abort(reason)
            except asyncio.CancelledError:  # `asyncio.run` is ending, and waits for this task.
                await abort(reason)

        def hear(reason: StopReason) -> None:
            if isinstance(reason, Abort):
                task = asyncio.create_task(abort_in_spite_of_a_cancel(reason))
                self._aborts[task] = key
                task.add_done_callback(self._aborts.pop)

        def finish(_: object) -> None:
            if self._listening.get(key) is stack:
                del self._listening[key]
            stack.close()

        def let_go_of(waiter: asyncio.Task[Any], signal: asyncio.Event) -> None:
            waiter.cancel()
            if signal.is_set():
                hear(BY_SIGNAL)

        stack = self._listening[key] = contextlib.ExitStack()
        stack.enter_context(hearing_stops(caller, hear))
        caller.add_done_callback(finish)
        stack.callback(caller.remove_done_callback, finish)
        if signal is not None:
            waiter = asyncio.create_task(signal.wait())
            waiter.add_done_callback(finish)
            stack.callback(let_go_of, waiter, signal)

    def is_inside(self, key: SessionKey, *, but: Relay) -> bool:
        """Return whether the running code is a part of another live invocation of a session."""
        around = (relay for ref in _around.get() if (relay := ref()) and relay is not but)
        return any(self._live.get(relay) == key for relay in around)

    async def wait_for_leavers(
        self, key: SessionKey | None, *, is_moving_on: bool = False, is_writing: bool = False
    ) -> None:
        """Wait for the invocations whose callers have left or been stopped, until they are stored.

        With a `key` of None, do so for every session. Code that `is_writing` to the session also
        waits for the invocations that have yielded their answer.
        """
        loop = asyncio.get_running_loop()
        relays = [r for r, k in list(self._live.items()) if key in (None, k) and r.loop is loop]
        # A run's own tools and callbacks must not wait for its end.
        relays = [relay for relay in relays if weakref.ref(relay) not in _around.get()]
        # The loop takes two turns to close a generator that has been dropped.
        for _ in range(3 if relays or self._listening else 0):
            await asyncio.sleep(0)
        for relay in relays if is_writing else ():
            relay.run_ahead()
        tasks = {r.task for r in relays if r.is_leaving(is_moving_on=is_moving_on)}
        aborts = list(self._aborts.items())
        tasks |= {task for task, k in aborts if key in (None, k) and task.get_loop() is loop}
        if tasks:
            await asyncio.wait(tasks)
        if key is not None and is_moving_on and (stack := self._listening.pop(key, None)):
            stack.close()


@contextlib.contextmanager
def hearing_stops(
    task: asyncio.Task[Any] | None, listener: Callable[[StopReason], None]
) -> Iterator[None]:
    """Call `listener` with the reason of each `task.cancel(reason)`, as well as cancelling it.

    asyncio shows a cancel's message only to the code that the task is waiting in, so the task is
    given a `cancel` of its own for as long as anyone listens.
    """
    if task is None:
        yield
        return
    if not (listeners := _listeners.setdefault(task, [])):
        plain = task.cancel

        def cancel(msg: object = None) -> bool:
            if (reason := reason_in(msg)) is not None:
                for each in list(listeners):
                    each(reason)
            return plain(msg)

        task.cancel = cancel  # type: ignore[method-assign]
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
        if not listeners:
            del task.cancel
