"""Holding each commit, and the end of a schedule, against what tools and models really did."""

import math
from collections.abc import Sequence
from typing import Any

from .. import Detach, Event, ModelMessage, Receipt, RunEnded, ToolReport, ToolResult, UserMessage
from ._audit import OVER, SEALED
from ._disk import Commit, Process
from ._facts import ROOT, Entry, Facts, without_ids
from ._witness import as_json

# A stop disarms a timeout, and the tool may then still finish within the grace.
_TIMING = ("CALL_INTERRUPTED", "TOOL_TIMEOUT")
_NOT_OWN = ("temp:", "app:", "user:", "_adk_long_running_tool_cancellations")


def judge_commit(facts: Facts, everyone: list[Process], writer: Process, commit: Commit) -> None:
    if facts.verbose and (told := _describe(facts, commit)):
        facts.note(f"worker {writer.number} stores {told}")
    for event in commit.events:
        _check_writer(facts, everyone, writer, event)
        facts.events[event.run_id].append(event)
    for row in commit.rows:
        before = facts.rows.get(row.id)
        if before is not None and before.status in SEALED and row.status not in SEALED:
            facts.broken(4, row.id, f"{row.agent} went from {before.status} to {row.status}")
        facts.rows[row.id] = row
        facts.makers.setdefault(row.id, writer)
        if writer.owns(row):
            facts.owners[row.id] = writer

    receipts = {receipt.call_id: receipt for _, receipt in commit.receipts}
    for event in commit.events:
        if isinstance(event, ModelMessage):
            facts.background.update(call.id for call in event.calls if call.kind == "background")
        elif (isinstance(event, ToolResult) and event.call_id not in facts.background) or (
            isinstance(event, ToolReport) and event.status != "running"
        ):
            facts.outcomes.setdefault(event.call_id, event)
            _check_outcome(facts, writer, commit, event, receipts.get(event.call_id))
    for run_id, receipt in commit.receipts:
        _check_receipt(facts, everyone, run_id, receipt)


def _check_writer(facts: Facts, everyone: list[Process], writer: Process, event: Event) -> None:
    row = facts.rows.get(event.run_id)
    if row is None or writer.owns(row):
        return
    # Anyone may end a run that has lost its owner. Only an owner may go on with one.
    ends = isinstance(event, RunEnded) or getattr(event, "error_code", "") == "INVOCATION_ABORTED"
    if not ends or any(other.owns(row) and not other.impaired for other in everyone):
        facts.broken(
            8, row.id, f"worker {writer.number} wrote to {row.agent}, and is not its owner"
        )


def _check_outcome(
    facts: Facts,
    writer: Process,
    commit: Commit,
    outcome: ToolResult | ToolReport,
    receipt: Receipt | None,
) -> None:
    run_id, name = outcome.run_id, outcome.name
    if receipt is None or receipt.status == "running":
        facts.broken(9, run_id, f"the result of {name} was stored without its receipt")
    children = [row for row in facts.rows.values() if row.parent_call_id == outcome.call_id]
    for child in children:
        if child.status not in (*OVER, "stopping"):
            facts.broken(6, run_id, f"{name} has its result, and its child is {child.status}")
    if outcome.error_code is not None:
        return
    entries = [e for e in facts.entries[outcome.call_id] if e.worker.process is writer]
    if not entries or entries[-1].end != "returned":
        facts.broken(10, run_id, f"{name} has a result that it never returned")
        return
    entry = entries[-1]
    _check_children(facts, entry, children)
    if entry.value is not None and entry.value != as_json(outcome.value):
        facts.broken(2, run_id, f"{name} returned {entry.value}, and {outcome.value!r} is stored")
    for key in entry.state_before.keys() | entry.state_after.keys():
        if key.startswith("temp:") or entry.state_before.get(key) == entry.state_after.get(key):
            continue
        lost = key not in outcome.state_delta and key not in outcome.removed_keys
        if key.startswith(("app:", "user:")) and key not in commit.shared_keys:
            lost = lost or not _changed_by_a_later_call(facts, outcome, key)
        if lost:
            facts.broken(
                9, run_id, f"the result of {name} was stored without its change to {key!r}"
            )


def _check_children(facts: Facts, entry: Entry, children: list[Any]) -> None:
    """A real result does not stand on a child that was cut off, or that was begun afresh."""

    def identity(child: Any) -> object:
        first: Any = facts.events[child.id][0]
        return child.agent, child.user, first.parts, first.state_delta

    told, process = entry.worker.reason, entry.worker.process
    fresh = [identity(child) for child in children if facts.makers[child.id] is process]
    for child in children:
        reasons = [event.reason for event in facts.events[child.id] if isinstance(event, RunEnded)]
        if None in reasons or not reasons:  # It has completed or failed, or is still stopping.
            continue
        if isinstance(told, Detach) and told.message and told in reasons:
            facts.broken(6, entry.run_id, f"{entry.tool} returned, with its child cut off")
        left = isinstance(reasons[0], Detach) and facts.owners.get(child.id) is not process
        if left and identity(child) in fresh:
            facts.broken(5, entry.run_id, f"{entry.tool} began {child.agent} afresh on a resume")


def _changed_by_a_later_call(facts: Facts, outcome: ToolResult | ToolReport, key: str) -> bool:
    """A later call of the same message that has set a shared key keeps it."""
    for event in facts.events[outcome.run_id]:
        ids = [call.id for call in event.calls] if isinstance(event, ModelMessage) else []
        if outcome.call_id in ids:
            later = ids[ids.index(outcome.call_id) + 1 :]
            results = [e for e in facts.events[outcome.run_id] if isinstance(e, ToolResult)]
            changes = [(*e.state_delta, *e.removed_keys) for e in results if e.call_id in later]
            return any(key in keys for keys in changes)
    return False


def _check_receipt(facts: Facts, everyone: list[Process], run_id: str, receipt: Receipt) -> None:
    entries, status = facts.entries[receipt.call_id], receipt.status
    trouble = any(process.impaired for process in everyone)
    true = {
        "not_started": not entries,
        "completed": any(entry.end in ("returned", "raised") for entry in entries),
        "cancelled": bool(entries) and all(entry.end is not None for entry in entries),
        "pending": bool(entries),
        "unknown": trouble,
    }.get(status, True)
    counted = receipt.attempts >= len(entries) and (
        trouble or status == "running" or receipt.attempts == len(entries)
    )
    if not (true and counted):
        ends = ", ".join(entry.end or "still running" for entry in entries) or "never entered"
        text = f"{receipt.tool} is {status} after {receipt.attempts} attempts, and was: {ends}"
        facts.broken(10, run_id, text)


def judge_kept_work(facts: Facts, grace: float, slack: float, *, stops_itself: bool) -> None:
    """A tool that returned in time to a worker in good order has its result, and ran no more."""
    for call_id, entries in facts.entries.items():
        for entry in entries:
            if entry.end != "returned" or entry.worker.process.impaired:
                continue
            if entry.run_id not in facts.rows or _is_late(entry, grace, slack, stops_itself):
                continue
            outcome = facts.outcomes.get(call_id)
            rerun = any(not e.worker.process.impaired for e in entries[entries.index(entry) + 1 :])
            if rerun or outcome is None or outcome.error_code not in (None, "TOOL_ERROR"):
                fate = "run again" if rerun else outcome.error_code if outcome else "left open"
                facts.broken(2, entry.run_id, f"{entry.tool} returned in time, and was {fate}")


def _is_late(entry: Entry, grace: float, slack: float, stops_itself: bool) -> bool:
    # Where the kit cannot know when the call was stopped, it may have been as it began.
    unknown = entry.may_be_halted or stops_itself
    stopped = min(entry.worker.asked_at, entry.began if unknown else math.inf)
    return entry.ended + slack >= stopped + min(grace, entry.grace)


def judge_state(facts: Facts, run_id: str, state: dict[str, Any]) -> None:
    """The session's own keys are its changes, applied in call order."""
    expected: dict[str, Any] = {}
    if facts.rows[run_id].status != "rolled_back":
        for event in _in_effect_order(facts.events[run_id]):
            expected.update(event.state_delta)
            for key in event.removed_keys:
                expected.pop(key, None)
    found, due = (
        {k: v for k, v in s.items() if not k.startswith(_NOT_OWN)} for s in (state, expected)
    )
    if as_json(found) != as_json(due):
        facts.broken(5, run_id, f"the state is {found}, and its changes make {due}")


def outcome_of(facts: Facts, state: dict[str, Any]) -> list[str] | None:
    """Return all that a Detach must not change, or None if the promise makes an exception."""
    entries = [entry for each in facts.entries.values() for entry in each]
    if (
        facts.background
        or any(
            key.startswith("temp:") for e in entries for key in (*e.state_before, *e.state_after)
        )
        or any(outcome.error_code in _TIMING for outcome in facts.outcomes.values())
    ):
        return None
    lines = [
        f"the result of {event.name} is {event.error_code or as_json(event.value)}"
        for event in _in_effect_order(facts.events[ROOT])
        if isinstance(event, ToolResult)
    ]
    return [without_ids(line) for line in (*lines, f"the state is {as_json(state)}")]


def _in_effect_order(events: Sequence[Event]) -> list[Any]:
    results = {event.call_id: event for event in events if isinstance(event, ToolResult)}
    ordered: list[Any] = []
    for event in events:
        if isinstance(event, ModelMessage):
            ordered += [results[call.id] for call in event.calls if call.id in results]
        elif isinstance(event, UserMessage | ToolReport | RunEnded):
            ordered.append(event)
    return ordered


def _describe(facts: Facts, commit: Commit) -> str:
    parts = []
    for event in commit.events:
        match event:
            case UserMessage():
                parts.append("the user's message")
            case ModelMessage(calls=()):
                parts.append(
                    f"{'partial text' if event.interrupted else 'the answer'} {event.text!r:.50}"
                )
            case ModelMessage():
                parts.append(f"a call to {' and '.join(call.name for call in event.calls)}")
            case ToolResult():
                parts.append(
                    f"the result of {event.name}: {event.error_code or repr(event.value):.50}"
                )
            case ToolReport():
                parts.append(f"a report of {event.name}")
    receipts = {
        r.call_id: r for _, r in commit.receipts if r.status not in ("running", "completed")
    }
    parts += [f"{receipt.tool} as {receipt.status}" for receipt in receipts.values()]
    statuses = {row.id: row.status for row in facts.rows.values()}
    for row in commit.rows:
        if statuses.get(row.id) != row.status:
            statuses[row.id] = row.status
            parts.append(f"{row.agent} as {row.status}")
    return "; ".join(parts)
