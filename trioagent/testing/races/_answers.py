"""Answers the scenario's questions: through the next worker, or as a fault from another process.

Undisturbed, each worker that resumes the run brings one answer. The faults "answer" and "expire"
send it by `runner.answer` instead, at a moment of their own, to a run that may be live.
"""

import math
from collections.abc import Callable
from typing import Any

import trio

from ... import BadAnswer, Question, Runner, StoreError
from ._facts import ROOT, Facts
from ._recovery import due_time
from ._scenario import NO_ANSWER, Scenario, ScenarioError
from ._schedule import Fault
from .checks._commits import new_process

# By how much an answer is only just in time, or only just late.
_MOMENT = 0.001


class Answers:
    """The answers of one play. `error` is set if one could not be made or sent."""

    def __init__(self, scenario: Scenario, facts: Facts) -> None:
        self.error: Exception | None = None
        self._answer, self._facts = scenario.answer, facts
        # The questions that a fault is to answer, so that no worker does.
        self._taken: set[tuple[str, int]] = set()
        self._seen: set[tuple[str, int]] = set()

    def for_next_worker(self) -> Question | None:
        """Return the question that the next worker is to bring the answer to, if there is one."""
        for question in self._open():
            if self._value(question) is not NO_ANSWER:
                return question
        if self._taken or due_time(self._facts) != math.inf:
            return None
        remedy = "give the Scenario answer=..., a function from a Question to its answer"
        if self._answer is not None:
            remedy = "it has no timeout, so NO_ANSWER would leave it open for ever"
        tool = self._facts.rows[ROOT].questions[0].tool
        raise ScenarioError(f"the run waits for an answer to {tool}: {remedy}")

    def before_step(self, spawn: Callable[..., bool]) -> None:
        """Note what could be done to an open question at this step, and do what is armed."""
        facts = self._facts
        for question in self._open():
            key = question.id, question.attempt
            if facts.answers_given.get(key) is NO_ANSWER:
                continue
            ways = [("answer", "run")]
            if question.deadline is not None:
                ways += [("answer", "deadline"), ("expire", "run")]
            # The other two wait for the deadline, so the step at which they begin does not matter.
            for way in ways[:1] if key in self._seen else ways:
                facts.chances[way].append(facts.step)
            self._seen.add(key)
            for fault in facts.armed:
                if (fault.kind, "deadline" if fault.via == "deadline" else "run") in ways:
                    if spawn(self._send, (fault, question)):
                        facts.armed.remove(fault)
                        self._taken.add(key)
                    return

    def _open(self) -> list[Question]:
        row = self._facts.rows.get(ROOT)
        if row is None or not row.questions or self._answer is None:
            return []
        gone = self._taken | {(answer.id, answer.attempt) for answer in row.answers}
        return [
            wait
            for wait in row.questions
            if isinstance(wait, Question)
            and (wait.id, wait.attempt) not in gone
            and not self._is_late(wait)
        ]

    def may_be_refused(self, question: Question) -> bool:
        """Return whether another has answered it, a stop has sealed it, or it has expired."""
        return not self._is_open(question) or self._is_late(question)

    def _is_late(self, question: Question) -> bool:
        return question.deadline is not None and question.deadline <= self._facts.store_time()

    def _value(self, question: Question) -> Any:
        given, key = self._facts.answers_given, (question.id, question.attempt)
        if key not in given:
            assert self._answer is not None
            given[key] = self._answer(question)
        return given[key]

    async def _send(self, what: tuple[Fault, Question]) -> None:
        (fault, question), facts = what, self._facts
        try:
            if (value := self._value(question)) is NO_ANSWER:
                return
            facts.struck.append(fault.kind)
            if fault.kind == "expire":
                facts.waking_lag = 2 * _MOMENT
                await self._wait_until(question, -_MOMENT)
            elif fault.via == "deadline":
                await self._wait_until(question, _MOMENT + facts.slack)
            await self._send_value(question, value)
        except Exception as error:
            self.error = self.error or error
        finally:
            self._taken.discard((question.id, question.attempt))
            facts.tell_of_change()

    async def _wait_until(self, question: Question, before: float) -> None:
        assert question.deadline is not None
        facts = self._facts
        while self._is_open(question) and facts.store_time() < question.deadline - before:
            await facts.wait_for_change(until=question.deadline - before)

    async def _send_value(self, question: Question, value: Any) -> None:
        facts, sender = self._facts, new_process(self._facts)
        facts.note(f"worker {sender.number} answers {question.tool}")
        async with Runner(None, store=sender) as runner:
            try:
                await runner.answer(ROOT, {question.id: value})
            except StoreError:
                if not sender.failed:
                    raise
            except BadAnswer:
                if not self.may_be_refused(question):
                    raise
                facts.note("the answer is refused")
                return
        if facts.rows[ROOT].owner is not None:
            await trio.sleep(facts.poll_seconds)
            facts.poll()

    def _is_open(self, question: Question) -> bool:
        row, key = self._facts.rows[ROOT], (question.id, question.attempt)
        return (
            row.status != "stopping"
            and any((wait.id, wait.attempt) == key for wait in row.questions)
            and all((answer.id, answer.attempt) != key for answer in row.answers)
        )
