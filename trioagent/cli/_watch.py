"""This module shows a run as it goes, asks its questions, and says how it ended."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs
import trio

from .. import Abort, Event, OverBudget, Question, Run, Runner, RunRecord, StoreError, cleanup
from ._answers import ask, question_key
from ._console import Console
from ._event_printer import EventPrinter
from ._hints import Hints
from ._input import Input
from ._signals import StopRequests
from ._text import question_of, status_of

Block = AbstractAsyncContextManager[Run, None]


class Watcher:
    """The terminal's view of the runs that one command starts or resumes.

    The latest run's `record` is an attribute, because a cancel would lose a return value.
    """

    def __init__(
        self, runner: Runner, console: Console, stops: StopRequests, hints: Hints | None
    ) -> None:
        self.runner = runner
        self.hints = hints
        self.input = Input(console)
        self.record: RunRecord | None = None
        self._console = console
        self._stops = stops
        self._printer = EventPrinter(console, runner.agent)

    async def watch(self, block: Block) -> RunRecord:
        """Show a run to its end. A cancel stops it, and passes on once that is shown too."""
        self._printer = EventPrinter(self._console, self.runner.agent)
        put_off: set[tuple[str, str, int]] = set()
        try:
            record = await self._follow(block)
            # Each answer is stored before the next question, so leaving there loses none.
            while (answered := await self._ask(record, put_off)) is not None:
                record = await self._follow(await self._resume_with(record.id, *answered))
        except trio.Cancelled:
            self._list_questions()
            raise
        self._list_questions()
        return record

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

    async def _resume_with(self, run_id: str, question: Question, answer: Any) -> Block:
        # A prompt can stand for hours, and its call may have gone on to another question.
        if question_key(question) in map(question_key, (await self.runner.get(run_id)).questions):
            return self.runner.resume(run_id, answers={question.call_id: answer})
        self._console.note("That question was settled elsewhere, so this answer is not used.")
        return self.runner.resume(run_id)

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

    async def _untyped(self, record: RunRecord) -> RunRecord:
        """Return the record with its output as it is stored, which is how `show` prints it."""
        async with Runner(None, store=self.runner.store) as reader:
            return attrs.evolve(record, output=(await reader.get(record.id)).output)

    def _list_questions(self) -> None:
        console, record = self._console, self.record
        if record is None or record.status != "waiting":
            return
        console.note(f"Run {record.id} is waiting:")
        for question in record.questions:
            console.note(f"  {question.call_id}: {question_of(question)}")
        if self.hints is None:
            console.note("It cannot be answered later, as its store is not on disk.")
        elif record.parent_id is not None:
            console.note("It is nested, so answer through its parent:")
            console.note(f"  {self.hints.resume(record.parent_id)}")
        else:
            console.note("Answer some or all with this, as yes or no, or a VALUE in JSON or text:")
            console.note(f"  {self.hints.resume(record.id, record.questions)}")

    def _reader_left(self) -> bool:
        # Ctrl-C also ends the rest of a pipeline, and then the user should still be told how to
        # resume.
        return isinstance(self._console.out.fault, BrokenPipeError) and not self._stops.signalled
