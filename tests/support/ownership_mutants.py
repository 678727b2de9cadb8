"""Faults to plant in what lets a living owner keep its work, each with the fault that shows it."""
# ruff: noqa: E501

from tests.support.mutants import Mutant
from trioagent.engine import _freezes, _journal, _kept_writes, _lease_keeper
from trioagent.stores import _disruptions
from trioagent.transactions import _fence, _lookups

Journal, Keeper = _journal.Journal, _lease_keeper.LeaseKeeper

# fmt: off
OWNERSHIP_MUTANTS = [
    ("write", Mutant(7, "a failed write is dropped", Journal.let_go,
           "isinstance(self.failure, StoreError)", "False")),
    ("write", Mutant(2, "a kept reply is dropped", _kept_writes.KeptRun._store_next,
           "batch.ask_for_turn = None", "batch.events = [e for e in batch.events if type(e).__name__ != 'ModelMessage' or e.calls]")),
    ("write", Mutant(5, "a kept reply is also stored as cut off", Journal.cut_replies,
           "(*self._unstored, self.batch)", "[self.batch]")),
    ("outage", Mutant(2, "a kept result is dropped", _kept_writes.KeptRun._store_next,
           "batch.ask_for_turn = None", "if any(type(e).__name__ == 'ToolResult' for e in batch.events): batch.events, batch.calls = [], [c._replace(phase='open') for c in batch.calls]")),
    ("outage", Mutant(7, "kept writes are tried only once", _kept_writes.KeptWrites._store_all,
           "while self._trees:", "if self._trees:")),
    ("outage", Mutant(1, "a write whose answer was lost is stored again", _fence.append_kept,
           "row.last_seq == before.last_seq", "True")),
    ("outage", Mutant(8, "an outage counts against a lease", _disruptions.Disruptions.asked,
           "min(self._unserved_since[write], self._now())", "self._now()")),
    ("outage", Mutant(8, "a new process does not wait for a silent owner", Keeper.wait_for_silent_owner,
           "trio.sleep(seconds)", "trio.sleep(0)")),
    ("freeze", Mutant(3, "a freeze is not noticed", _freezes.FreezeWatch._look,
           "self._on_waking(gap)", "pass")),
    ("freeze", Mutant(3, "the store's answer after a freeze is ignored", Keeper._woke,
           "self._renewed(leases, began, stops)", "pass")),
    ("freeze", Mutant(3, "a claim from before a freeze is trusted", _freezes.FreezeWatch.repeat,
           "= gap", "= 0.0")),
    ("freeze", Mutant(5, "a freeze stops the runs that nobody has taken", Keeper._woke,
           "self._renewed(leases, began, stops)", "self._stop_lapsed(gap)")),
    ("clock", Mutant(8, "a step forward is not noticed", _disruptions.Disruptions.clock_read,
           "least - most_before", "0")),
    ("clock", Mutant(8, "a step back is not noticed", _disruptions.Disruptions.clock_read,
           "least_before - most", "0")),
    ("clock", Mutant(8, "a disruption extends no lease", _lookups.is_owned,
           " or was_disrupted(tx, row.lease)", "")),
    ("clock", Mutant(8, "an owner does not renew when it sees a step", Keeper._look_for_stops,
           "self._renew_at = trio.current_time()", "pass")),
    ("clock", Mutant(5, "a step counts as running time", _fence._heard_from,
           "interval + tx.steady_for(interval)", "ran")),
]
# fmt: on
