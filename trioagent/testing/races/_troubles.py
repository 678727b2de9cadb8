"""Lands an outage, a freeze or a clock step, and plays the rivals that would take the run.

Each lasts or jumps for longer than a lease. The runtime protects an owner in two ways, so there are
two rivals. One has seen the trouble, and must go on reading the run as owned. The other starts just
as the trouble ends, and tries to resume the run. A rival only tries: what it would store is judged,
and then refused. So the play goes on with the workers that it would have had.
"""

import contextlib

import trio

from ... import Handover, RunBusy, Runner, StoreError
from ...stores._store import Transaction
from ._facts import ROOT, Facts, ToolEntry, Worker, current_worker, strength
from ._scenario import ErrorKinds, Scenario
from ._store import Commit, ProcessStore, reads_as_owned
from .checks._commits import new_process

# These are in leases. They are chosen so that a few steps and freezes never add up to less than one
# lease in either direction.
_OUTAGE, _FREEZE, _STEP_FORWARD, STEP_BACK = 1.25, 2.0, 4.0, -15.0
# How long an owner takes to reconnect, or to read the store again. It is a second by default.
_MOMENT = 1 / 30


class Troubles:
    """The outages, freezes and clock steps of one play."""

    def __init__(self, scenario: Scenario, facts: Facts) -> None:
        self._scenario, self._facts = scenario, facts
        self._lease = facts.surroundings.lease or 0.0
        self._moment = min(_MOMENT * self._lease, 1.0)
        # The tools that were live when their worker was frozen, and lost their run meanwhile.
        self._woken_tools: list[ToolEntry] = []

    # An outage.

    def begin_outage(self, *, serves_reads: bool) -> None:
        surroundings = self._facts.surroundings
        surroundings.back_at = trio.current_time() + _OUTAGE * self._lease
        surroundings.serves_reads = serves_reads
        for process in self._facts.processes:
            process.reconnects_at = surroundings.back_at + self._moment
            process.left_during_outage |= process.is_leaving and bool(process._claims)

    async def vie_through_outage(self, witness: ProcessStore) -> None:
        while witness.is_away():
            with contextlib.suppress(StoreError):
                await witness._transact(self._check_owned, write=True)
        self._facts.note("the store is back")
        await self._try_to_resume()

    # A clock step.

    def step_clock(self, *, back: bool, only_the_stores: bool) -> None:
        witness = self.new_rival()
        was_owned = witness.run_now(self._is_owned, write=False)
        self._move_clocks(STEP_BACK if back else _STEP_FORWARD, wall_clock_too=not only_the_stores)
        if was_owned:
            witness.run_now(self._check_owned, write=False)

    async def vie_after_step(self, owner: ProcessStore) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._try_to_resume, name="rival")
            await trio.sleep(self._moment)
            owner.look_for_stops()

    def _move_clocks(self, leases: float, *, wall_clock_too: bool) -> None:
        self._facts.clock_steps += 1
        self._facts.surroundings.store_clock_offset += leases * self._lease
        self._facts.surroundings.wall_clock_offset += leases * self._lease * wall_clock_too
        self._facts.tell_of_change()

    # A freeze.

    def freeze(self, worker: Worker, *, take_its_run: bool) -> bool:
        """Let two leases pass within this step, and return whether the worker has lost its run.

        Trio's clock stands still, as on a machine that is suspended, so no timer is disturbed.
        Nothing can wait within a step, so the rival only puts its name on the rows, and is gone.
        """
        facts, process = self._facts, worker.process
        self._move_clocks(_FREEZE, wall_clock_too=True)
        facts.frozen_seconds += _FREEZE * self._lease
        rival = new_process(facts)
        if not take_its_run or self._holder_of(ROOT) is not process or rival.is_away():
            return False
        if rival.run_now(self._is_owned, write=False):
            return False  # An earlier step of the clock has made up for the freeze.
        owned = (row for row in facts.rows.values() if process.owns(row))
        lost = {row.id: row for row in owned if facts.in_tree(row.id)}

        def take(tx: Transaction) -> None:
            for row in lost.values():
                tx.put_run(row._replace(owner="rival.claim"))

        rival.run_now(take, write=True)
        process.was_displaced = True
        worker.asked_at = min(worker.asked_at, facts.clock())
        # The worker can learn only that it has lost the run, so its tools need hear no stronger
        # reason than the weakest.
        worker.reason = max(worker.reason, Handover(), key=strength)
        self._woken_tools += [
            entry
            for entries in facts.entries.values()
            for entry in entries
            if entry.worker is worker and entry.end is None and entry.run_id in lost
        ]
        return True

    def check_woken_tools(self) -> None:
        """Check, one step after a freeze, that the tools of the runs it has cost are cancelled."""
        while self._woken_tools:
            entry = self._woken_tools.pop()
            if entry.is_cancelled is not None and not entry.is_cancelled():
                text = f"{entry.tool} goes on after a freeze in which its worker lost the run"
                self._facts.broken(3, entry.run_id, text)

    # The rivals.

    def new_rival(self) -> ProcessStore:
        facts = self._facts
        return ProcessStore(facts.processes, facts.surroundings, facts.clock, self._refuse)

    async def _try_to_resume(self) -> None:
        if self._holder_of(ROOT) is None:
            return
        scenario, process = self._scenario, self.new_rival()
        current_worker.set(Worker(process))
        self._facts.note(f"worker {process.number} starts, and tries to take the run")
        options = {"lease": self._lease, **scenario.options}
        with contextlib.suppress(RunBusy, StoreError, *_as_tuple(scenario.resume_on)):
            async with (
                Runner(scenario.agent, store=process, **options) as runner,
                runner.resume(ROOT, deps=scenario.deps),
            ):
                pass

    def _refuse(self, rival: ProcessStore, commit: Commit) -> None:
        changed = [row for row in commit.rows if row != self._facts.rows.get(row.id)]
        for row in changed:
            holder = self._holder_of(row.id)
            if holder is not None and not holder.owns(row):
                text = f"worker {rival.number} takes {row.agent} from worker {holder.number}"
                self._facts.broken(8, row.id, f"{text}, which is alive")
        if changed:
            refusal = StoreError("the race kit lets a rival store nothing")
            refusal._is_refusal = True
            raise refusal

    def _check_owned(self, tx: Transaction) -> None:
        if (holder := self._holder_of(ROOT)) is not None and not self._is_owned(tx):
            text = f"worker {holder.number} is alive, and a rival reads its run as ownerless"
            self._facts.broken(8, ROOT, text)

    def _is_owned(self, tx: Transaction) -> bool:
        return reads_as_owned(tx, ROOT)

    def _holder_of(self, run_id: str) -> ProcessStore | None:
        row = self._facts.rows.get(run_id)
        return next((each for each in self._facts.processes if row and each.holds(row)), None)


def _as_tuple(kinds: ErrorKinds) -> tuple[type[Exception], ...]:
    return kinds if isinstance(kinds, tuple) else (kinds,)
