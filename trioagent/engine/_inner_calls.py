"""The calls that a guest makes: their attempts, and the end of those that it has left open.

An inner call is an ordinary one, with a receipt, hooks, a span and nested runs. It differs in that
nobody plans it from a model's message. The guest brings the tool each time that it makes the call.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from ..records._calls import AttemptEnding, CallRow, outcome_of, possible_effect
from ..records._events import Event, Note
from ..records._parts import ToolCall
from ..records._state import NO_CHANGE, Change
from ..tools._tool import Tool
from ._child_runs import ChildRuns
from ._live_run import LiveRun
from ._step import Step
from ._tool_hooks import HookedAttempt


class InnerTool(NamedTuple):
    """A tool that a guest brings, and what the guest wants to keep of an attempt at it."""

    tool: Tool
    # It is asked as the call ends or is deferred, for the `data` of a note that goes with that.
    describe: Callable[[], Any]
    # Whether the call was deferred before the guest's own tool had been entered.
    was_held: Callable[[], bool]


class InnerAttempt(HookedAttempt):
    """An attempt that stores a note with its outcome, in which its hooks' changes go too.

    If its tool returns `Deferred`, the call stays open with no question, as the guest asks its own.
    """

    def __init__(self, step: Step, call: ToolCall, inner: InnerTool, before: CallRow) -> None:
        super().__init__(step, call, inner.tool, inner.tool.bind(call.args), before)
        self._inner = inner
        self.note: Note | None = None

    def _end_call(self, ending: AttemptEnding, row: CallRow) -> None:
        super()._end_call(ending._replace(change=NO_CHANGE), row)
        if ending.kind == "finished":
            self.run.journal.add(self._note(ending.change))

    def _question(self, ending: AttemptEnding) -> Event:
        self._entered_on_trio = not self._inner.was_held()
        return self._note(ending.change)

    def _note(self, change: Change) -> Note:
        self.note = self.step.event(Note, data=self._inner.describe(), **change.as_fields())
        return self.note


def end_open_calls(run: LiveRun, is_chosen: Callable[[Event], bool] = lambda _: True) -> None:
    """Queue a result for inner calls that no guest is going to make again."""
    journal, guests = run.journal, run.journal.history.guests
    for call_id, message in guests.open_calls.items():
        if call_id in run.work or not is_chosen(message):
            continue
        row = guests.open_row(journal.receipts[call_id])
        text = f"The call was given up by the code that made it. {possible_effect(row.receipt)}"
        held = journal.row.held(call_id)
        journal.add(attrs.evolve(held) if held else outcome_of(run.id, row, text, "TOOL_STOPPED"))
        journal.put_call(row._replace(phase="closed"))
        if row.receipt.attempts:
            ChildRuns(run, call_id, attempted=False).abort_unfinished()
