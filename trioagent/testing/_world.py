"""Playing one schedule: workers take turns at the run, until it is over."""

import trio

from .. import BadAnswer, OverBudget, Question, Run, RunBusy, Runner, RunRecord, Session, StoreError
from ._audit import OVER
from ._commits import new_process
from ._disk import Process
from ._facts import ROOT, Facts, Worker, current_worker
from ._faults import Faults, Turn
from ._scenario import Scenario, ScenarioError, Schedule
from ._telling import all_tasks
from ._verdict import judge_ending, judge_store
from ._witness import Witness

MAX_WORKERS = 12
_SESSION = "session"
# The kit takes leases away itself, so renewing them would only add steps.
_ENDLESS_LEASE = 1e12


class World:
    def __init__(self, scenario: Scenario, schedule: Schedule, facts: Facts) -> None:
        self.facts = facts
        self.playing = False
        self.record: RunRecord | None = None
        self.error: BaseException | None = None
        self.session: Session | None = None
        self.turns: list[Turn] = []
        self.faults = Faults(schedule, facts, self.turns)
        self._scenario = scenario
        self._options = {"lease": _ENDLESS_LEASE, **scenario.options}

    @property
    def stops_itself(self) -> bool:
        return self._idle_turns > 1 or self.record is None or self.record.status != "completed"

    async def play(self, baseline: "World | None") -> None:
        """Play the schedule out, and judge it. `baseline` is the same scenario undisturbed."""
        witness = Witness(self.facts)
        if handler := self._options.get("on_abort"):
            self._options["on_abort"] = witness.abort_handler(handler)
        self.playing = True
        try:
            # An Abort through the store can give a run that is over its budget more to do.
            while self._needs_a_worker():
                async with trio.open_nursery() as nursery:
                    self.faults.nursery = nursery
                    await self._take_turns(nursery)
                    self._thaw(None)
        finally:
            self.playing = False
        for task in all_tasks():
            if task.name.startswith(("trioagent ", "tool ", "run ")):
                self.facts.broken(7, ROOT, f"the task {task.name!r} was left behind")
        if self.error is None and self._is_over():
            await self._judge(baseline)

    async def _take_turns(self, nursery: trio.Nursery) -> None:
        while self._needs_a_worker():
            try:
                question = self._next_question()
            except Exception as error:
                self.error = error
                return
            self.turns.append(turn := Turn(Worker(new_process(self.facts)), question))
            nursery.start_soon(self._work, turn, name=f"worker {len(self.turns)}")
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

    def _is_over(self) -> bool:
        row = self.facts.rows.get(ROOT)
        if row is None:
            return False
        # Over its budget, a resume with the same options would stop again at once.
        spent = row.status == "detached" and isinstance(row.reason, OverBudget)
        return row.status in OVER or spent

    async def _work(self, turn: Turn) -> None:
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

    def _is_expected(self, error: Exception, turn: Turn) -> bool:
        if isinstance(error, StoreError) and turn.worker.process.impaired:
            return True
        if isinstance(error, RunBusy):
            return any(other.thawed is not None for other in self.facts.processes)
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
        for process in self.facts.processes:
            if process.thawed is not None and (taker is None or process.number < taker.number):
                process.thawed.set()

    async def _judge(self, baseline: "World | None") -> None:
        records, self.session = await new_process(self.facts).read_back(ROOT)
        self.record = next(record for record in records if record.id == ROOT)
        judge_store(self.facts, records, self.session)
        judge_ending(
            self.facts,
            self.record,
            self.turns[-1].worker,
            stops_itself=baseline is None or baseline.stops_itself,
            aborted=self.faults.may_abort,
        )
