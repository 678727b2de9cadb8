"""Random histories of several runners on one store, against a reference model."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support.basics import gist, receipts
from tests.support.machine.model import Owner, Reference, Run
from tests.support.machine.rig import LEASE, Rig
from tests.support.servers import postgres
from trioagent import Abort, Detach, Handover, LeaseLost, Rollback, TrioAgentError
from trioagent.testing import audit

SESSIONS = ("a", "b")

runners = st.integers(0, 2)
sessions = st.sampled_from(SESSIONS)
plans = st.lists(st.sampled_from(["again", "again", "once"]), min_size=1, max_size=2)
policies = st.sampled_from(["queue", "reject", "interrupt", "rollback"])
reasons = st.sampled_from([Handover, Detach, Handover, Abort, Rollback])


def error_of(action, *args):
    try:
        action(*args)
    except TrioAgentError as error:
        return type(error)
    return None


def pick(data, items):
    """Draw one by position, newest first, as that is where most can happen."""
    return items[-1 - data.draw(st.integers(0, len(items) - 1))]


class Machine(RuleBasedStateMachine):
    """A session has at most one waiting run with a live owner at a time.

    Two of them may rightly pass each other when their leases lapse, and the model has one answer.
    """

    def __init__(self, place_in):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.rig = Rig(place_in(Path(self.folder.name)))
        self.model = Reference()
        # Operations that were begun without an error, each with a check of what it returns.
        self.under_way = []

    def teardown(self):
        with self.folder:
            try:
                assert self.rig.do(audit, self.rig.stores[2]) == []
            finally:
                self.rig.close()

    def live(self):
        return [run for run in self.model.runs if run.owner and run.owner.alive]

    def live_waiters(self, session):
        return [run for run in self.model.waiting(session) if run in self.live()]

    def stale_gates(self):
        current = [run.attempt for run in self.live() if run.turn]
        return sorted(key for key in self.rig.gates if key not in current)

    def stale_handles(self):
        owners = [owner for owner in self.model.replaced.values() if owner.alive]
        return [self.rig.handles[owner] for owner in owners if owner in self.rig.handles]

    def enter(self, run, runner, action, block):
        owner = Owner(runner)
        error = error_of(action, run, owner)
        outcome = self.rig.do(self.rig.begin, runner, lambda r: self.rig.hold(owner, block(r)))
        assert outcome.error is error
        self.model.settle()
        if error is None and run.owner is not owner:
            assert outcome.value.status == run.status
        elif error is None:
            self.under_way.append((outcome, lambda record: record.id == run.id))

    @initialize(runner=runners, plan=plans)
    def first_message(self, runner, plan):
        self.message(runner, "a", plan, "reject")

    @rule(runner=runners, session=sessions, plan=plans, busy=policies)
    def message(self, runner, session, plan, busy):
        busy = "reject" if self.live_waiters(session) else busy
        run = Run(f"r{len(self.model.runs)}", session, plan, busy)
        options = {"session": session, "run_id": run.id, "busy": busy, "state": {"asked": run.id}}
        self.enter(run, runner, self.model.start, lambda r: r.start(run.message, **options))

    @rule(data=st.data(), runner=runners, by_retry=st.booleans())
    def resume(self, data, runner, by_retry):
        runs = self.model.runs
        run = pick(data, [r for r in runs if r.turn or self.live_waiters(r.session) in ([], [r])])

        def block(runner):
            return runner.start(run.message, run_id=run.id) if by_retry else runner.resume(run.id)

        self.enter(run, runner, self.model.resume, block)

    def can_recover(self):
        # When a suspect's turn comes depends on time, so one is recovered only if it is alone.
        left = [run for run in self.model.runs if self.model.is_handed_over(run)]
        if any(run.deaths > 1 for run in left) and len(left) + len(self.live()) > 1:
            return False
        return all(
            sum(self.model.is_handed_over(run) or run in self.live() for run in waiting) <= 1
            for waiting in map(self.model.waiting, SESSIONS)
        )

    @precondition(can_recover)
    @rule(runner=runners)
    def recover(self, runner):
        # A worker passes over the runs that an earlier `recover` of its own is still busy with.
        busy = [*(run.owner for run in self.model.runs if self.model.is_handed_over(run))]
        if any(o and o.alive and o.runner == runner and o.recovery is not None for o in busy):
            return
        expected = self.model.recover(runner)
        outcome = self.rig.do(self.rig.begin, runner, lambda runner: runner.recover())
        assert outcome.done or expected
        self.under_way.append((outcome, lambda records: {r.id for r in records} == expected))

    @precondition(lambda self: self.can_recover() and self.live())
    @rule(data=st.data(), runner=runners, times=st.integers(1, 4), dies=st.booleans())
    def leave_and_recover(self, data, runner, times, dies):
        """Chance alone would seldom recover one run often enough to fail it."""
        run = pick(data, self.live())
        for _ in range(times):
            self.leases_lapse() if dies else self.stop_run(run, runner, Handover)
            self.agrees_with_the_model()
            if not self.can_recover():
                return
            self.recover(runner)
            self.agrees_with_the_model()

    @rule(data=st.data(), runner=runners, reason=reasons)
    def stop(self, data, runner, reason):
        self.stop_run(pick(data, self.model.runs), runner, reason)

    def stop_run(self, run, runner, reason):
        # A run that waits may abort or recover this one before `stop` has read it.
        alone = not self.live_waiters(run.session)
        error = error_of(self.model.stop, run, reason)
        outcome = self.rig.do(self.rig.begin, runner, lambda r: r.stop(run.id, reason()))
        assert (outcome.done, outcome.error) == (True, error)
        if alone and error is None:
            assert outcome.value.status == run.status

    @precondition(lambda self: any(run.owner in self.rig.handles for run in self.live()))
    @rule(data=st.data(), reason=reasons)
    def owner_stops(self, data, reason):
        run = pick(data, [run for run in self.live() if run.owner in self.rig.handles])
        self.rig.do(self.rig.then_settle, self.rig.handles[run.owner].stop, reason())
        self.model.stop_as_owner(run, reason)

    @precondition(lambda self: any(run.turn for run in self.live()))
    @rule(data=st.data())
    def tool_finishes(self, data):
        run = pick(data, [run for run in self.live() if run.turn])
        self.rig.do(self.rig.then_settle, self.rig.gates[run.attempt].set)
        self.model.finish_tool(run)

    @precondition(stale_gates)
    @rule(data=st.data())
    def stale_tool_finishes(self, data):
        self.rig.do(self.rig.then_settle, self.rig.gates[pick(data, self.stale_gates())].set)

    @precondition(stale_handles)
    @rule(data=st.data(), reason=reasons)
    def stale_owner_stops(self, data, reason):
        handle = pick(data, self.stale_handles())
        self.rig.do(self.rig.then_settle, handle.stop, reason())
        assert (handle.record.status, type(handle.record.reason)) == ("detached", LeaseLost)

    @rule()
    def leases_lapse(self):
        self.model.now += 1
        self.rig.do(self.rig.then_settle, setattr, self.rig, "now", self.rig.now + 1.01 * LEASE)

    @rule(runner=runners)
    def crash(self, runner):
        store = self.rig.stores[runner]
        self.model.crash(self.rig.sharing(store))
        self.rig.do(self.rig.crash, store)

    @invariant()
    def agrees_with_the_model(self):
        model = self.model
        model.settle()
        records, found = self.rig.do(self.read)
        assert [(r.id, r.status, r.reason and type(r.reason), receipts(r)) for r in records] == [
            (run.id, *model.reads_as(run), model.receipts(run)) for run in model.runs
        ]
        for session in found:
            assert gist(session.events) == model.history(session.id)
            assert session.state == model.state(session.id)
        assert dict(self.rig.entries) == {
            (run.id, step, attempt + 1): 1
            for run in model.runs
            for step, call in enumerate(run.calls)
            for attempt in range(call.attempts)
        }
        assert set(self.rig.gates) - set(self.stale_gates()) == {
            run.attempt for run in self.live() if run.turn
        }
        assert set(self.stale_gates()) <= set(model.replaced)
        for outcome, is_right in self.under_way:
            assert not outcome.done or (outcome.error is None and is_right(outcome.value))

    async def read(self):
        runner = self.rig.runners[2]
        return await runner.runs(), [await runner.session(session) for session in SESSIONS]


@pytest.fixture(scope="module")
def cluster():
    yield from postgres.cluster_for_tests()


@pytest.fixture(
    params=[
        "memory",
        pytest.param("sqlite", marks=pytest.mark.slow),
        pytest.param("postgres", marks=pytest.mark.long),
    ]
)
def place_in(request):
    """From a new folder to the place of a new store."""
    if request.param == "postgres":
        cluster = request.getfixturevalue("cluster")
        return lambda folder: cluster.emptied_database()
    return lambda folder: folder / "runs.db" if request.param == "sqlite" else None


def test_runners_on_one_store_follow_the_model(place_in):
    examples = max(1, settings().max_examples // 7)
    run_state_machine_as_test(
        lambda: Machine(place_in), settings=settings(max_examples=examples, stateful_step_count=30)
    )
