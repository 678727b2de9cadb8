"""What the docs say that runs, leases and sessions do, with no code from the runtime.

Time passes in ticks, each a little longer than a lease. A run calls the tools of its plan one
after the other, and each waits until the test lets it finish.
"""

import attrs

from trioagent import (
    Abort,
    Detach,
    Handover,
    LeaseLost,
    Rollback,
    RunBusy,
    RunConflict,
    SessionBusy,
)

FINAL = ("completed", "aborted", "rolled_back")
MAX_IDLE_RECOVERIES = 3


@attrs.define(eq=False)
class Owner:
    """One claim on one run. `recovery` has the ids that its call of `recover` is to return."""

    runner: int
    recovery: set | None = None
    alive: bool = True


@attrs.define
class Call:
    tool: str
    attempts: int = 0
    receipt: str = "not_started"
    result: int | str | None = None


@attrs.define(eq=False)
class Run:
    id: str
    session: str
    plan: list[str]
    busy: str
    owner: Owner | None = None
    # How it came to rest, while it has no owner.
    status: str | None = None
    reason: type | None = None
    calls: list[Call] = attrs.Factory(list)
    turn: int = 0
    heard_at: int = 0
    requeued_at: int = -1
    idle_recoveries: int = 0

    @property
    def message(self):
        return " ".join([self.id, *self.plan])

    @property
    def deaths(self):
        """Of a run that waits for a worker: how many have died with it since its last result."""
        return self.idle_recoveries + bool(self.turn and self.owner)

    @property
    def open_call(self):
        return next((call for call in self.calls if call.result is None), None)

    @property
    def attempt(self):
        return self.id, len(self.calls) - 1, self.open_call.attempts


class Reference:
    def __init__(self):
        self.runs = []
        self.now = 0
        # The attempts whose owners lost their run to another, and may not know it yet.
        self.replaced = {}

    # What can be seen.

    def is_owned(self, run):
        return run.owner is not None and run.owner.alive and run.heard_at == self.now

    def reads_as(self, run):
        if self.is_owned(run):
            return "running" if run.turn else "queued", None
        return ("detached", LeaseLost) if run.owner else (run.status, run.reason)

    def is_handed_over(self, run):
        return self.reads_as(run)[1] in (Handover, LeaseLost)

    def receipts(self, run):
        lost = run.owner and not self.is_owned(run)
        live = "unknown" if lost else "running"
        return [
            (call.tool, live if run.owner and call is run.open_call else call.receipt)
            for call in run.calls
        ]

    def members(self, session):
        runs = [run for run in self.runs if run.session == session and run.turn]
        return sorted((run for run in runs if run.status != "rolled_back"), key=lambda r: r.turn)

    def waiting(self, session):
        runs = [run for run in self.runs if run.session == session and not run.turn]
        return [run for run in runs if run.status not in FINAL]

    def history(self, session):
        lines = []
        for run in self.members(session):
            lines.append(("user", run.message))
            for call in run.calls:
                lines.append(("model", "", call.tool))
                if call.result is not None:
                    lines.append((call.tool, call.result))
            if run.status == "completed":
                lines.append(("model", "done"))
        return lines

    def state(self, session):
        state = {}
        for run in self.members(session):
            state["asked"] = run.id
            for step, call in enumerate(run.calls):
                if call.receipt == "completed":
                    state |= {"last": run.id, f"{run.id}.{step}": call.result}
        return state

    # What can be done. Each raises the error that the runner is to raise.

    def start(self, run, owner):
        if run.busy == "reject" and self._ahead_of(run):
            raise SessionBusy("")
        self.runs.append(run)
        self._own(run, owner)

    def resume(self, run, owner):
        if self.is_owned(run):
            raise RunBusy("")
        if run.status not in FINAL:
            run.idle_recoveries = 0
            self._take_over(run, owner)

    def recover(self, runner):
        recovery = set()
        for run in [run for run in self.runs if self.is_handed_over(run)]:
            self._recover(run, Owner(runner, recovery))
        return recovery

    def stop(self, run, reason):
        if reason is Rollback and run in self.members(run.session)[:-1]:
            raise RunConflict("")
        if self.is_owned(run):
            self.stop_as_owner(run, reason)
        elif run.owner is not None:
            self._rest(run, reason, receipt="unknown")
        elif (
            reason is Rollback
            or (reason is Abort and run.status not in FINAL)
            or (reason is Detach and self.is_handed_over(run))
        ):
            self._rest(run, reason)

    def stop_as_owner(self, run, reason):
        run.heard_at = self.now
        self._rest(run, reason, receipt="cancelled")

    def finish_tool(self, run):
        call = run.open_call
        call.receipt, call.result = "completed", call.attempts
        run.heard_at, run.idle_recoveries = self.now, 0
        self._go_on(run)

    def crash(self, runners):
        for owner in (*(run.owner for run in self.runs), *self.replaced.values()):
            if owner is not None and owner.runner in runners:
                owner.alive = False

    def settle(self):
        """Let the queues move. A waiting owner looks up at each change, so it keeps its lease."""
        while any(
            self._ask_for_turn(run)
            for run in self.runs
            if not run.turn and run.owner and run.owner.alive
        ):
            pass

    def _ask_for_turn(self, run):
        run.heard_at = self.now
        ahead = self._ahead_of(run)
        if ahead and run.busy == "queue":
            if run.owner.recovery is None or self.is_owned(ahead[-1]):
                return False
            self._recover(ahead[-1], attrs.evolve(run.owner))
            return True
        for latest in self.members(run.session)[-1:]:
            if latest not in ahead:
                self.stop(latest, Abort)
        for other in ahead:
            other.turn = other.turn or self._next_turn()
            self.stop(other, Rollback if run.busy == "rollback" else Abort)
        run.turn = self._next_turn()
        self._go_on(run)
        return True

    def _next_turn(self):
        return 1 + max(run.turn for run in self.runs)

    def _ahead_of(self, run):
        waiting = self.waiting(run.session)
        older = waiting[: waiting.index(run)] if run in waiting else waiting
        others = self.members(run.session)[-1:] + older
        return [other for other in others if self._keeps_its_place(other, run)]

    def _keeps_its_place(self, run, asker):
        # A silent owner's run is handed over only from when its lease lapses.
        since = run.heard_at + bool(run.owner and run.owner.alive)
        fresh = self.now <= max(since, asker.requeued_at)
        return self.is_owned(run) or (self.is_handed_over(run) and fresh)

    def _recover(self, run, owner):
        owner.recovery.add(run.id)
        run.idle_recoveries = run.deaths
        if run.idle_recoveries > MAX_IDLE_RECOVERIES:
            self._rest(run, Handover, receipt="unknown")
            run.status, run.reason = "failed", None
        else:
            self._take_over(run, owner)

    def _take_over(self, run, owner):
        self._rest(run, LeaseLost, receipt="unknown")
        run.requeued_at = self.now
        self._own(run, owner)
        if run.turn:
            self._go_on(run)

    def _own(self, run, owner):
        run.owner, run.status, run.reason, run.heard_at = owner, None, None, self.now

    def _go_on(self, run):
        if (call := run.open_call) and call.tool == "once":
            call.result, run.idle_recoveries = "CALL_INTERRUPTED", 0
        if run.open_call is None and len(run.calls) < len(run.plan):
            run.calls.append(Call(run.plan[len(run.calls)]))
        if call := run.open_call:
            call.attempts += 1
        else:
            run.owner, run.status = None, "completed"

    def _rest(self, run, reason, receipt=None):
        call = run.open_call
        if call and run.owner and receipt == "unknown":
            self.replaced[run.attempt] = run.owner
        if call and run.owner and call.receipt != "unknown":
            call.receipt = receipt
        if call and issubclass(reason, Abort):
            call.result = "INVOCATION_ABORTED"
        run.owner, run.reason = None, reason
        run.status = {Abort: "aborted", Rollback: "rolled_back"}.get(reason, "detached")
