"""Starts one worker after another on the scenario's run, until that run is over.

The first worker starts the run, and each later one resumes it. A worker starts only when the one
before has left or has lost its lease. If a fault calls for a new message, a last worker sends that
instead, and no fault lands on that worker.
"""

from typing import Any

import attrs
import trio

from ... import (
    BadAnswer,
    OverBudget,
    Question,
    Run,
    RunBusy,
    RunConflict,
    Runner,
    RunRecord,
    Session,
    StoreError,
)
from ._facts import NEXT_RUN, ROOT, SESSION, Facts, Worker, current_worker
from ._faults import FaultInjector, WorkerControls
from ._new_message import send_new_message
from ._observer import Observer
from ._promises import OVER
from ._scenario import Scenario, ScenarioError
from ._schedule import Schedule
from ._store import ProcessStore
from ._timeline import all_tasks
from ._troubles import Troubles
from .checks._commits import new_process
from .checks._ending import judge_ending, judge_replies, judge_store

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
        self.faults = FaultInjector(schedule, facts, self.started, Troubles(scenario, facts))
        self._scenario = scenario

    @property
    def stops_itself(self) -> bool:
        """Of an undisturbed play: whether its run was stopped, though no fault landed."""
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
                question = self._next_question()
            except Exception as error:
                self.error = error
                return
            self.started.append(
                controls := WorkerControls(Worker(new_process(self.facts)), question)
            )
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
        if self._message_is_due():
            return self.error is None
        return (
            not self._is_over()
            and self.error is None
            and self._workers_without_answer < MAX_WORKERS
        )

    @property
    def _workers_without_answer(self) -> int:
        """How many workers there have been, beyond one for each answer."""
        return len(self.started) - len(self.facts.answers_given)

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
        if answer and (key := (question.call_id, question.attempt)) not in self.facts.answers_given:
            self.facts.answers_given[key] = answer(question)
        return question if answer else None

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
        asked, given = controls.question, self.facts.answers_given
        answers = {asked.call_id: given[asked.call_id, asked.attempt]} if asked else None
        has_begun = False
        try:
            with controls.plain, controls.scope:
                async with Runner(scenario.agent, store=process, **options) as runner:
                    if ROOT in self.facts.rows:
                        self.facts.note(f"worker {process.number} resumes the run")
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
                            has_begun = True
                            self._end_stalls(process)
                            with controls.reading:
                                await self._read(controls.run)
                    finally:
                        controls.run = None
                        await self._stay_through_outage(process)
        except Exception as error:
            if not self._is_expected(error, controls):
                self.error = self.error or error
        finally:
            self._end_stalls(process)
            controls.released.set()
        row = self.facts.rows.get(ROOT)
        # A claim whose answer was lost names a worker that never knew of it.
        must_end_it = not process.may_lose_work and (has_begun or not process.failed)
        if row is not None and process.owns(row) and must_end_it and self.error is None:
            self.facts.broken(7, ROOT, f"worker {process.number} left it without storing its end")

    async def _stay_through_outage(self, process: ProcessStore) -> None:
        """Keep the runner open as a server would, unless the worker is told to leave."""
        try:
            await process.wait_until_back()
        finally:
            process.is_leaving, process.left_during_outage = True, process.is_away()

    def _is_expected(self, error: Exception, controls: WorkerControls) -> bool:
        """Return whether a fault or the scenario explains an error that a worker got."""
        if isinstance(error, StoreError) and controls.worker.process.impaired:
            return True
        if isinstance(error, RunConflict) and controls.worker.process.impaired:
            # Its Rollback came too late, after a new message had begun the session's next run.
            return NEXT_RUN in self.facts.rows
        if isinstance(error, RunBusy):
            return any(other.unstalled is not None for other in self.facts.processes)
        if isinstance(error, BadAnswer) and controls.question is not None:
            # Another worker has answered it meanwhile, or a stop has sealed it.
            return controls.question not in self.facts.rows[ROOT].questions
        if isinstance(error, ExceptionGroup):
            return all(self._is_expected(each, controls) for each in error.exceptions)
        return isinstance(error, self._scenario.resume_on)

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
        if baseline is not None:
            judge_replies(self.facts, baseline.facts)
        judge_ending(
            self.facts,
            self.record,
            self.started[-1].worker,
            stops_itself=baseline is None or baseline.stops_itself,
            aborted=self.faults.may_abort,
        )
