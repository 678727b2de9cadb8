"""Playing one schedule: workers take turns at the run, and the faults land on them."""

import contextlib
import inspect
from typing import Any

import attrs
import trio

from .. import (
    Abort,
    AbortContext,
    BadAnswer,
    Detach,
    Handover,
    OverBudget,
    Question,
    Rollback,
    Run,
    RunBusy,
    Runner,
    RunNotFound,
    RunRecord,
    Session,
    StopReason,
    StopScope,
    StoreError,
)
from ._audit import OVER, SEALED, audit_run
from ._disk import Commit, Process
from ._facts import ROOT, Facts, Worker, current_worker, rank
from ._judge import judge_commit, judge_kept_work, judge_state
from ._scenario import Fault, Scenario, ScenarioError, Schedule
from ._telling import all_tasks, show_tasks
from ._witness import Witness

MAX_WORKERS = 12
_SESSION = "session"
_REASONS = {"detach": Detach, "handover": Handover, "abort": Abort, "rollback": Rollback}
# The kit takes leases away itself, so renewing them would only add steps.
_ENDLESS_LEASE = 1e12
_BUDGETS = {"max_tokens", "max_seconds"}


@attrs.define(eq=False)
class _Turn:
    """A worker's turn, and the handles by which it can be disturbed."""

    worker: Worker
    # The one that it brings an answer to.
    question: Question | None
    scope: StopScope = attrs.Factory(StopScope)
    plain: trio.CancelScope = attrs.Factory(trio.CancelScope)
    reading: trio.CancelScope = attrs.Factory(trio.CancelScope)
    run: Run | None = None
    # Set when it has left, or has lost its lease and so holds nobody up.
    out_of_the_way: trio.Event = attrs.Factory(trio.Event)


class World:
    def __init__(self, scenario: Scenario, schedule: Schedule, facts: Facts, slack: float) -> None:
        self.facts = facts
        self.playing = False
        self.record: RunRecord | None = None
        self.error: BaseException | None = None
        self.session: Session | None = None
        self.turns: list[_Turn] = []
        self._landed: list[tuple[str, Process]] = []
        self._scenario = scenario
        self._slack = slack
        self._faults = list(schedule.faults)
        self._next_step = self._faults[0].step if self._faults else -1
        self._processes: list[Process] = []
        # The Aborts that a worker was told inside its block, and at which steps.
        self._aborts: list[tuple[Worker, StopReason, int]] = []
        self._may_abort = any(fault.kind in ("abort", "rollback") for fault in schedule.faults)
        self._handled = 0
        self._options = {"lease": _ENDLESS_LEASE, **scenario.options}
        if handler := scenario.options.get("on_abort"):
            self._options["on_abort"] = self._counting(handler)

    def before_step(self) -> None:
        if self.facts.tools_running:
            self.facts.tool_steps.append(self.facts.step)
        while self.facts.step == self._next_step:
            fault = self._faults.pop(0)
            self._next_step = self.facts.step + self._faults[0].step if self._faults else -1
            if fault.delay:
                self._spawn(self._land_later, fault)
            else:
                self._land(fault)
        self.facts.step += 1

    async def play(self, baseline: "World | None") -> None:
        """Play the schedule out, and judge it. `baseline` is the same scenario undisturbed."""
        self._witness = Witness(self.facts)
        self.playing = True
        try:
            # An Abort through the store can give a run that is over its budget more to do.
            while self._needs_a_worker():
                async with trio.open_nursery() as self._nursery:
                    await self._take_turns()
                    self._thaw(None)
        finally:
            self.playing = False
        for task in all_tasks():
            if task.name.startswith(("trioagent ", "tool ", "run ")):
                self.facts.broken(7, ROOT, f"the task {task.name!r} was left behind")
        if self.error is None and self._is_over():
            await self._judge(baseline)

    @property
    def landed(self) -> list[str]:
        """The kinds of the faults that landed. A `write` does only if a write followed it."""
        return [kind for kind, process in self._landed if kind != "write" or process.failed]

    # The workers.

    async def _take_turns(self) -> None:
        while self._needs_a_worker():
            try:
                question = self._next_question()
            except Exception as error:
                self.error = error
                return
            self.turns.append(turn := _Turn(Worker(self._new_process()), question))
            self._nursery.start_soon(self._work, turn, name=f"worker {len(self.turns)}")
            await turn.out_of_the_way.wait()

    def _needs_a_worker(self) -> bool:
        return not self._is_over() and self.error is None and self._idle_turns < MAX_WORKERS

    @property
    def _idle_turns(self) -> int:
        """How many turns there have been, beyond one for each answer."""
        return len(self.turns) - len(self.facts.given)

    def _next_question(self) -> Question | None:
        row, answer = self.facts.rows.get(ROOT), self._scenario.answer
        if row is None or not row.questions:
            return None
        question: Question = row.questions[0]
        if answer is None and row.status == "waiting":
            raise ScenarioError(
                f"the run waits for an answer to {question.tool}: give the Scenario "
                "answer=..., a function from a Question to its answer"
            )
        if answer and (key := (question.call_id, question.attempt)) not in self.facts.given:
            self.facts.given[key] = answer(question)
        return question if answer else None

    def _new_process(self) -> Process:
        return Process(self._processes, self._committed)

    def _committed(self, process: Process, commit: Commit) -> None:
        judge_commit(self.facts, self._processes, process, commit)

    def _is_over(self) -> bool:
        row = self.facts.rows.get(ROOT)
        return row is not None and (row.status in OVER or _is_over_budget(row))

    async def _work(self, turn: _Turn) -> None:
        scenario, process = self._scenario, turn.worker.process
        current_worker.set(turn.worker)
        asked, given = turn.question, self.facts.given
        answers = {asked.call_id: given[asked.call_id, asked.attempt]} if asked else None
        try:
            with turn.plain, turn.scope:
                async with Runner(scenario.agent, store=process, **self._options) as runner:
                    if ROOT in self.facts.rows:
                        self.facts.note(f"worker {process.number} resumes the run")
                        block = runner.resume(ROOT, deps=scenario.deps, answers=answers)
                    else:
                        block = runner.start(
                            scenario.message,
                            session=_SESSION,
                            run_id=ROOT,
                            state=scenario.state,
                            deps=scenario.deps,
                        )
                    try:
                        async with block as turn.run:
                            self._thaw(process)
                            with turn.reading:
                                await self._read(turn.run)
                    finally:
                        turn.run = None
        except Exception as error:
            if not self._is_expected(error, turn):
                self.error = self.error or error
        else:
            row = self.facts.rows.get(ROOT)
            if row is not None and process.owns(row) and not process.impaired:
                self.facts.broken(
                    7, ROOT, f"worker {process.number} left it without storing its end"
                )
        finally:
            self._thaw(process)
            turn.out_of_the_way.set()

    def _is_expected(self, error: Exception, turn: _Turn) -> bool:
        if isinstance(error, StoreError) and turn.worker.process.impaired:
            return True
        if isinstance(error, RunBusy):
            return any(other.thawed is not None for other in self._processes)
        if isinstance(error, BadAnswer) and turn.question is not None:
            # Another worker has answered it meanwhile, or a stop has sealed it.
            return turn.question not in self.facts.rows[ROOT].questions
        if isinstance(error, ExceptionGroup):
            return all(self._is_expected(each, turn) for each in error.exceptions)
        return isinstance(error, self._scenario.resume_on)

    async def _read(self, run: Run) -> None:
        stored = self.facts.events[ROOT]
        async for event in run:
            if type(event).__name__.endswith(("Delta", "Update")):
                continue
            if event.seq is None or stored[event.seq - 1 : event.seq] != [event]:
                self.facts.broken(
                    9, ROOT, f"a reader saw a {type(event).__name__} that is not stored"
                )

    def _thaw(self, taker: Process | None) -> None:
        for process in self._processes:
            if process.thawed is not None and (taker is None or process.number < taker.number):
                process.thawed.set()

    def _counting(self, handler: Any) -> Any:
        def count(ctx: AbortContext) -> None:
            self._handled += ctx.record.id == ROOT

        async def in_trio(state: dict[str, Any], ctx: AbortContext) -> Any:
            count(ctx)
            update = handler(state, ctx)
            if not inspect.isawaitable(update):
                return update
            seconds = self._options.get("on_abort_timeout", 5.0)
            return await self._witness.to_its_end(update, seconds, ROOT, "the abort handler")

        # On the mock clock a sync handler is called without its thread, which would not replay.
        def in_thread(state: dict[str, Any], ctx: AbortContext) -> Any:
            count(ctx)
            return handler(state, ctx)

        return in_thread if self._slack and not inspect.iscoroutinefunction(handler) else in_trio

    # The faults.

    def _spawn(self, function: Any, *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # Every worker has left.
            self._nursery.start_soon(function, *args)

    async def _land_later(self, fault: Fault) -> None:
        await trio.sleep(fault.delay)
        if not self.turns[-1].out_of_the_way.is_set():
            self._land(fault)

    def _land(self, fault: Fault) -> None:
        turn, kind = self.turns[-1], fault.kind
        worker, process = turn.worker, turn.worker.process
        self._landed.append((kind, process))
        if self.facts.verbose:
            self.facts.note(f"** {kind} lands on worker {process.number}{_HOW.get(fault.via, '')}")
            show_tasks(self.facts)
        worker.asked_at = min(worker.asked_at, self.facts.clock())
        if kind == "write":
            process.fail_next_write = True
        elif kind == "lease":
            if process.thawed is None:
                process.thawed = trio.Event()
            turn.out_of_the_way.set()
        elif kind == "leave":
            turn.reading.cancel()
        elif kind in ("crash", "cancel"):
            process.crashed |= kind == "crash"
            # Which reason a plain cancel stands for is the runner's business.
            self._tell(turn, Handover())
            turn.plain.cancel()
        elif fault.via == "store":
            self._spawn(self._stop_from_afar, _REASONS[kind](f"fault {len(self._landed)}"))
        else:
            self._tell(turn, reason := _REASONS[kind](f"fault {len(self._landed)}"))
            (turn.run if fault.via == "run" and turn.run else turn.scope).stop(reason)

    def _tell(self, turn: _Turn, reason: StopReason) -> None:
        if rank(reason) > rank(turn.worker.reason):
            turn.worker.reason = reason
        if isinstance(reason, Abort) and turn.run is not None:
            self._aborts.append((turn.worker, reason, self.facts.step))

    async def _stop_from_afar(self, reason: StopReason) -> None:
        async def poll() -> None:
            # Until then, the owner learns of the stop only from its own next write.
            await trio.sleep(0.01 if self._slack else 0.1)
            for process in self._processes if ROOT in self.facts.rows else ():
                process.hear_of(self.facts.rows[ROOT])

        asker = self._new_process()
        asker._poll_interval = 0.01 if self._slack else 1.0
        async with (
            Runner(None, store=asker) as runner,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(poll)
            with contextlib.suppress(RunNotFound):
                await runner.stop(ROOT, reason)
            nursery.cancel_scope.cancel()

    # The verdict.

    async def _judge(self, baseline: "World | None") -> None:
        facts = self.facts
        records, session = await self._new_process().read_back(ROOT)
        self.session = session
        self.record = record = next(record for record in records if record.id == ROOT)
        for each in records:
            children = [child for child in records if child.parent_id == each.id]
            for violation in audit_run(each, facts.events[each.id], children):
                facts.broken(violation.promise, each.id, f"{each.agent}: {violation.text}")
        judge_state(facts, ROOT, session.state)
        stops_itself = baseline is None or baseline.stops_itself
        # A wait for an answer and a budget stop tools too.
        halts = stops_itself or bool(facts.given or facts.options.keys() & _BUDGETS)
        judge_kept_work(facts, self._options.get("grace", 10.0), self._slack, stops_itself=halts)
        self._judge_ending(record, stops_itself)
        for entry, calls in self._witness.cleanups:
            if len(calls) != 1 and entry.end is not None:
                facts.broken(7, entry.run_id, f"a cleanup of {entry.tool} ran {len(calls)} times")

    @property
    def stops_itself(self) -> bool:
        return self._idle_turns > 1 or self.record is None or self.record.status != "completed"

    def _judge_ending(self, record: RunRecord, stops_itself: bool) -> None:
        facts, status = self.facts, record.status
        for worker, reason, step in self._aborts:
            last = worker is self.turns[-1].worker
            answered = status == "completed" and facts.replied_at <= step and last
            if isinstance(reason, Rollback):
                heeded = status == "rolled_back"
            else:
                heeded = answered or status in SEALED
            if not (heeded or worker.process.impaired):
                facts.broken(4, ROOT, f"it was told {reason}, and ended {status}")
        policy = self._options.get("plain_cancel", Detach)
        policy = policy() if isinstance(policy, type) else policy
        if status in SEALED and not (self._may_abort or stops_itself or rank(policy) > 2):
            facts.broken(5, ROOT, f"nothing aborted it, and it ended {status}")
        if self._options.get("on_abort"):
            troubled = any(process.impaired for process in self._processes)
            wanted = status == "aborted" and record.reason and record.reason.message[:6] == "fault "
            if (self._handled > 1 and not troubled) or (wanted and not self._handled):
                facts.broken(7, ROOT, f"its abort handler ran {self._handled} times")


_HOW = {"scope": ", through a scope around it", "store": ", through the store"}


def _is_over_budget(row: Any) -> bool:
    """A resume with the same options would stop again at once."""
    return row.status == "detached" and isinstance(row.reason, OverBudget)
