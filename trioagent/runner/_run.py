"""A run as its caller holds it: the `async with` block, and the handle that the block is given.

A run lives inside its block, as a task lives inside its nursery. However the block is left, the run
is stopped and stored before the block exits, and a cancel is passed on only after that.
"""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from types import TracebackType
from typing import Any, Generic

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from ..agents._family import typed_record
from ..engine._live_run import LEAVING, LiveRun
from ..records._errors import RunOver
from ..records._events import Event, UserMessage
from ..records._lifecycle import PHASES, Failed, can_be_stopped
from ..records._parts import Message, to_parts
from ..records._record import RunRecord
from ..records._type_variables import Output
from ..records._values import describe_error
from ..stopping._exits import is_cancel, leaves, past_ctrl_c, raise_together
from ..stopping._reasons import Abort, Detach, StopReason
from ._admission import Request, admit
from ._cursor import BlockCursor
from ._deltas import Wanted
from ._store_cursor import BlockTreeCursor
from ._supervisor import Supervisor
from ._worker import Worker

logger = logging.getLogger("trioagent")


class Run(Generic[Output]):
    """A run that `Runner.start` or `Runner.resume` has begun.

    `async for event in run` gives this block's events from its beginning, and ends when the run
    does. Any number of readers may iterate, and the run never waits for them. The deltas that a
    reader gets may have been merged, but they always add up to the message that follows.

    If the run fails, the failure is stored, and the body of the block is not cancelled. `Run.wait`
    raises the failure. If it has not, leaving the block does, unless another exception is already
    on its way out. A lone exception leaves as itself, never in an `ExceptionGroup`.
    """

    __slots__ = ("_block", "_failure_seen", "_live", "_supervisor")

    def __init__(self, supervisor: Supervisor, block: trio.Nursery) -> None:
        self._supervisor, self._live, self._block = supervisor, supervisor.run, block
        # A failure that `wait` has raised is not raised again as the block exits.
        self._failure_seen = False

    @property
    def id(self) -> str:
        """The id by which any runner on the same store finds this run."""
        return self._live.id

    @property
    def record(self) -> RunRecord[Output]:
        """The run as this block last stored it, however the block was left."""
        return typed_record(self._live.agent, self._live.journal.record)

    def stop(self, reason: StopReason) -> None:
        """Stop this run and those nested in it. Safe from any task or thread.

        The block goes on. Once it has exited, only `Runner.stop` reaches the run.
        """
        live = self._live
        live.scope.stop(reason)
        missed = isinstance(reason, Abort) and can_be_stopped(live.journal.row.status, reason)
        if missed and live.phase == "exited":
            logger.warning("run %s was not aborted, as its block is over: use runner.stop", self.id)

    @enable_ki_protection
    def send(self, message: Message) -> Awaitable[None]:
        """Steer the live run: `message` reaches the model once the open calls have results.

        The message is queued at once. Await the result to know that it is stored; a cancel ends
        only that wait. Raises `RunOver` if the run has ended or is stopping.
        """
        live, parts = self._live, to_parts(message)
        if not trio.lowlevel.in_trio_run():
            raise RuntimeError("send works on Trio's thread: use trio.from_thread.run_sync")
        if live.stopping or not PHASES[live.phase].takes_messages:
            raise RunOver(
                f"run {self.id} has ended or is stopping, so the message was not sent: "
                "start a new run in its session",
                run_id=self.id,
            )
        live.journal.add(UserMessage(run_id=self.id, author="user", parts=parts))
        self._block.start_soon(live.journal.flush)
        return _MessageStored(self._supervisor, live.journal.commits_when_idle)

    @enable_ki_protection
    async def wait(self) -> RunRecord[Output]:
        """Return the record once the run has ended or stopped, or raise its failure.

        A cancel of just this call leaves the run going.
        """
        if self._live.has_stored_all():
            await trio.lowlevel.checkpoint()
            await self._supervisor.notice_foreign_abort()
        await self._live.wait_until(self._supervisor.is_over)
        if (error := self._supervisor.error) is not None:
            self._failure_seen = True
            raise error
        return self.record

    def events(self, *, nested: bool = False, arguments: bool = False) -> AsyncIterator[Event]:
        """Return an iterator over the events that `async for event in run` gives, and over more.

        `arguments` adds the arguments of calls as they are written. `nested` adds the events of the
        runs that are nested in this one. Leaving the loop, or a cancel, does nothing to the run.
        """
        journal, is_over = self._live.journal, self._supervisor.is_over
        wanted = Wanted(text=True, arguments=arguments, nested=nested)
        if nested:  # A block does not keep the events of its children, so they are read back.
            return BlockTreeCursor(journal, is_over, wanted)
        return BlockCursor(journal, is_over, wanted)

    def __aiter__(self) -> AsyncIterator[Event]:
        return self.events()

    def __repr__(self) -> str:
        return f"<Run {self.id}, {self.record.status}>"

    def _own_state(self) -> dict[str, Any]:
        """Return the session's own keys and the `temp:` keys, as this block has left them."""
        return self._live.journal.history.main.state | self._live.temp


@attrs.frozen(eq=False, repr=False)
class _MessageStored:
    """What `send` returns. It is no coroutine, so nobody is warned for not awaiting it."""

    _supervisor: Supervisor
    # The number of the commit that holds the message.
    _commit: int

    def __await__(self) -> Generator[Any, Any, None]:
        return self._wait().__await__()

    async def _wait(self) -> None:
        run = self._supervisor.run
        await trio.lowlevel.checkpoint()
        while run.journal.commits < self._commit:
            if run.journal.failure is not None:
                lost = f"this worker lost run {run.id} before the message was stored"
                raise self._supervisor.error or RunOver(lost, run_id=run.id)
            await run.journal.changed()


class RunBlock:
    """The context manager of one run.

    It is a class, because the frames of a generator could not be protected from Ctrl-C. It also
    keeps the exception of the block's own code away from its nursery, which would wrap it in a
    group and cancel the run with no reason.
    """

    __slots__ = ("_delegated", "_nursery", "_request", "_run", "_worker")

    def __init__(self, worker: Callable[[], Worker], request: Request) -> None:
        self._worker, self._delegated = worker, request.delegated
        self._request: Request | None = request

    @enable_ki_protection
    async def __aenter__(self) -> Run:
        request, self._request = self._request, None
        if request is None:
            raise RuntimeError("this block was entered before: call start or resume again")
        supervisor = await admit(self._worker(), request)
        self._nursery = trio.open_nursery()
        block = await self._nursery.__aenter__()
        self._run = Run(supervisor, block)
        supervisor.start(block)
        return self._run

    @enable_ki_protection
    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        supervisor, live = self._run._supervisor, self._run._live
        _stop_on_leaving(live, exc)
        errors: list[BaseException] = []
        try:
            await self._nursery.__aexit__(None, None, None)
            if exc is None and supervisor.is_held_back:
                await live.wait_until(supervisor.is_over)
            await supervisor.notice_foreign_abort()
            if exc is None:
                await trio.lowlevel.checkpoint_if_cancelled()
        except BaseException as error:
            errors += leaves(error)
        # No checkpoint may follow the last look, or an Abort could land in it and be lost.
        while live.late_abort_is_due:
            try:
                await past_ctrl_c(supervisor.heed_late_abort)
                if exc is None:
                    await trio.lowlevel.checkpoint_if_cancelled()
            except BaseException as error:
                errors += leaves(error)
        supervisor.block_exited()
        # An `AgentTool` still has to read the `temp:` keys, and drops the whole run afterwards.
        if not self._delegated:
            live.temp.clear()

        if not self._run._failure_seen and (failure := supervisor.error) is not None:
            # A failure that is in the record gives way to what is already leaving the block. An
            # error of the store is in no record, so it must be raised.
            in_record = isinstance(live.ending, Failed) and failure is live.ending.exception
            if in_record and (exc or errors):
                logger.warning("run %s failed: %s", live.id, describe_error(failure))
            else:
                errors.append(failure)
        if errors and (exc is None or not all(map(is_cancel, errors))):
            raise_together(errors if exc is None else [exc, *errors])


def _stop_on_leaving(live: LiveRun, exc: BaseException | None) -> None:
    """Stop a run whose block is being left while the run is still at work."""
    if live.stopping or trio.current_effective_deadline() == -math.inf:
        return  # In the second case a cancel reaches the run by itself, with its own reason.
    if live.parent is None and live.winding_down:
        # A drain is letting the run finish. A Detach would leave it for no worker to pick up.
        live.scope.stop(LEAVING)
    elif exc is None or isinstance(exc, Exception | GeneratorExit):
        live.scope.stop(Detach("its block was left"))
    else:
        live.scope.stop(live.plain_cancel)
