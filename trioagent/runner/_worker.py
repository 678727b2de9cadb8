"""What the runs of one entered runner have in common, and the order in which it is closed.

A worker leaves by handing its runs over. Their models and toolsets are closed only once they are
stored, and the store is closed last, because each of these is needed by the one before.
"""

import math

import trio
from trio.lowlevel import enable_ki_protection

from ..agents._family import agents_under
from ..engine._attempt import Attempt
from ..engine._lease_keeper import LeaseKeeper, keeper_of
from ..engine._live_run import LEAVING, LiveRun
from ..engine._resources import Resources, open_resources
from ..engine._settings import Settings
from ..engine._undoer import Undoer
from ..records._errors import RunnerClosed
from ..stopping._reasons import StopReason
from ..stores._store import Store
from ..transactions._recovery import Look
from ._trials import Trials


def to_finish(seconds: float) -> float:
    """Check the `finish` argument of a drain."""
    if not isinstance(seconds, int | float):
        raise TypeError(f"finish takes a number of seconds, not {type(seconds).__name__}")
    if not 0 <= seconds < math.inf:
        raise ValueError(f"finish must be a finite number of seconds, 0 or more, not {seconds!r}")
    return seconds


class Worker:
    """A runner for as long as it is entered. Each `async with runner` makes a new one."""

    # The keeper of its store, from `open` on.
    keeper: LeaseKeeper

    def __init__(self, settings: Settings, store: Store, app: str | None, *, nested: bool) -> None:
        self.settings = settings
        self.app = app
        # Whether it was entered under a tool call. Its leaving then stops only its own runs, and
        # not the tree above them.
        self.nested = nested
        # The runs that it owns, or is about to claim.
        self.live: dict[LiveRun, None] = {}
        # By run, why `recover` last had to leave it, so that a poll says so only once.
        self.unrecovered: dict[str, str] = {}
        # By run, the `progress` that it had when this code turned out unable to continue it.
        # `given_back` has those runs for which that showed only after a claim. They are not tried
        # again until they have made progress elsewhere.
        self.incompatible: dict[str, int] = {}
        self.given_back: dict[str, int] = {}
        self.recovering: set[str] = set()
        # The roots of the trees whose undos `recover` is trying.
        self.undoing: set[str] = set()
        self.trials = Trials()
        self.undoer = Undoer(settings, app)
        # `recover` holds this lock while it looks. The looks are numbered, and the last is kept.
        self.looking = trio.Lock()
        self.looks_begun = 0
        self.last_look: dict[tuple[LeaseKeeper, str | None], tuple[int, Look]] = {}
        self.draining = False
        self.began_draining = trio.Event()
        # While a signal's drain lets runs finish, those who ask for new ones wait for this.
        self.may_refuse: trio.Event | None = None
        self.closed = False
        self._store = store
        self._open_store = Resources()
        self._models_and_toolsets = Resources()

    async def open(self) -> None:
        self.keeper = await keeper_of(self._store, self._open_store)
        for agent in agents_under(self.settings.agent):
            await open_resources(agent, self._models_and_toolsets)

    def store_and_app(self, parent: Attempt | None) -> tuple[LeaseKeeper, str | None]:
        """Return the store's keeper and the app. What the runner was not given is the parent's."""
        if parent is None:
            return self.keeper, self.app
        journal = parent.run.journal
        keeper = journal.keeper if self.settings.store is None else self.keeper
        return keeper, self.settings.app or journal.row.app

    def hand_over(self, finish: float = 0.0) -> None:
        """Refuse new runs, and stop the live ones so that another worker picks them up.

        With `finish`, each first gets up to that many seconds to end what is under way.
        """
        self.draining = True
        self.began_draining.set()
        self.undoer.hand_over(finish)
        for run in list(self.live):
            # A child cannot be picked up by itself, so its whole tree is handed over.
            top = run if self.nested else run.outermost
            if finish:
                top.wind_down(trio.current_time() + finish)
            else:
                top.scope.stop(LEAVING)
                run.scope.stop(LEAVING)

    async def drain(self, finish: float = 0.0) -> None:
        """Hand the runs over, and wait until they are stored."""
        self.hand_over(finish)
        while runs := list(self.live):  # A call that is finishing may start a child.
            for run in runs:
                await run.wait_until(run.has_stored_all)

    async def refusal(self) -> RunnerClosed:
        """Return the error for a caller who asks a draining worker for a new run."""
        if self.may_refuse is not None:
            # An error would end the caller's block, and cut off the runs that are finishing in it.
            await self.may_refuse.wait()
            await trio.lowlevel.checkpoint_if_cancelled()
        return RunnerClosed("this runner is draining or has left: use another for new runs")

    @enable_ki_protection
    async def close(self, reason: StopReason | None) -> None:
        """Drain, and close what nobody else uses. Toolsets hear `reason` as they close."""
        settings, transaction_timeout = self.settings, self._store._transaction_timeout
        self.hand_over()
        if self.live:
            # This is shielded so that runs are stored before what they use is closed. They bound
            # themselves, by their grace, their abort handler and a few writes.
            seconds = settings.grace + settings.on_abort_timeout + 8 * transaction_timeout
            with trio.move_on_after(seconds, shield=True):
                await self.drain()
        await self._models_and_toolsets.release(settings.grace, reason)
        self.closed = True
        await self._open_store.release(transaction_timeout)
