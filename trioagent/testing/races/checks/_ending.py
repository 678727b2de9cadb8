"""Checks the end of a play: the stored runs, the kept work, the stops and the cleanups."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from .... import Detach, LeaseLost, ModelMessage, Rollback, RunEnded, RunRecord, Session
from .._facts import ROOT, Facts, ToolEntry, WholeReply, Worker, as_json, own_keys, strength
from .._promises import SEALED
from ._audit import audit_run, ids_with_effects
from ._expected import state_after

_BUDGETS = {"max_tokens", "max_seconds"}


def judge_store(facts: Facts, records: Sequence[RunRecord], session: Session) -> None:
    """Audit every run, and check the session's state against the stored changes."""
    with_effects = ids_with_effects(records)
    for record in records:
        children = [child for child in records if child.parent_id == record.id]
        events = facts.events[record.id]
        for violation in audit_run(record, events, children, record.id in with_effects):
            facts.broken(violation.promise, record.id, f"{record.agent}: {violation.text}")
    _check_state(facts, session.state)


def judge_ending(
    facts: Facts, record: RunRecord, last: Worker, *, stops_itself: bool, aborted: bool
) -> None:
    """Check that the way in which the root run ended fits what was done to it.

    `stops_itself` says whether the run is stopped even with no fault, and `aborted` whether the
    schedule has a fault that may abort it. `last` is the last worker that had the run.
    """
    # A wait, a budget and a step that fails stop tools too.
    halts = stops_itself or bool(
        facts.waits or facts.failed_steps or facts.options.keys() & _BUDGETS
    )
    _check_kept_work(facts, stops_itself=halts)
    if facts.surroundings.lease is not None and not stops_itself:
        _check_undisturbed(facts)
    _check_aborts(facts, record.status, last)
    policy = facts.options.get("plain_cancel", Detach)
    policy = policy() if isinstance(policy, type) else policy
    if record.status in SEALED and not (aborted or stops_itself or strength(policy) > 2):
        facts.broken(5, ROOT, f"nothing aborted it, and it ended {record.status}")
    _check_cleanups(facts, record)


def _check_aborts(facts: Facts, status: str, last: Worker) -> None:
    for worker, reason, step in facts.aborts:
        if isinstance(reason, Rollback):
            heeded = status == "rolled_back"
        else:
            answered = status == "completed" and facts.replied_at <= step and worker is last
            heeded = answered or status in SEALED
        if not (heeded or worker.process.impaired):
            facts.broken(4, ROOT, f"it was told {reason}, and ended {status}")


def _check_cleanups(facts: Facts, record: RunRecord) -> None:
    if facts.options.get("on_abort"):
        by_a_fault = record.reason and record.reason.message.startswith("fault ")
        wanted = record.status == "aborted" and (by_a_fault or facts.aborted_by_message)
        # Only a worker that may have failed to store the handler's end excuses a second call.
        sound = [worker for worker in facts.handler_calls if not worker.process.may_lose_work]
        if len(sound) > 1 or (wanted and not facts.handler_calls):
            facts.broken(7, ROOT, f"its abort handler ran {len(facts.handler_calls)} times")
    for entry, calls in facts.cleanups:
        if len(calls) != 1 and entry.end is not None:
            facts.broken(7, entry.run_id, f"a cleanup of {entry.tool} ran {len(calls)} times")


def _check_kept_work(facts: Facts, *, stops_itself: bool) -> None:
    """Check that a tool which returned in time to a sound worker has its result, and ran once."""
    for call_id, entries in facts.entries.items():
        for entry in entries:
            if entry.end != "returned" or entry.worker.process.may_lose_work:
                continue
            if entry.run_id not in facts.rows or _is_late(facts, entry, stops_itself):
                continue
            if entry.asks and entry.asked:
                continue
            outcome = facts.outcomes.get(call_id)
            later = entries[entries.index(entry) + 1 :]
            rerun = any(not other.worker.process.may_lose_work for other in later)
            kept = outcome and (outcome.from_hook or outcome.error_code in (None, "TOOL_ERROR"))
            if rerun or not kept:
                fate = "run again" if rerun else outcome.error_code if outcome else "left open"
                facts.broken(2, entry.run_id, f"{entry.tool} returned in time, and was {fate}")


def judge_replies(facts: Facts, undisturbed: Facts) -> None:
    """Check that a failing store has cost no whole reply, which would be paid for again."""
    if any(_unstored_replies(undisturbed)):
        return  # Its model gives replies that the runtime refuses.
    for reply in _unstored_replies(facts):
        if reply.worker.process.failed and not reply.worker.process.may_lose_work:
            facts.broken(2, reply.run_id, f"a whole reply of {reply.agent} was not stored")


def _unstored_replies(facts: Facts) -> Iterator[WholeReply]:
    for reply in facts.replies:
        if reply.run_id in facts.rows and not any(
            isinstance(event, ModelMessage)
            and (not event.interrupted or event.finish is not None)
            and (event.branch, event.reply_to) == (reply.branch, reply.reply_to)
            for event in facts.events[reply.run_id]
        ):
            yield reply


def _check_undisturbed(facts: Facts) -> None:
    """Check that a clock step, or a freeze in which nothing happened, has cost no run anything."""
    for run_id, row in facts.rows.items():
        reasons = [event.reason for event in facts.events[run_id] if isinstance(event, RunEnded)]
        lost = any(isinstance(reason, LeaseLost) for reason in reasons)
        if lost and not any(process.impaired for process in facts.processes):
            facts.broken(5, run_id, f"{row.agent} lost its lease, though nobody had taken it")
        # The runtime cannot tell to better than one renewal when in a gap the step came.
        if row.seconds > facts.clock() + facts.slack + facts.clock_steps * row.lease / 2:
            facts.broken(5, run_id, f"{row.agent} counts a step of the clock as running time")


def _is_late(facts: Facts, entry: ToolEntry, stops_itself: bool) -> bool:
    # Where the kit cannot know when the call was stopped, it may have been as it began.
    unknown = entry.may_be_halted or stops_itself
    stopped = min(entry.worker.stopped_at, entry.began if unknown else math.inf)
    return entry.ended + facts.slack >= stopped + min(facts.grace, entry.grace)


def _check_state(facts: Facts, state: dict[str, Any]) -> None:
    """Check that the session's own keys are its stored changes, applied in call order."""
    gone = facts.rows[ROOT].status == "rolled_back"
    found, due = own_keys(state), own_keys({} if gone else state_after(facts.events[ROOT]))
    if as_json(found) != as_json(due):
        facts.broken(5, ROOT, f"the state is {found}, and its changes make {due}")
