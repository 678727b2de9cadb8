"""Starts one worker after another on the scenario's run, until that run is over.

The first worker starts the run, and each later one resumes it. If the run sleeps, or is over with
undos due, the next one waits for that time and recovers it. A worker starts only when the one
before has left or has lost its lease. If a fault calls for a new message, a worker sends that
instead, and no fault lands on that worker.
"""

from typing import Any

import attrs
import trio

from ... import (
    BadAnswer,
    OverBudget,
    Rollback,
    Run,
    RunBusy,
    RunConflict,
    Runner,
    RunRecord,
    Session,
    StoreError,
)
from ._answers import Answers
from ._facts import NEXT_RUN, ROOT, SESSION, Facts, Worker, current_worker
from ._faults import FaultInjector, WorkerControls
from ._new_message import send_new_message
from ._observer import Observer
from ._promises import OVER
from ._recovery import due_time, recover_when_due
from ._scenario import NO_ANSWER, Scenario
from ._schedule import Schedule
from ._store import ProcessStore
from ._timeline import all_tasks
from ._troubles import Troubles
from .checks._commits import new_process
from .checks._ending import judge_ending, judge_replies, judge_store
from .checks._undos import judge_effects

MAX_WORKERS = 12
# Under most faults the kit takes leases away itself, so renewing them would only add steps.
_ENDLESS_LEASE = 1e12


class Workers:
    """The workers of one play. Afterwards it has the `record` and `session`, or an `error`."""

    def __init__(self, scenario: Scenario, schedule: Schedule, facts: Facts) -> None:
        self.facts = facts
        self.playing = False
        self.record: RunRecord | None = None
        self.error: BaseException | None = None
        self.session: Session | None = None
        self.started: list[WorkerControls] = []
        self._answers, troubles = Answers(scenario, facts), Troubles(scenario, facts)
        self.faults = FaultInjector(schedule, facts, self.started, troubles, self._answers)
        self._scenario = scenario

    @property
    def stops_itself(self) -> bool:
        """Whether the run was stopped with no fault. Ask this only of an undisturbed play."""
        return (
            self._workers_without_answer > 1
            or self.record is None
            or self.record.status != "completed"
        )

    async def play(self, baseline: "Workers | None") -> None:
        """Play the schedule out, and judge it. `baseline` is the same scenario undisturbed."""
        self._observer = Observer(self.facts)
        self.playing = True
        try:
            # An Abort through the store can give a run that is over its budget more to do.
            while self._needs_a_worker():
                async with trio.open_nursery() as nursery:
                    self.faults.nursery = nursery
                    await self._start_workers(nursery)
                    self._end_stalls(None)
        finally:
            self.playing = False
        self.error = self.error or self._answers.error
        for task in all_tasks():
            if task.name.startswith(("trioagent ", "tool ", "run ")):
                self.facts.broken(7, ROOT, f"the task {task.name!r} was left behind")
        if self.error is None and self._is_over():
            await self._judge(baseline)

    async def _start_workers(self, nursery: trio.Nursery) -> None:
        while self._needs_a_worker():
            if self.started and (last := self.started[-1].worker.process).is_away():
                await last.wait_until_back()
                continue
            if self._message_is_due():
                self.faults.finish()
                async with trio.open_nursery() as own:
                    own.start_soon(self._send_message, name="worker with a new message")
                continue
            try:
                question = self._answers.for_next_worker()
            except Exception as error:
                self.error = error
                return
            recovers = question is None and due_time(self.facts) is not None
            controls = WorkerControls(Worker(new_process(self.facts)), question, recovers)
            self.started.append(controls)
            nursery.start_soon(self._work, controls, name=f"worker {len(self.started)}")
            await controls.released.wait()

    async def _send_message(self) -> None:
        current_worker.set(worker := Worker(new_process(self.facts)))
        options = self._options_for(worker)
        try:
            await send_new_message(
                self._scenario, worker.process, options, self.facts, self._end_stalls
            )
        except Exception as error:
            self.error = self.error or error

    def _options_for(self, worker: Worker) -> dict[str, Any]:
        lease = self.facts.surroundings.lease or _ENDLESS_LEASE
        options = {"lease": lease, **self._scenario.options}
        if handler := options.get("on_abort"):
            options["on_abort"] = self._observer.abort_handler(worker, handler)
        return options

    def _message_is_due(self) -> bool:
        return self.faults.message_due and ROOT in self.facts.rows

    def _needs_a_worker(self) -> bool:
        if self.error is not None or self._answers.error is not None:
            return False
        if self._message_is_due():
            return True
        if due_time(self.facts) is not None and self.started[-1].recovers:
            return not self.facts.violations  # Another would find no more than this one has.
        has_work = not self._is_over() or due_time(self.facts) is not None
        return has_work and self._workers_without_answer < MAX_WORKERS

    @property
    def _workers_without_answer(self) -> int:
        """How many workers have started or resumed the run, beyond one for each answer."""
        answers = sum(given is not NO_ANSWER for given in self.facts.answers_given.values())
        return sum(not each.recovers for each in self.started) - answers

    def _is_over(self) -> bool:
        row = self.facts.rows.get(ROOT)
        if row is None:
            return False
        # Over its budget, a resume with the same options would stop again at once.
        spent = row.status == "detached" and isinstance(row.reason, OverBudget)
        return row.status in OVER or spent

    async def _work(self, controls: WorkerControls) -> None:
        scenario, process = self._scenario, controls.worker.process
        current_worker.set(controls.worker)
        options = self._options_for(controls.worker)
        if controls.recovers and scenario.deps is not None:  # It has no caller to give it any.
            options = {"make_deps": lambda record: scenario.deps, **options}
        try:
            with controls.plain, controls.scope:
                async with Runner(scenario.agent, store=process, **options) as runner:
                    await (self._recover if controls.recovers else self._run)(runner, controls)
        except Exception as error:
            if not self._is_expected(error, controls):
                await self._fail_or_give_way(error, controls)
        finally:
            self._end_stalls(process)
            controls.released.set()
            controls.left.set()
        row = self.facts.rows.get(ROOT)
        # If the answer to a claim was lost, the row names a worker that never knew of its claim.
        must_end_it = not process.may_lose_work and (controls.has_begun or not process.failed)
        if row is not None and process.owns(row) and must_end_it and self.error is None:
            self.facts.broken(7, ROOT, f"worker {process.number} left it without storing its end")

    async def _run(self, runner: Runner, controls: WorkerControls) -> None:
        scenario, process = self._scenario, controls.worker.process
        if ROOT in self.facts.rows:
            self.facts.note(f"worker {process.number} resumes the run")
            asked, given = controls.question, self.facts.answers_given
            answers = {asked.id: given[asked.id, asked.attempt]} if asked else None
            block = runner.resume(ROOT, deps=scenario.deps, answers=answers)
        else:
            block = runner.start(
                scenario.message,
                session=SESSION,
                run_id=ROOT,
                state=scenario.state,
                deps=scenario.deps,
            )
        try:
            async with block as controls.run:
                controls.has_begun = True
                self._end_stalls(process)
                with controls.reading:
                    await self._read(controls.run)
        finally:
            controls.run = None
            await self._stay_through_outage(process)

    async def _recover(self, runner: Runner, controls: WorkerControls) -> None:
        process = controls.worker.process
        self.facts.note(f"worker {process.number} looks for what is due")
        try:
            with controls.reading:
                await recover_when_due(runner, process, self.facts)
        finally:
            await self._stay_through_outage(process)
        # `recover` only logs the error of a run that fails, so the error is taken from the log.
        if (error := self.facts.recovery_errors.pop(controls.worker, None)) is not None:
            raise error

    async def _stay_through_outage(self, process: ProcessStore) -> None:
        """Keep the runner open as a server would, unless the worker is told to leave."""
        try:
            await process.wait_until_back()
        finally:
            process.is_leaving, process.left_during_outage = True, process.is_away()

    async def _fail_or_give_way(self, error: Exception, controls: WorkerControls) -> None:
        """Fail the play, unless the worker was refused because an earlier one has the run again."""
        woken = self._woken_owner(controls) if isinstance(error, RunBusy) else None
        if woken is None:
            self.error = self.error or error
            return
        self.facts.note(
            f"worker {controls.worker.process.number} is refused, because worker "
            f"{woken.worker.process.number} has taken the run back"
        )
        await woken.left.wait()  # Until then, every further worker would be refused too.

    def _woken_owner(self, refused: WorkerControls) -> WorkerControls | None:
        """Return the living worker that lost the run in a freeze, and was the last to claim it."""
        owner = self.facts.owners.get(ROOT)
        if owner is None or owner.crashed or not owner.has_taken_it_back:
            return None
        earlier = self.started[: self.started.index(refused)]
        return next((each for each in earlier if each.worker.process is owner), None)

    def _is_expected(self, error: Exception, controls: WorkerControls) -> bool:
        """Return whether a fault or the scenario explains an error that a worker got."""
        if isinstance(error, StoreError) and controls.worker.process.impaired:
            return True
        if isinstance(error, RunConflict) and self._rollback_lacked_a_choice(controls.worker):
            self.facts.aborts = [
                each for each in self.facts.aborts if each[0] is not controls.worker
            ]
            return True
        if isinstance(error, RunConflict) and controls.worker.process.impaired:
            # Its Rollback came too late, after a new message had begun the session's next run.
            return NEXT_RUN in self.facts.rows
        if isinstance(error, RunBusy):
            return any(other.unstalled is not None for other in self.facts.processes)
        if isinstance(error, BadAnswer) and controls.question is not None:
            return self._answers.may_be_refused(controls.question)
        if isinstance(error, ExceptionGroup):
            return all(self._is_expected(each, controls) for each in error.exceptions)
        return isinstance(error, self._scenario.resume_on)

    def _rollback_lacked_a_choice(self, worker: Worker) -> bool:
        """Return whether a Rollback came after the run's end, when effects stood.

        The runtime refuses such a Rollback, because it does not say whether to undo or keep them.
        """
        has_effects = any(each.has_result for each in self.facts.effect_rows.values())
        is_over = self.facts.rows[ROOT].status in OVER
        return isinstance(worker.reason, Rollback) and has_effects and is_over

    async def _read(self, run: Run) -> None:
        """Follow the run as a client would, and check that each event is stored when seen."""
        stored = self.facts.events[ROOT]
        async for event in run:
            if type(event).__name__.endswith(("Delta", "Update")):
                continue
            if event.seq is None or stored[event.seq - 1 : event.seq] != [event]:
                self.facts.broken(
                    9, ROOT, f"a reader saw a {type(event).__name__} that is not stored"
                )

    def _end_stalls(self, taker: ProcessStore | None) -> None:
        """Let the processes before `taker`, or all, write again, so that they meet the fence."""
        for process in self.facts.processes:
            if process.unstalled is not None and (taker is None or process.number < taker.number):
                process.unstalled.set()

    async def _judge(self, baseline: "Workers | None") -> None:
        await (reader := new_process(self.facts)).wait_until_back()
        records, session = await reader.read_back(ROOT)
        # The scenario's check knows nothing of the stand-in's run, which changes no state.
        events = tuple(event for event in session.events if event.run_id != NEXT_RUN)
        self.session = attrs.evolve(session, events=events)
        self.record = next(record for record in records if record.id == ROOT)
        judge_store(self.facts, records, self.session)
        judge_effects(self.facts)
        await self._check_due_undos_are_listed(reader)
        if baseline is not None:
            judge_replies(self.facts, baseline.facts)
        judge_ending(
            self.facts,
            self.record,
            self._last_to_run(),
            stops_itself=baseline is None or baseline.stops_itself,
            aborted=self.faults.may_abort,
        )

    def _last_to_run(self) -> Worker:
        workers = [each.worker for each in self.started]
        later = (each.worker for each in reversed(self.started) if not each.recovers)
        owners = (each for each in workers if each.process is self.facts.owners.get(ROOT))
        return max([next(later), *owners], key=workers.index)

    async def _check_due_undos_are_listed(self, reader: ProcessStore) -> None:
        due = [each for each in self.facts.effect_rows.values() if each.status == "undo_due"]
        if not due:
            return
        async with Runner(None, store=reader) as runner:
            listed = {record.id for record in await runner.runs(undo_due=True)}
        for effect in due:
            if effect.run_id not in listed:
                text = f"the undo of {effect.name} is due, and its run is not listed for that"
                self.facts.broken(12, effect.run_id, text)
