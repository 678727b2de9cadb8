"""A run as its caller holds it: the handle, and the `async with` block."""

import logging
import math
from collections.abc import AsyncIterator, Callable
from types import TracebackType

import trio
from trio.lowlevel import enable_ki_protection

from ..records._events import Event
from ..records._record import RunRecord
from ..records._values import describe_error
from ..stopping._reasons import Abort, Detach, StopReason
from ._admission import Request, admit
from ._exits import is_cancel, leaves, raise_together, side_by_side
from ._feed import Reader
from ._supervisor import Supervisor
from ._worker import Worker

logger = logging.getLogger("trioagent")


class Run:
    """A run that `Runner.start` or `Runner.resume` has begun.

    `async for event in run` gives this block's events from its beginning, to any number of
    readers, and ends when the run does.
    """

    __slots__ = ("_exited", "_supervisor")

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._exited = False

    @property
    def id(self) -> str:
        return self._supervisor.log.row.id

    @property
    def record(self) -> RunRecord:
        """The run as this block last stored it."""
        return self._supervisor.log.record

    def stop(self, reason: StopReason) -> None:
        """Stop this run and those nested in it. Safe from any task or thread.

        The block goes on. Once it has exited, only `Runner.stop` reaches the run.
        """
        self._supervisor.scope.stop(reason)
        if self._exited and isinstance(reason, Abort) and not self._supervisor.finished:
            logger.warning("run %s was not aborted, as its block is over: use runner.stop", self.id)

    @enable_ki_protection
    async def wait(self) -> RunRecord:
        """Return the record once the run has ended or stopped, or raise its failure.

        A cancel of just this call leaves the run going.
        """
        supervisor = self._supervisor
        if supervisor.is_settled():
            await trio.lowlevel.checkpoint()
        await supervisor.wait_settled()
        if (error := supervisor.error) is not None:
            supervisor.failure_seen = True
            raise error
        return self.record

    def __aiter__(self) -> AsyncIterator[Event]:
        return Reader(self._supervisor.log.feed, self._supervisor.is_settled)

    def __repr__(self) -> str:
        return f"<Run {self.id}, {self.record.status}>"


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
        if not supervisor.is_settled():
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
        supervisor.block = None
        self._stop_on_leaving(exc)
        errors: list[BaseException] = []
        try:
            await self._nursery.__aexit__(None, None, None)
            if exc is None:
                await trio.lowlevel.checkpoint_if_cancelled()
        except BaseException as error:
            errors += leaves(error)
        # No checkpoint may follow the last look, or an Abort could land in it.
        try:
            if supervisor.abort_due:
                await side_by_side(supervisor.heed_late_abort)
                if exc is None:
                    await trio.lowlevel.checkpoint_if_cancelled()
        except BaseException as error:
            errors += leaves(error)
        self._close()

        failure = None if supervisor.failure_seen else supervisor.error
        if failure is not None:
            # A stored failure gives way to what is leaving the block. One that is not, cannot.
            if failure is supervisor.log.broken or not (exc or errors):
                errors.append(failure)
            else:
                logger.warning("run %s failed: %s", self._run.id, describe_error(failure))
        if errors and (exc is None or not all(map(is_cancel, errors))):
            raise_together(errors if exc is None else [exc, *errors])

    def _stop_on_leaving(self, exc: BaseException | None) -> None:
        supervisor = self._run._supervisor
        if supervisor.stopping or supervisor.is_settled():
            return
        if trio.current_effective_deadline() == -math.inf:
            return  # The cancel reaches the run by itself, with whatever reason it has.
        if exc is None or isinstance(exc, Exception | GeneratorExit):
            supervisor.scope.stop(Detach("its block was left"))
        else:
            supervisor.scope.stop(supervisor.worker.settings.plain_cancel)

    def _close(self) -> None:
        supervisor = self._run._supervisor
        supervisor.close()
        self._run._exited = True
        brood = self._parent and self._parent.run.broods.get(self._parent.call_id)
        if brood and supervisor.finished:
            brood.unfinished.discard(supervisor)
