"""What an agent's loop is given to work with: the journal, the tools' nursery, and their runs."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

import trio

from ..agents._agent import BaseAgent
from ..agents._attempt import Attempt
from ..agents._tracer import NO_TRACER, Tracer
from ..records._events import ToolUpdate
from ..records._record import CallRow, RunRow
from ..stopping._reasons import StopReason
from ..stopping._scope import StopScope
from ..stopping._threads import call_on_trio
from ._broods import Broods
from ._budget import Budget
from ._journal import Journal
from ._waiters import Waiters

if TYPE_CHECKING:
    from ._supervisor import Supervisor


class Stage:
    tasks: trio.Nursery

    def __init__(self, run: "Supervisor", row: RunRow, outer: "Stage | None") -> None:
        settings, link, lease = run.worker.settings, run.link, run.lease
        self.hooks = settings.hooks
        self.tracer: Tracer = settings.tracing or (outer.tracer if outer else NO_TRACER)
        # An `AgentTool` has its caller's runner, whose budget already covers it.
        covered = outer is not None and outer._run.worker.settings is settings
        limits = (None, None) if covered else (settings.max_tokens, settings.max_seconds)
        self.budget: Budget = Budget(*limits, lease.scope, outer.budget if outer else None)
        self.max_parallel_calls = settings.max_parallel_calls
        self.closing = False
        progress = Waiters()
        self.wake, self.changed = progress.wake, progress.wait
        self.log = Journal(link, lease, row, self._after_write)
        self.grace = settings.grace
        self.max_model_calls = settings.max_model_calls
        self.deps: Any = None
        self.temp: dict[str, Any] = {}
        self.attempts: dict[str, Attempt] = {}
        self.broods = Broods(run)
        # Set by the supervisor, when a cancel lands or the run is ending, and when an Abort does.
        self.halted = False
        self.abort: StopReason | None = None
        self._scope: StopScope = lease.scope
        self._run: Supervisor = run
        self._token = trio.lowlevel.current_trio_token()

    @property
    def stopping(self) -> bool:
        return self.halted or self._scope.reason is not None

    def fail(self, error: Exception) -> None:
        self._run.fail(error)

    def parts_of(self, agent: BaseAgent) -> AbstractAsyncContextManager[None]:
        return self._run.worker.parts_of(agent)

    def spawn(self, function: Callable[[], Awaitable[None]], name: str) -> None:
        self.tasks.start_soon(function, name=name)

    def show(self, update: ToolUpdate, size: int) -> None:
        self.log.feed.add_update(update, size)
        call_on_trio(self._token, self._wake_for_update)

    def close_call(self, call: CallRow, *, tried_before: bool, attempted: bool) -> None:
        receipt = call.receipt
        self.log.put(CallRow(receipt, "closed", call.author, call.branch))
        if tried_before or self.broods.by_call:
            self.broods.close(receipt.call_id, tried_before=tried_before, attempted=attempted)

    async def stored(self) -> None:
        await self.log.flush()
        while not self.log.idle:
            await self.changed()

    def _wake_for_update(self) -> None:
        self.log.feed.waiters.wake()
        self.wake()

    def _after_write(self, swept: Sequence[RunRow]) -> None:
        if self.log.broken is not None:
            self._run.log_broke()
        for child in swept:
            self.broods.finish_abort(child)
        self.wake()
