"""Showing a run as it goes, and how it ended."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

import trio

from .. import (
    Abort,
    Event,
    ModelMessage,
    Run,
    RunRecord,
    StoreError,
    TextDelta,
    ToolReport,
    ToolResult,
    ToolUpdate,
    cleanup,
)
from ._console import Console
from ._hints import Hints
from ._json import to_json
from ._stops import Stops
from ._text import as_text, brief, call_of, has_ended, result_of, status_of


class Watcher:
    """Holds the latest run's `record`, which no return value could carry past a cancel."""

    def __init__(self, console: Console, stops: Stops, hints: Hints | None) -> None:
        self.record: RunRecord | None = None
        self._console = console
        self._stops = stops
        self._hints = hints
        self._answered = False

    async def watch(self, block: AbstractAsyncContextManager[Run, None]) -> RunRecord:
        """Show a run to its end. A cancel stops it, and passes on once that is shown too."""
        run: Run | None = None
        self._answered = False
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
                self._pass_echo()
            # Shielded to show what the stop stored. Those events are in memory by now.
            with cleanup(60):
                await self._show_all(events)
            self._conclude(run.record)
            if not (isinstance(error, Exception) and run.record.status == "failed"):
                raise
        else:
            self._conclude(run.record)
        return run.record

    async def _show_all(self, events: AsyncIterator[Event]) -> None:
        async for event in events:
            if self._console.json:
                self._console.send(event)
            else:
                self._show(event)

    def _show(self, event: Event) -> None:
        console = self._console
        match event:
            case TextDelta():
                console.out.write(as_text(event.text))
            case ModelMessage():
                self._answered = True
                console.out.end_line()
                for call in event.calls:
                    console.note(f"-> {call_of(call)}")
            case ToolResult():
                console.note(f"<- {event.name}: {result_of(event)}")
            case ToolReport() if has_ended(event):
                console.note(f"<- {event.name}: {result_of(event)}")
            case ToolUpdate():
                console.note(f".. {event.name}: {brief(to_json(event.value))}")

    def _announce_stop(self, record: RunRecord) -> None:
        if self._stops.ctrl_c and record.status == "running":
            self._pass_echo()
            self._console.note(f"Detaching {record.id}. Press Ctrl-C again to abort it.")

    def _pass_echo(self) -> None:
        """Leave the line on which a terminal has echoed "^C"."""
        self._console.err.mid_line |= self._console.err.is_terminal

    def _conclude(self, record: RunRecord) -> None:
        console, self.record = self._console, record
        if console.json:
            console.send(record)
        elif record.status == "completed" and not self._answered:
            console.out.write(as_text(record.text))
        console.out.end_line()

        if record.status == "failed":
            console.complain(f"run {record.id} failed: {record.error}")
        elif record.status == "completed" or self._reader_left():
            pass
        elif record.status != "detached":
            console.note(f"Run {record.id} is {status_of(record)}.")
        elif self._hints is None:
            console.note(f"Run {record.id} is {status_of(record)}, but its store is not on disk.")
        else:
            console.note(f"Run {record.id} is {status_of(record)}. Resume it with:")
            console.note(f"  {self._hints.resume(record)}")

    def _reader_left(self) -> bool:
        # Ctrl-C ends the rest of a pipeline too, and still deserves its command.
        return isinstance(self._console.out.fault, BrokenPipeError) and not self._stops.signalled
