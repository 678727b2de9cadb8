"""This module shows a run as it goes, asks its questions, wakes it, and says how it ended."""

import contextlib
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs
import trio

from .. import (
    Abort,
    Event,
    ModelMessage,
    OverBudget,
    Question,
    Run,
    RunBusy,
    Runner,
    RunRecord,
    StoreError,
    TextDelta,
    cleanup,
)
from ._answers import ask, question_key
from ._console import Console
from ._effects import count_due, due_in, effect_lines
from ._event_printer import EventPrinter
from ._hints import Hints
from ._input import Input
from ._signals import StopRequests
from ._text import has_expired, is_asleep, is_live, question_of, status_of

Block = AbstractAsyncContextManager[Run, None]

# How often to look whether another process has woken or stopped a run that sleeps.
_SECONDS_BETWEEN_LOOKS = 0.5


class Watcher:
    """The terminal's view of the runs that one command starts or resumes.

    The latest run's `record` is an attribute, because a cancel would lose a return value. If a run
    sleeps, the watcher waits and wakes it, provided that the sleep ends within `longest_sleep`
    seconds.
    """

    def __init__(
        self,
        runner: Runner,
        console: Console,
        stops: StopRequests,
        hints: Hints | None,
        longest_sleep: float,
    ) -> None:
        self.runner = runner
        self.hints = hints
        self.input = Input(console)
        self.record: RunRecord | None = None
        self._console = console
        self._stops = stops
        self._longest_sleep = longest_sleep
        self._last_seq = 0
        self._printer = EventPrinter(console, runner.agent)

    async def watch(self, block: Block) -> RunRecord:
        """Show a run to its end. A cancel stops it, and passes on once that is shown too."""
        self._printer = EventPrinter(self._console, self.runner.agent)
        put_off: set[tuple[str, str, int]] = set()
        self._last_seq = 0
        try:
            record = await self._follow(block)
            while True:
                if self._stays_for(record):
                    record = await self._wake(record)
                elif (answered := await self._ask(record, put_off)) is not None:
                    # Each answer is stored before the next question, so leaving there loses none.
                    record = await self._go_on(record.id, *answered)
                else:
                    break
        except trio.Cancelled:
            self._say_what_it_waits_for()
            raise
        self._say_what_it_waits_for()
        return record

    def _stays_for(self, record: RunRecord) -> bool:
        if not is_asleep(record) or record.parent_id is not None:
            return False
        # There are no hints only if the store is in memory, and then to leave would lose the run.
        return self.hints is None or _seconds_to_wake(record) <= self._longest_sleep

    async def _wake(self, record: RunRecord) -> RunRecord:
        """Go on with a run when its sleep is over, or once another process has changed it."""
        if _seconds_to_wake(record):
            self._console.note(f"Run {record.id} is {status_of(record)}.")
        while True:
            await trio.sleep(_SECONDS_BETWEEN_LOOKS)
            seen = await self.runner.get(record.id)
            if not (is_asleep(seen) and self._stays_for(seen) and _seconds_to_wake(seen)):
                return await self._go_on(record.id)

    async def _go_on(
        self, run_id: str, question: Question | None = None, answer: Any = None
    ) -> RunRecord:
        """Resume a run that has rested here, unless a worker or a stop has been there first."""
        while True:
            # A prompt can stand for hours, and its call may have gone on to another question.
            record = await self.runner.get(run_id)
            if question is not None and (why := _why_unwanted(question, record)):
                self._console.note(f"That question {why}, so this answer is not used.")
                question = None
            if question is not None and is_live(record):
                read = {question.id: question.attempt}
                await self.runner.answer(run_id, {question.id: answer}, attempts=read)
                question = None
            await self._show_from_store(run_id)
            record = await self.runner.get(run_id)
            # A run that somebody has detached meanwhile stays so, unless it is being answered.
            if question is None and record.status != "waiting" and not is_live(record):
                await self._conclude(record)
                return record
            answers = None if question is None else {question.id: answer}
            attempts = None if question is None else {question.id: question.attempt}
            block = self.runner.resume(run_id, answers=answers, attempts=attempts)
            with contextlib.suppress(RunBusy):
                return await self._follow(block)

    async def _ask(
        self, record: RunRecord, put_off: set[tuple[str, str, int]]
    ) -> tuple[Question, Any] | None:
        attended = self.input.is_terminal and not self._console.json
        if not attended or record.status != "waiting" or record.parent_id is not None:
            return None
        for question in record.questions:
            if question_key(question) not in put_off:
                try:
                    if answered := await ask(question, self._console, self.input):
                        return answered
                except EOFError:
                    break
                put_off.add(question_key(question))
        return None

    async def _follow(self, block: Block) -> RunRecord:
        run: Run | None = None
        try:
            async with block as run:
                events = aiter(run)
                if run.record.status == "queued":
                    self._console.note(f"Run {run.id} waits for its turn in its session.")
                try:
                    await self._show_all(events)
                except trio.Cancelled:
                    self._announce_stop(run.record)
                    raise
        except BaseException as error:
            if run is None or (isinstance(error, StoreError) and run.record.status != "failed"):
                raise
            if isinstance(run.record.reason, Abort) and self._stops.ctrl_c:
                self._leave_echoed_line()
            # This is shielded in order to show what the stop stored. Those events are in memory by
            # now.
            with cleanup(60):
                await self._show_all(events)
            await self._conclude(run.record)
            if not (isinstance(error, Exception) and run.record.status == "failed"):
                raise
        else:
            await self._conclude(run.record)
        return run.record

    async def _show_all(self, events: AsyncIterator[Event]) -> None:
        async for event in events:
            self._show(event)

    async def _show_from_store(self, run_id: str) -> None:
        """Show what other processes have done with a run, until it has no owner."""
        async for event in self.runner.events(run_id, self._last_seq):
            # The printer shows text as it streams, and deltas are not stored.
            if isinstance(event, ModelMessage) and event.text and not self._console.json:
                self._show(
                    TextDelta(
                        run_id=run_id, author=event.author, branch=event.branch, text=event.text
                    )
                )
            self._show(event)

    def _show(self, event: Event) -> None:
        self._last_seq = event.seq or self._last_seq
        if self._console.json:
            self._console.send(event)
        else:
            self._printer.show(event)

    def _announce_stop(self, record: RunRecord) -> None:
        if self._stops.ctrl_c and record.status == "running":
            self._leave_echoed_line()
            self._console.note(f"Detaching {record.id}. Press Ctrl-C again to abort it.")

    def _leave_echoed_line(self) -> None:
        """Leave the line on which a terminal has echoed "^C"."""
        self._console.err.mid_line |= self._console.err.is_terminal

    async def _conclude(self, record: RunRecord) -> None:
        console, self.record = self._console, record
        if not console.json:
            self._printer.finish(record)
        elif record.output is None or type(record.output) is str:
            console.send(record)
        else:
            # Shielded so that a late signal does not cost a completed run its last line.
            with cleanup(60):
                console.send(await self._untyped(record))

        state = f"Run {record.id} is {status_of(record)}"
        if record.status == "failed":
            console.complain(f"run {record.id} failed: {record.error}")
        elif record.status in ("completed", "waiting") or self._reader_left():
            pass
        elif record.status != "detached":
            console.note(f"{state}.")
        elif self.hints is None:
            console.note(f"{state}, but its store is not on disk.")
        else:
            spent = isinstance(record.reason, OverBudget)
            remedy = "Raise that limit in the app's Runner, then resume" if spent else "Resume"
            console.note(f"{state}. {remedy} it with:")
            console.note(f"  {self.hints.resume(record.id)}")
        self._list_effects(record)

    def _list_effects(self, record: RunRecord) -> None:
        """Say what an Abort has done to a run's effects, and which undos any run has left due."""
        due = due_in([record])
        is_aborted = isinstance(record.reason, Abort)
        for effect in record.effects if is_aborted else (each.effect for each in due):
            for line in effect_lines(effect, is_live=False):
                self._console.note(f"  {line}")
        if due and self.hints is not None:
            self._console.note(f"{count_due(due)} left due. A worker will try again, or run:")
            self._console.note(f"  {self.hints.try_undos(record.id)}")

    async def _untyped(self, record: RunRecord) -> RunRecord:
        """Return the record with its output as it is stored, which is how `show` prints it."""
        async with Runner(None, store=self.runner.store) as reader:
            return attrs.evolve(record, output=(await reader.get(record.id)).output)

    def _say_what_it_waits_for(self) -> None:
        console, record = self._console, self.record
        if record is None or record.status != "waiting":
            return
        if is_asleep(record):
            self._say_how_to_wake(record)
            return
        console.note(f"Run {record.id} is waiting:")
        for question in record.questions:
            console.note(f"  {question.id}: {question_of(question)}")
        if self.hints is None:
            console.note("It cannot be answered later, as its store is not on disk.")
        elif record.parent_id is not None:
            console.note("It is nested, so answer through its parent:")
            console.note(f"  {self.hints.resume(record.parent_id)}")
        else:
            console.note("Answer some or all with this, as yes or no, or a VALUE in JSON or text:")
            console.note(f"  {self.hints.resume(record.id, record.questions)}")

    def _say_how_to_wake(self, record: RunRecord) -> None:
        console, state = self._console, f"Run {record.id} is {status_of(record)}"
        if self.hints is None:
            console.note(f"{state}, but its store is not on disk, so nothing will wake it.")
            return
        console.note(f"{state}, and needs no answer. A server wakes it, as does this worker:")
        console.note(f"  {self.hints.work()}")
        console.note("Or resume it then, or now with --wait TIME:")
        console.note(f"  {self.hints.resume(record.parent_id or record.id)}")

    def _reader_left(self) -> bool:
        # Ctrl-C also ends the rest of a pipeline, and then the user should still be told how to
        # resume.
        return isinstance(self._console.out.fault, BrokenPipeError) and not self._stops.signalled


def _seconds_to_wake(record: RunRecord) -> float:
    return 0.0 if record.wakes_at is None else max(0.0, record.wakes_at.timestamp() - time.time())


def _why_unwanted(question: Question, record: RunRecord) -> str | None:
    """Return why a question that was put to the user takes no answer now, if it does not."""
    if has_expired(question):
        return "has expired"
    if question_key(question) not in map(question_key, record.questions):
        return "was settled elsewhere"
    return None
