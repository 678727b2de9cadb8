"""The calls that a guest makes: their attempts, and the end of those that it has left open.

An inner call is an ordinary one, with a receipt, hooks, a span and nested runs. It differs in that
nobody plans it from a model's message. The guest brings the tool each time that it makes the call.
"""

from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple, TypeAlias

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

# A guest's change to the state, which it makes in the view that it is given.
Edit: TypeAlias = Callable[[MutableMapping[str, Any]], None]


class Report(NamedTuple):
    """What a guest wants stored of a reply or a call: the data of a note, and its change."""

    data: Any
    edit: Edit | None = None


class InnerTool(NamedTuple):
    """A tool that a guest brings, and what the guest wants to keep of an attempt at it."""

    tool: Tool
    # As the call ends or is deferred, it is given the call's id, whether a hook has changed the
    # result, and what hooks have asked for. Those requests are the guest's to carry out.
    report: Callable[[str, bool, Change], Report]
    # Whether the call was deferred before the guest's own tool had been entered.
    was_held: Callable[[], bool]


class InnerAttempt(HookedAttempt):
    """An attempt that stores a note in one transaction with its outcome.

    If its tool returns `Deferred`, the call stays open with no question, as the guest asks its own.
    """

    def __init__(
        self,
        step: Step,
        call: ToolCall,
        inner: InnerTool,
        before: CallRow,
        to_note: Callable[[Step, Report], Note],
    ) -> None:
        super().__init__(step, call, inner.tool, inner.tool.bind(call.args), before)
        self._inner, self._to_note = inner, to_note
        self.note: Note | None = None

    def _end_call(self, ending: AttemptEnding, row: CallRow) -> None:
        super()._end_call(ending._replace(change=NO_CHANGE), row)
        self.run.journal.add(self._note(ending))

    def _question(self, ending: AttemptEnding) -> Event:
        self._entered_on_trio = not self._inner.was_held()
        return self._note(ending)

    def _note(self, ending: AttemptEnding) -> Note:
        try:
            report = self._inner.report(self.key, self.from_hook, ending.change)
            self.note = self._to_note(self.step, report)
        except Exception as error:  # The result is still stored.
            self.step.fail(error)
            return self.step.event(Note)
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
