"""What an agent's loop is given to work with: the journal, the tools' nursery, and their runs."""

import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import trio

from ..agents._attempt import Attempt
from ..agents._tracer import NO_TRACER, Tracer
from ..records._errors import StoreError
from ..records._events import ToolUpdate
from ..records._record import CallRow, RunRow, Usage
from ..stopping._cleanup import Cleanup
from ..stopping._reasons import StopReason
from ..stopping._scope import StopScope
from ._aborts import stop_run
from ._budget import Budget
from ._journal import Journal
from ._settings import Settings
from ._turns import Ahead, is_still_ahead

if TYPE_CHECKING:
    from ._supervisor import Supervisor

logger = logging.getLogger("trioagent")


@attrs.define
class Brood:
    """The runs that one attempt at a call has started."""

    occurrences: dict[str, int] = attrs.Factory(dict)
    ids: set[str] = attrs.Factory(set)
    # In order, as is every collection that tasks are woken by, so that a seeded schedule replays.
    unfinished: dict["Supervisor", None] = attrs.Factory(dict)


class Stage:
    tasks: trio.Nursery

    def __init__(self, run: "Supervisor", row: RunRow, outer: "Stage | None") -> None:
        settings, link, lease = run.worker.settings, run.link, run.lease
        self.fail = run.fail
        self.parts_of = run.worker.parts_of
        self.hooks = settings.hooks
        self.tracer: Tracer = settings.tracing or (outer.tracer if outer else NO_TRACER)
        # An `AgentTool` has its caller's runner, whose budget already covers it.
        self.has_budget = outer is None or outer._settings is not settings
        limit = settings.max_tokens if self.has_budget else None
        self.budget: Budget = Budget(limit, lease.scope, outer.budget if outer else None)
        self.max_parallel_calls = settings.max_parallel_calls
        self.closing = False
        self.log = Journal(link, lease, row, self._after_write)
        self.grace = settings.grace
        self.max_model_calls = settings.max_model_calls
        self.deps: Any = None
        self.temp: dict[str, Any] = {}
        self.attempts: dict[str, Attempt] = {}
        self.broods: dict[str, Brood] = {}
        self.take_up: Callable[[str], None] | None = None
        # Set by the supervisor, when a cancel lands or the run is ending, and when an Abort does.
        self.halted = False
        self.abort: StopReason | None = None
        self._settings: Settings = settings
        self._link = link
        self._scope: StopScope = lease.scope
        self._broke = run.log_broke
        self._progress = trio.lowlevel.ParkingLot()
        self._token = trio.lowlevel.current_trio_token()
        # Unfinished children of calls that have ended, until they are aborted.
        self._strays: dict[str, Supervisor] = {}

    @property
    def stopping(self) -> bool:
        return self.halted or self._scope.reason is not None

    def spend(self, usage: Usage) -> None:
        self.budget.spend(usage)

    def check_budget(self) -> None:
        self.budget.check()

    def spawn(self, function: Callable[[], Awaitable[None]], name: str) -> None:
        self.tasks.start_soon(function, name=name)

    def show(self, update: ToolUpdate, size: int) -> None:
        self.log.feed.add_update(update, size)
        if trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is self._token:
            self._wake_for_update()
            return
        # Idempotent, so that a thread that outruns Trio queues one wake-up, not one an update.
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._wake_for_update, idempotent=True)

    def close_call(self, call: CallRow, *, tried_before: bool, attempted: bool) -> None:
        receipt = call.receipt
        self.log.put(CallRow(receipt, "closed", call.author, call.branch))
        brood = self.broods.pop(receipt.call_id, None) or _NO_BROOD
        if tried_before or brood.unfinished:
            self._strays.update((child.log.row.id, child) for child in brood.unfinished)
            self.log.sweep(receipt.call_id, brood.ids if attempted else None, self.abort)

    def wake(self) -> None:
        if self._progress:
            self._progress.unpark_all()

    async def changed(self) -> None:
        await self._progress.park()

    async def stored(self) -> None:
        await self.log.flush()
        while not self.log.idle:
            await self.changed()

    async def wait_for_turn(self) -> None:
        """Return once the run is its session's latest, or is stopping."""
        log, settings = self.log, self._settings
        while not (log.row.turn or self.stopping):
            if log.ahead is not None:
                await self._outwait(log.ahead)
            log.ask_for_turn(settings.handles(settings.known))
            await self.stored()

    async def _outwait(self, ahead: Ahead) -> None:
        link, settings, row = self._link, self._settings, ahead.row
        if row.handler == "due" and row.owner is None:
            assert row.reason is not None
            deps, own = None if settings.make_deps else self.deps, settings.known
            await stop_run(link, settings, row.id, row.reason, deps=deps, own=own, insist=True)
            return
        if self.take_up is not None and not ahead.owned:
            self.take_up(row.id)  # This worker may be the only one, and is busy waiting here.
        bell = link.bell(row.id)
        while await link.read(functools.partial(is_still_ahead, ahead=ahead, of=self.log.row)):
            await link.wait(bell)
            bell = link.bell(row.id)

    def _wake_for_update(self) -> None:
        self.log.feed.wake()
        self.wake()

    def _after_write(self, swept: Sequence[RunRow]) -> None:
        if self.log.broken is not None:
            self._broke()
        for child in swept:
            stray = self._strays.pop(child.id, None)
            if child.handler == "due" and child.owner is None:
                self.spawn(functools.partial(self._finish_abort, child, stray), "abort of a child")
        self.wake()

    @trio.lowlevel.enable_ki_protection
    async def _finish_abort(self, child: RunRow, stray: "Supervisor | None") -> None:
        assert child.reason is not None
        settings, deps, own = self._settings, self.deps, tuple[str, ...]()
        if stray is not None:
            settings, deps, own = stray.worker.settings, stray.stage.deps, (child.agent,)
        try:
            # Shielded so that the child's handler runs although its parent stops.
            with Cleanup(settings.on_abort_timeout + 4 * self._link.patience, "aborting a child"):
                await stop_run(self._link, settings, child.id, child.reason, deps=deps, own=own)
        except StoreError as error:
            logger.warning("the abort handler of run %s is left for `recover`: %s", child.id, error)


_NO_BROOD = Brood()
