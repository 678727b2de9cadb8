"""Faults to plant in the runtime from outside, each with the promise that it breaks.

A mutant rewrites a few characters of one function's source, and swaps the compiled result in.
"""

import contextlib
import inspect
import textwrap
from typing import NamedTuple

from trioagent.agents import _compaction
from trioagent.engine import (
    _abort_handler,
    _attempt,
    _calls,
    _child_runs,
    _driver,
    _journal,
    _live_run,
    _resources,
    _sending,
    _toolbox,
    _workflow,
)
from trioagent.records import _calls as _receipts
from trioagent.records import _conversation, _history, _lifecycle, _questions, _rows
from trioagent.runner import _admission, _supervisor
from trioagent.stopping import _scope
from trioagent.transactions import _answers, _claims, _fence, _pasts, _stops

Attempt, Conversation = _attempt.Attempt, _conversation.Conversation
Journal, Supervisor = _journal.Journal, _supervisor.Supervisor


class Mutant(NamedTuple):
    promise: int
    name: str
    function: object
    old: str
    new: str
    # A second function with its two texts, where the runtime guards against a fault twice.
    also: tuple[object, str, str] | None = None

    @contextlib.contextmanager
    def planted(self):
        with contextlib.ExitStack() as stack:
            for rewrite in filter(None, [(self.function, self.old, self.new), self.also]):
                stack.enter_context(self._rewritten(*rewrite))
            yield

    @contextlib.contextmanager
    def _rewritten(self, function, old, new):
        function = getattr(function, "fget", function)
        source = textwrap.dedent(inspect.getsource(function))
        assert source.count(old) == 1, f"the code has changed under the mutant {self.name!r}"
        # It is compiled inside a class, so that a bare `super()` has the cell that it needs.
        source = "class Around:\n" + textwrap.indent(source.replace(old, new), "    ")
        code = compile(source, "<mutant>", "exec")
        for name in ("Around", function.__name__):
            [code] = [c for c in code.co_consts if getattr(c, "co_name", "") == name]
        original, function.__code__ = function.__code__, code
        try:
            yield
        finally:
            function.__code__ = original


# fmt: off
MUTANTS = [
    Mutant(4, "a new run sees the turn of a dead owner's Rollback", _pasts.read_past_before,
           "[row], before=row.turn)", "[row], before=row.turn)\n    past.events.extend(e for r in tx.runs(Query(*row.session, statuses=['rolled_back'])) for e in tx.events(r.id))"),
    Mutant(1, "an Abort seals only the first open call", _lifecycle.conclude,
           'key=lambda c: c.phase != "open")]', 'key=lambda c: c.phase != "open")[:1]]'),
    Mutant(1, "a resume forgets an open call", Conversation.unfinished_calls,
           "if call.id not in round.results]", "if call.id not in round.results] * (not round.results)"),
    Mutant(2, "a stop does not wait for its tools", Supervisor._unwind,
           "while run.work:", 'while "0" in run.work:'),
    Mutant(7, "the shield around the grace is dropped", Supervisor._cancel_landed,
           "shield=True", "shield=False"),
    Mutant(2, "a result that comes during a stop is thrown away", Attempt._returned,
           "if self.settled:", "if self.settled or self.run.stopping:"),
    Mutant(3, "a tool is entered without a look for a stop", Attempt._call_tool,
           "if not self.stopping:", "if True:"),
    Mutant(3, "the model is asked without a look for a stop", _sending.Sender.send,
           "step.check_may_begin_more()", "await __import__('trio').lowlevel.cancel_shielded_checkpoint()"),
    Mutant(4, "a stored Abort loses to the owner's ending", _lifecycle.conclude,
           "ending = weigh_stored_stop(row, write.ending)", 'ending, row = (weigh_stored_stop(row, write.ending), row) if row.handler else (write.ending, row._replace(status="running" if row.status == "stopping" else row.status))'),
    Mutant(4, "an Abort after the Detach is stored is ignored", _live_run.LiveRun.late_abort_is_due,
           "isinstance(reason := self.reason, Abort)", "(reason := False)"),
    Mutant(4, "the first reason stays, however weak", _scope.StopScope._adopt,
           "strength(reason) <= strength(self._reason)", "self._reason is not None"),
    Mutant(5, "partial text is shown after a resume", Conversation.add,
           "_partial = event\n", "placed.append(event)\n"),
    Mutant(5, "results take effect in the order of their arrival", _conversation.OpenRound.held_back,
           "[results[call.id] for call in self.calls if call.id in results]", "results.values()"),
    Mutant(5, "a resumed call sees its sibling's shared keys", _claims._take_over,
           'if not any(call.phase == "open" for call in tx.calls(row.id)):', "if True:"),
    Mutant(5, "a rolled-back run stays in its session", _rows.in_order,
           ' and row.status != "rolled_back"', ""),
    Mutant(6, "a later Abort does not reach the children", _stops.bring_to_rest,
           "if isinstance(row.reason, Abort):", "if False:"),
    Mutant(6, "a result leaves the call's child resumable", _fence.append,
           "if batch.ended_calls else", "if False else"),
    Mutant(6, "a plain cancel gives the tools no reason", Supervisor._cancel_landed,
           "run.scope.stop(run.plain_cancel)", "run.stop_scopes.append(s := __import__('trioagent').StopScope()); s.stop(run.plain_cancel)"),
    Mutant(4, "a run ignores the reasons of the scopes around it", Supervisor._watch_scopes,
           "scopes_in(blocks_from(self.run.scope))", "[self.run.scope]"),
    Mutant(5, "a resumed call starts a new child", _child_runs.ChildRuns.next_id,
           "[self._call_id, names,", "[self._run.journal.lease.owner, self._call_id, names,"),
    Mutant(7, "a tool's cleanups are not shielded", Attempt._run_cleanups,
           'Cleanup(self.run.settings.grace, f"a cleanup of the tool {tool}")', "trio.move_on_after(self.run.settings.grace)"),
    Mutant(7, "a stopped tool's cleanups are skipped", Attempt._run,
           "await self._run_cleanups(", "self.settled and await self._run_cleanups("),
    Mutant(7, "a toolset's close is not shielded", _resources._OpenResource.leave,
           "deadline, self._ready.is_set()", "deadline, False"),
    Mutant(7, "the abort handler is not shielded", _abort_handler._in_time,
           "Cleanup(seconds, None)", "trio.move_on_after(seconds)"),
    Mutant(8, "the fence is skipped", _fence.append,
           "row is None or row.owner != owner", "row is None"),
    Mutant(9, "readers see events before they are stored", Journal.add,
           "self.batch.events.append(event)", "self.batch.events.append(event); self.events.append(event)"),
    Mutant(9, "a result and its shared state are two transactions", Journal._write,
           "    try:\n", """    shared = Batch()
    shared.shared_changes, batch.shared_changes = batch.shared_changes, ()
    if shared.shared_changes:
        with __import__("contextlib").suppress(Exception):
            await self.keeper.write(lambda tx: append(tx, run_id, owner, shared))
    try:\n"""),
    Mutant(9, "a result and its receipt are two transactions", Journal._write,
           "    try:\n", "    if batch.calls and type((batch.events or [0])[0]).__name__ == 'ToolResult':\n        self.batch.calls, batch.calls = batch.calls, []\n    try:\n"),
    Mutant(10, "a crash leaves an entered call not_started", _receipts.without_owner,
           'status="unknown"', 'status="not_started"'),
    Mutant(10, "a receipt forgets the earlier attempts", _receipts.after_attempt,
           "return before", 'return Receipt(call_id=before.call_id, tool=before.tool, status=attempt)'),
    Mutant(10, "a tool that outlasts its grace is called cancelled", Attempt.abandon,
           '_settle_unfinished("pending")', '_settle_unfinished("cancelled")'),
    Mutant(10, "an attempt is not stored before its tool is entered", Attempt.__init__,
           'self._row_after("running")', "before"),
    Mutant(10, "replay=False is ignored after a crash", _receipts.may_have_started,
           'receipt.status != "not_started"', 'receipt.status not in ("not_started", "unknown")'),
]

COMPOSED_MUTANTS = [
    Mutant(3, "a call is made without asking", _calls._ready_or_dealt_with,
           "elif plan.asks_first:", "elif False:"),
    Mutant(3, "a no is taken for a yes", _toolbox._as_answered,
           "not answer.value", "answer.value is None"),
    Mutant(3, "one answer unblocks every call", _questions.Questions.add,
           "self._wake(holder_of_wait(wait))", "self.waiting.clear(); self.ended.update((i, EndedWait(q, _answer(q, True), 0)) for i, q in self.open.items())"),
    Mutant(2, "a deferred call is made again with its answer", _toolbox._as_answered,
           'asked.kind == "result"', "False"),
    Mutant(9, "a deferred call loses its state change", _toolbox._as_answered,
           ", change_of(asked))", ")"),
    Mutant(1, "an answer to one question of a child closes them all", _questions.Questions.add,
           "self._wake(holder_of_wait(wait))", "self._wake(holder_of_wait(wait)); self._close([wait.under])",
           also=(_questions.still_open, "if not any(", "if False and any(")),
    Mutant(2, "an answer does not reach the nested run", _admission._Admission._ends_of_waits,
           "if self._parent is not None:", "if False:",
           also=(_answers.post, "for row in rows:", "for row in [row for row in rows if not row.parent_id]:")),
    Mutant(2, "a finished step is taken again", _driver._take,
           "if step.outcome is not None:", "step.outcome = None\n    if False:"),
    Mutant(5, "a branch is shown what its siblings said before", Conversation.fork,
           "return not event.branch.startswith(siblings) or", "return True or"),
    Mutant(5, "branches share their state", Conversation.fork,
           "dict(self.state)", "self.state"),
    Mutant(5, "branches join in the order in which they began", _history.History._directly_under,
           "sorted(found, key=self._positions.__getitem__)", "found"),
    Mutant(5, "a resumed workflow chooses by today's state", _workflow._Replay._show_state,
           "stored.state_before,", "own,"),
    Mutant(5, "a resume forgets the corrections", Conversation.add,
           'case RunEnded():', 'case RunEnded(status="detached"):\n            self.placed = [m for m in self.placed if not isinstance(m, Correction)]\n        case RunEnded():'),
    Mutant(1, "a summary parts a call from its result", _compaction.possible_cut,
           "while isinstance(messages[cut], ToolResult):", "while False:"),
    Mutant(5, "a summary stands for a message that it has not seen", Conversation.add,
           "self.placed[event.replaces :]", "self.placed[event.replaces + 2 :]"),
    Mutant(3, "the cap counts the calls of one branch only", _calls.room_for_calls,
           "attempt.takes_room for", "attempt.step.branch == step.branch for"),
    Mutant(3, "a resume forgets the tokens that were used", _admission._Admission.try_once,
           "tokens_spent=sum", "tokens_spent=0 * sum"),
    Mutant(2, "a stop in a hook loses the tool's result", Attempt._settle_unfinished,
           'if self.phase == "after_hooks":', "if False:"),
]
# fmt: on
