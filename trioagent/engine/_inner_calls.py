"""The calls that a guest makes: their attempts, and the end of those that it has left open.

An inner call is an ordinary one, with a receipt, hooks, a span and nested runs. It differs in that
nobody plans it from a model's message. The guest brings the tool each time that it makes the call.
"""

from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple, TypeAlias

import attrs

from ..records._calls import AttemptEnding, CallRow, outcome_of, possible_effect
from ..records._events import Event, Note, host_of
from ..records._history import outer_branch
from ..records._parts import ToolCall
from ..records._state import NO_CHANGE, Change
from ..stopping._reasons import Abort, StopReason
from ..tools._tool import Tool
from ._child_runs import abort_earlier_children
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
    # This is called as the call ends or is deferred. It gets the call's id, whether a hook has
    # changed the result, and the change that hooks have asked for, which the guest is to carry out.
    report: Callable[[str, bool, Change], Report]
    # Says whether the guest has kept its own tool from being entered, because it lacked a yes.
    was_held: Callable[[], bool]
    # Whether the guest goes on while it runs, so that it does not count for `max_parallel_calls`.
    is_background: bool = False
    # A guest that never makes a call twice sets this. A call that it cancels then ends for good,
    # with the words that this function gives.
    why_cancelled: Callable[[], str] | None = None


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

    @property
    def takes_room(self) -> bool:
        return super().takes_room and not self._inner.is_background

    def cut_off(self, reason: StopReason) -> None:
        """Stop it because the code that made the call has been cancelled."""
        if self._inner.why_cancelled is not None:
            self.halt("TOOL_STOPPED", self._inner.why_cancelled())
        elif isinstance(reason, Abort):
            self.halt("TOOL_STOPPED", reason.message or "The code that made the call was stopped")
        else:
            self.put_off(reason)

    def _end_call(self, ending: AttemptEnding, row: CallRow) -> None:
        stored = ending._replace(change=NO_CHANGE)
        if self._inner.was_held() and not self.from_hook:
            stored = AttemptEnding(stored.kind, "The user declined this call.", "DECLINED")
        super()._end_call(stored, row)
        self.run.journal.add(self._note(ending))

    def _question(self, ending: AttemptEnding) -> Event:
        return self._note(ending)

    def _may_have_entered(self) -> bool:
        return super()._may_have_entered() and not self._inner.was_held()

    def _note(self, ending: AttemptEnding) -> Note:
        try:
            report = self._inner.report(self.key, self.from_hook, ending.change)
            self.note = self._to_note(self.step, report)
        except Exception as error:  # The result is still stored.
            self.step.fail(error)
            return self.step.event(Note)
        return self.note


def end_guests(run: LiveRun, is_over: Callable[[str], bool]) -> None:
    """Queue an end for the calls and the replies that guests have left open in some branches."""
    journal, guests = run.journal, run.journal.history.guests
    journal.drop_replies(lambda branch: host_of(branch) is not None and is_over(branch))
    for call_id, message in guests.open_calls.items():
        if call_id in run.work or not is_over(message.branch):
            continue
        row = guests.open_row(journal.receipts[call_id])
        text = f"The call was given up by the code that made it. {possible_effect(row.receipt)}"
        held = journal.row.held(call_id)
        journal.add(attrs.evolve(held) if held else outcome_of(run.id, row, text, "TOOL_STOPPED"))
        journal.put_call(row._replace(phase="closed"))
        abort_earlier_children(run, row.receipt)


def end_guests_of_ended_calls(step: Step) -> None:
    """End what is left of the guests of a step's calls that have ended, in whatever way."""
    unfinished = {call.id for call in step.conversation.unfinished_calls}

    def is_over(branch: str) -> bool:
        return outer_branch(branch) == step.branch and host_of(branch) not in unfinished

    end_guests(step.run, is_over)
