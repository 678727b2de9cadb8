"""A run as its caller holds it: the handle, and the `async with` block."""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from types import TracebackType
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from ..records._errors import RunOver
from ..records._events import Event, UserMessage
from ..records._parts import Message, to_parts
from ..records._record import RunRecord
from ..records._status import FINAL, can_be_stopped
from ..records._values import describe_error
from ..stopping._exits import is_cancel, leaves, past_ctrl_c, raise_together
from ..stopping._reasons import Abort, Detach, StopReason
from ._admission import Request, admit
from ._family import typed_record
from ._feed import Reader
from ._supervisor import Phase, Supervisor
from ._worker import Worker

logger = logging.getLogger("trioagent")


class Run:
    """A run that `Runner.start` or `Runner.resume` has begun.

    `async for event in run` gives this block's events from its beginning, to any number of
    readers, and ends when the run does.
    """

    __slots__ = ("_failure_seen", "_supervisor")

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._failure_seen = False

    @property
    def id(self) -> str:
        """The id by which any runner on the same store finds this run."""
        return self._supervisor.log.row.id

    @property
    def record(self) -> RunRecord:
        """The run as this block last stored it."""
        return typed_record(self._supervisor.agent, self._supervisor.log.record)

    def stop(self, reason: StopReason) -> None:
        """Stop this run and those nested in it. Safe from any task or thread.

        The block goes on. Once it has exited, only `Runner.stop` reaches the run.
        """
        supervisor = self._supervisor
        supervisor.scope.stop(reason)
        missed = isinstance(reason, Abort) and can_be_stopped(supervisor.log.row.status, reason)
        if missed and supervisor.phase is Phase.EXITED:
            logger.warning("run %s was not aborted, as its block is over: use runner.stop", self.id)

    @enable_ki_protection
    def send(self, message: Message) -> Awaitable[None]:
        """Steer the live run: `message` reaches the model once the open calls have results.

        The message is queued at once. Await the result to know that it is stored; a cancel ends
        only that wait. Raises `RunOver` if the run has ended or is stopping.
        """
        supervisor, parts = self._supervisor, to_parts(message)
        if not trio.lowlevel.in_trio_run():
            raise RuntimeError("send works on Trio's thread: use trio.from_thread.run_sync")
        if (
            supervisor.stage.stopping
            or supervisor.stage.closing
            or supervisor.answered
            or supervisor.phase > Phase.LIVE
        ):
            raise RunOver(
                f"run {self.id} has ended or is stopping, so the message was not sent: "
                "start a new run in its session",
                run_id=self.id,
            )
        supervisor.log.add(UserMessage(run_id=self.id, author="user", parts=parts))
        supervisor.block.start_soon(supervisor.log.flush)
        return _Stored(supervisor)

    @enable_ki_protection
    async def wait(self) -> RunRecord:
        """Return the record once the run has ended or stopped, or raise its failure.

        A cancel of just this call leaves the run going.
        """
        supervisor = self._supervisor
        if supervisor.is_settled():
            await trio.lowlevel.checkpoint()
            await supervisor.notice_abort()
        await supervisor.wait_over()
        if (error := supervisor.error) is not None:
            self._failure_seen = True
            raise error
        return self.record

    def __aiter__(self) -> AsyncIterator[Event]:
        return Reader(self._supervisor.log.feed, self._supervisor.is_over)

    def __repr__(self) -> str:
        return f"<Run {self.id}, {self.record.status}>"


class _Stored:
    """Not a coroutine, so that it need not be awaited."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._commit = supervisor.log.commits_when_idle

    def __await__(self) -> Generator[Any, Any, None]:
        return self._wait().__await__()

    async def _wait(self) -> None:
        log = self._supervisor.log
        await trio.lowlevel.checkpoint()
        while log.commits < self._commit:
            if log.broken is not None:
                lost = f"this worker lost run {log.row.id} before the message was stored"
                raise self._supervisor.error or RunOver(lost, run_id=log.row.id)
            await self._supervisor.stage.changed()


class RunBlock:
    """A class, because a generator's frames could not be protected from Ctrl-C."""

    __slots__ = ("_nursery", "_parent", "_request", "_run", "_worker")

    def __init__(self, worker: Callable[[], Worker], request: Request) -> None:
        self._worker = worker
        self._request: Request | None = request

    @enable_ki_protection
    async def __aenter__(self) -> Run:
        request, self._request = self._request, None
        if request is None:
            raise RuntimeError("this block was entered before: call start or resume again")
        supervisor, self._parent = await admit(self._worker(), request)
        self._run = Run(supervisor)
        self._nursery = trio.open_nursery()
        supervisor.block = await self._nursery.__aenter__()
        supervisor.block.start_soon(supervisor.supervise, name=f"run {self._run.id}")
        return self._run

    @enable_ki_protection
    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        supervisor = self._run._supervisor
        self._stop_on_leaving(exc)
        errors: list[BaseException] = []
        try:
            await self._nursery.__aexit__(None, None, None)
            if exc is None and supervisor.held:
                await supervisor.wait_over()
            await supervisor.notice_abort()
            if exc is None:
                await trio.lowlevel.checkpoint_if_cancelled()
        except BaseException as error:
            errors += leaves(error)
        # No checkpoint may follow the last look, or an Abort could land in it.
        while supervisor.abort_due:
            try:
                await past_ctrl_c(supervisor.heed_late_abort)
                if exc is None:
                    await trio.lowlevel.checkpoint_if_cancelled()
            except BaseException as error:
                errors += leaves(error)
        self._close()

        failure = None if self._run._failure_seen else supervisor.error
        if failure is not None:
            # A stored failure gives way to what is leaving the block. One that is not, cannot.
            if failure is not supervisor.failure or not (exc or errors):
                errors.append(failure)
            else:
                logger.warning("run %s failed: %s", self._run.id, describe_error(failure))
        if errors and (exc is None or not all(map(is_cancel, errors))):
            raise_together(errors if exc is None else [exc, *errors])

    def _stop_on_leaving(self, exc: BaseException | None) -> None:
        supervisor = self._run._supervisor
        if supervisor.stage.stopping or supervisor.phase > Phase.LIVE:
            return
        if trio.current_effective_deadline() == -math.inf:
            return  # The cancel reaches the run by itself, with whatever reason it has.
        if exc is None or isinstance(exc, Exception | GeneratorExit):
            supervisor.scope.stop(Detach("its block was left"))
        else:
            supervisor.scope.stop(supervisor.worker.settings.plain_cancel)

    def _close(self) -> None:
        supervisor = self._run._supervisor
        supervisor.exit()
        if self._parent is not None and supervisor.log.row.status in FINAL:
            self._parent.run.stage.broods.of(self._parent.call_id).pop(supervisor, None)
