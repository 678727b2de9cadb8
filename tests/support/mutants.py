"""Faults to plant in the runtime from outside, each with the promise that it breaks.

A mutant rewrites a few characters of one function's source, and swaps the compiled result in.
"""

import contextlib
import inspect
import textwrap
from typing import NamedTuple

from trioagent.agents import (
    _asking,
    _attempt,
    _calls,
    _compaction,
    _plans,
    _resources,
    _steps,
    _workflow,
)
from trioagent.records import _history, _lane, _questions, _receipts, _status, _writes
from trioagent.runner import (
    _aborts,
    _admission,
    _append,
    _claims,
    _endings,
    _journal,
    _nesting,
    _supervisor,
)
from trioagent.stopping import _scope
from trioagent.tools import _cleanups

Attempt, Lane, Supervisor = _attempt.Attempt, _lane.Lane, _supervisor.Supervisor


class Mutant(NamedTuple):
    promise: int
    name: str
    function: object
    old: str
    new: str

    @contextlib.contextmanager
    def planted(self):
        function = getattr(self.function, "fget", self.function)
        source = textwrap.dedent(inspect.getsource(function))
        assert source.count(self.old) == 1, f"the code has changed under the mutant {self.name!r}"
        module = compile(source.replace(self.old, self.new), "<mutant>", "exec")
        [code] = [c for c in module.co_consts if getattr(c, "co_name", "") == function.__name__]
        original, function.__code__ = function.__code__, code
        try:
            yield
        finally:
            function.__code__ = original


# fmt: off
MUTANTS = [
    Mutant(1, "an Abort seals only the first open call", _writes.conclude,
           'key=lambda c: c.phase != "open")]', 'key=lambda c: c.phase != "open")[:1]]'),
    Mutant(1, "a resume forgets an open call", Lane.unfinished_calls,
           "if call.id not in self._results]", "if call.id not in self._results] * (not self._results)"),
    Mutant(2, "a stop does not wait for its tools", Supervisor._unwind,
           "while self._driving or stage.attempts:", "while self._driving:"),
    Mutant(7, "the shield around the grace is dropped", Supervisor._stop_landed,
           "shield=True", "shield=False"),
    Mutant(2, "a result that comes during a stop is thrown away", Attempt._returned,
           "if self.closed:", "if self.closed or self.host.stopping:"),
    Mutant(3, "a tool is entered without a look for a stop", Attempt._attempt,
           "if not self._stopped():", "if True:"),
    Mutant(3, "the model is asked without a look for a stop", _asking._generate,
           "place.check()", "await __import__('trio').lowlevel.cancel_shielded_checkpoint()"),
    Mutant(4, "a stored Abort loses to the owner's ending", _writes.conclude,
           'stronger(row.reason, own) if row.status == "stopping" else stronger(own, row.reason)', "own or (row.handler and row.reason)"),
    Mutant(4, "an Abort after the Detach is stored is ignored", Supervisor.abort_due,
           "isinstance(reason, Abort)", "False"),
    Mutant(4, "the first reason stays, however weak", _scope.StopScope._adopt,
           "strength(reason) <= strength(self._reason)", "self._reason is not None"),
    Mutant(5, "partial text is shown after a resume", Lane.add,
           "_partial = event\n", "_messages.append(event)\n"),
    Mutant(5, "results take effect in the order of their arrival", Lane._held_back,
           "(results[call.id] for call in self._calls if call.id in results)", "results.values()"),
    Mutant(5, "a resumed call sees its sibling's shared keys", _claims._take_over,
           'if not any(call.phase == "open" for call in tx.calls(row.id)):', "if True:"),
    Mutant(5, "a rolled-back run stays in its session", _status.in_order,
           ' and row.status != "rolled_back"', ""),
    Mutant(6, "a later Abort does not reach the children", _endings.finish,
           "if isinstance(row.reason, Abort):", "if False:"),
    Mutant(6, "a result leaves the call's child resumable", _append.append,
           "if batch.sweep else", "if False else"),
    Mutant(6, "a plain cancel gives the tools no reason", Supervisor._stop_landed,
           "self.scope.stop(self.worker.settings.plain_cancel)", "self._scopes.append(s := StopScope()); s.stop(self.worker.settings.plain_cancel)"),
    Mutant(4, "a run ignores the reasons of the scopes around it", Supervisor._watch_scopes,
           "scopes_in(blocks_from(self.scope))", "[self.scope]"),
    Mutant(5, "a resumed call starts a new child", _nesting.Parent.child_id,
           "[self.call_id, names,", "[self.run.lease.owner, self.call_id, names,"),
    Mutant(7, "a tool's cleanups are not shielded", _cleanups.Cleanups.run,
           'Cleanup(seconds, f"a cleanup of the tool {tool}")', "__import__('trio').move_on_after(seconds)"),
    Mutant(7, "a stopped tool's cleanups are skipped", Attempt._run,
           "await self._cleanups.run(", "self.closed and await self._cleanups.run("),
    Mutant(7, "a toolset's close is not shielded", _resources._Shared.leave,
           "deadline, self._ready.is_set()", "deadline, False"),
    Mutant(7, "the abort handler is not shielded", _aborts.run_handler,
           "Cleanup(seconds, None)", "trio.move_on_after(seconds)"),
    Mutant(8, "the fence is skipped", _append.append,
           "row is None or row.owner != owner", "row is None"),
    Mutant(9, "readers see events before they are stored", _journal.Journal.add,
           "self._batch().events.append(event)", "self._batch().events.append(event); self.feed.events.append(event)"),
    Mutant(9, "a result and its shared state are two transactions", _journal.Journal._write,
           "    try:\n", """    shared = Batch()
    shared.shared, batch.shared = batch.shared, ()
    if shared.shared:
        with __import__("contextlib").suppress(Exception):
            await self._link.write(lambda tx: append(tx, run_id, owner, shared))
    try:\n"""),
    Mutant(9, "a result and its receipt are two transactions", _journal.Journal._write,
           "    try:\n", "    if batch.calls and type((batch.events or [0])[0]).__name__ == 'ToolResult':\n        self._batch().calls, batch.calls = batch.calls, []\n    try:\n"),
    Mutant(10, "a crash leaves an entered call not_started", _receipts.without_owner,
           'status="unknown"', 'status="not_started"'),
    Mutant(10, "a receipt forgets the earlier attempts", _receipts.after_attempt,
           "return before", 'return Receipt(call_id=before.call_id, tool=before.tool, status=attempt)'),
    Mutant(10, "a tool that outlasts its grace is called cancelled", Attempt.abandon,
           '_close_unfinished("pending")', '_close_unfinished("cancelled")'),
    Mutant(10, "an attempt is not stored before its tool is entered", Attempt.__init__,
           'self._after_this("running")', "self._before"),
    Mutant(10, "replay=False is ignored after a crash", _receipts.may_have_started,
           'receipt.status != "not_started"', 'receipt.status not in ("not_started", "unknown")'),
]

COMPOSED_MUTANTS = [
    Mutant(3, "a call is made without asking", _calls._sort_out,
           "isinstance(plan, Bound) and plan.asks", "False"),
    Mutant(3, "a no is taken for a yes", _plans.plan_stored,
           "not answer.value", "answer.value is None"),
    Mutant(3, "one answer unblocks every call", Lane.add,
           "self.blocked.discard(self.questions[event.call_id].under or event.call_id)", "self.blocked.clear()"),
    Mutant(2, "a deferred call is made again with its answer", _plans.plan_stored,
           'question.kind == "result"', "False"),
    Mutant(9, "a deferred call loses its state change", _plans.plan_stored,
           "Settled(answer.value, None, change_of(question))", "Settled(answer.value, None)"),
    Mutant(1, "an answer to one question of a child closes them all", _questions.still_open,
           "event.call_id not in (q.call_id, q.under)", "not q.under and event.call_id != q.call_id"),
    Mutant(2, "an answer does not reach the nested run", _admission._Admission._answers,
           "if parent else []", "if False else []"),
    Mutant(2, "a finished step is taken again", _steps._take,
           "step is not None and step.ended is not None", "False"),
    Mutant(5, "a branch is shown what its siblings said before", Lane.fork,
           "if not event.branch.startswith(siblings) or", "if True or"),
    Mutant(5, "branches share their state", Lane.fork,
           "dict(self.state)", "self.state"),
    Mutant(5, "branches join in the order in which they began", _history.History._inner,
           "sorted(found, key=self._places.__getitem__)", "found"),
    Mutant(5, "a resumed workflow chooses by today's state", _workflow._Flow._look,
           "step.state_before,", "own,"),
    Mutant(5, "a resume forgets the corrections", Lane.add,
           'case RunEnded(status="failed"):', 'case RunEnded(status="detached"):\n            self._messages = [m for m in self._messages if not isinstance(m, Correction)]\n        case RunEnded(status="failed"):'),
    Mutant(1, "a summary parts a call from its result", _compaction.cut_of,
           "while isinstance(messages[cut], ToolResult):", "while False:"),
    Mutant(5, "a summary stands for a message that it has not seen", Lane.add,
           "self._messages[event.replaces :]", "self._messages[event.replaces + 2 :]"),
    Mutant(3, "the cap counts the calls of one branch only", _calls._room,
           "not attempt.background for", "attempt.branch == place.branch for"),
    Mutant(3, "a resume forgets the tokens that were used", _admission._Admission.attempt,
           "budget.spent = spent", "budget.spent = 0"),
    Mutant(2, "a stop in a hook loses the tool's result", Attempt._close_unfinished,
           "if self._invocation.in_after_hook:", "if False:"),
]
# fmt: on
