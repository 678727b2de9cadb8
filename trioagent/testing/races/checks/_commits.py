"""Adds each commit to the facts, and checks it against what tools and models really did.

This runs inside the transaction, so the facts never lag behind the store.
"""

import functools
from typing import Any

from .... import (
    AgentEnded,
    Answer,
    Decline,
    Detach,
    Event,
    ModelMessage,
    Question,
    Receipt,
    Resting,
    RunEnded,
    TimeUp,
    ToolReport,
    ToolResult,
)
from .._facts import ROOT, Facts, ToolEntry, as_json
from .._promises import OVER, SEALED
from .._store import Commit, ProcessStore
from .._timeline import describe
from ._audit import check_questions
from ._effects import check_effect_row
from ._undos import check_all_tried
from ._waits import check_accepted, check_wait_event


def new_process(facts: Facts) -> ProcessStore:
    """Return a process whose commits are judged."""
    return ProcessStore(
        facts.processes, facts.surroundings, facts.clock, functools.partial(_judge_commit, facts)
    )


def _judge_commit(facts: Facts, writer: ProcessStore, commit: Commit) -> None:
    if facts.verbose and (told := describe(facts, commit)):
        facts.note(f"worker {writer.number} stores {told}")
    if commit.rows or commit.effects:
        facts.commits, writer.has_written = facts.commits + 1, True
        facts.tell_of_change()
    for event in commit.events:
        facts.all_broken(event.run_id, check_wait_event(facts, event))
        _check_writer(facts, writer, commit, event)
        if isinstance(event, ModelMessage) and event.interrupted:
            _check_partial(facts, event)
        facts.events[event.run_id].append(event)
    for row in commit.rows:
        before = facts.rows.get(row.id)
        if before is not None and before.status in SEALED and row.status not in SEALED:
            facts.broken(4, row.id, f"{row.agent} went from {before.status} to {row.status}")
        facts.rows[row.id] = row
        facts.creators.setdefault(row.id, writer)
        if writer.owns(row):
            facts.owners[row.id] = writer
            writer.has_taken_it_back |= writer.was_displaced and row.id == ROOT
        for answer in row.answers:
            facts.all_broken(row.id, check_accepted(facts, answer))
    # A step's end is held back for its undos, and an Abort may keep it from ever being an event.
    for end in (*commit.events, *(held for row in commit.rows for held in row.held_back)):
        if isinstance(end, AgentEnded) and end.error is not None:
            facts.failed_steps.add((end.run_id, end.path))
    for effect in commit.effects:
        _note_effect(facts, effect)
    for app, user, change in commit.shared_changes:
        for key, value in change.delta.items():
            facts.shared[app, user if key.startswith("user:") else None][key] = value
        for key in change.removed:
            facts.shared[app, user if key.startswith("user:") else None].pop(key, None)

    for row in {row.id: row for row in commit.rows}.values():
        if row.status in ("waiting", "detached", "failed"):
            events = facts.events[row.id]
            for promise, text in check_questions(row.status, row.questions, events, is_row=True):
                facts.broken(promise, row.id, f"{row.agent}: {text}")

    receipts = {receipt.call_id: receipt for _, receipt in commit.receipts}
    for event in commit.events:
        if event.branch and commit.shared_keys:
            facts.branches_share_keys = True
        if isinstance(event, ModelMessage):
            facts.messages.update((call.id, event) for call in event.calls)
            facts.background.update(call.id for call in event.calls if call.kind == "background")
        elif isinstance(event, Question | Answer):
            _note_question(facts, event)
        elif (isinstance(event, ToolResult) and event.call_id not in facts.background) or (
            isinstance(event, ToolReport) and event.status != "running"
        ):
            facts.outcomes.setdefault(event.call_id, event)
            _check_outcome(facts, writer, commit, event, receipts.get(event.call_id))
    for run_id, receipt in commit.receipts:
        _check_receipt(facts, run_id, receipt)


def _note_effect(facts: Facts, effect: Any) -> None:
    before = facts.effect_rows.get(effect.key)
    facts.all_broken(effect.run_id, check_effect_row(facts, before, effect))
    if before is not None and not before.attempts:  # It was taken back, and only starts now.
        del facts.effect_rows[effect.key]
    facts.effect_rows[effect.key] = effect
    if effect.status == "undo_due":
        facts.due_since.setdefault(effect.key, facts.commits)


def _check_partial(facts: Facts, partial: ModelMessage) -> None:
    """Check that a reply which is stored as cut off has not been stored whole too."""
    for event in facts.events[partial.run_id][partial.reply_to :]:
        if (
            isinstance(event, ModelMessage)
            and not event.interrupted
            and event.branch == partial.branch
        ):
            facts.broken(
                5, event.run_id, f"a reply of {event.author} was stored whole, and cut off"
            )


def _note_question(facts: Facts, event: Question | Answer) -> None:
    """Note a question or an answer. A nested run's is also stored in each run above it."""
    message = facts.messages.get(event.call_id)
    # Only the questions that stand in a call's way count as its own. Its tool awaits the others.
    is_own = message is not None and message.run_id == event.run_id and event.id == event.call_id
    if isinstance(event, Answer):
        given = facts.answers_given.get((event.id, event.attempt), event.value)
        is_lost_no = isinstance(given, Decline) and event.declined is None
        is_sealed = isinstance(event.value, dict) and event.value.keys() == {"sealed"}
        if is_lost_no or not (is_sealed or as_json(given) in (None, as_json(event.value))):
            facts.broken(
                5, event.run_id, f"the answer was {given!r}, and {event.value!r} is stored"
            )
        if is_own:
            facts.answers[event.call_id].append(event.value)
    elif is_own:
        facts.questions[event.call_id].append(event)
        for entry in facts.entries[event.call_id][-1:]:
            entry.asked = True
    if isinstance(event, Question) and (event.id, event.attempt) in facts.answers_stored:
        facts.broken(2, event.run_id, f"{event.tool} asks what has been answered")
    if isinstance(event, Answer):
        facts.answers_stored.add((event.id, event.attempt))


def _check_writer(facts: Facts, writer: ProcessStore, commit: Commit, event: Event) -> None:
    row = facts.rows.get(event.run_id)
    if row is None or writer.owns(row):
        return
    # Anyone may end a run that has lost its owner. Only an owner may go on with one.
    ends = isinstance(event, RunEnded) or getattr(event, "error_code", "") == "INVOCATION_ABORTED"
    # A call whose error was held back for its undos keeps that error when an Abort seals it.
    ends |= isinstance(event, ToolResult | ToolReport) and row.held(event.call_id) is not None
    claims = isinstance(event, Answer | TimeUp) and any(
        r.id == row.id and writer.owns(r) for r in commit.rows
    )
    if not (ends or claims) or any(other.holds(row) for other in facts.processes):
        text = f"worker {writer.number} wrote to {row.agent}, and is not its owner"
        facts.broken(13 if isinstance(event, TimeUp) else 8, row.id, text)


def _check_outcome(
    facts: Facts,
    writer: ProcessStore,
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
        if facts.rows[run_id].status not in SEALED and outcome.error_code != "INVOCATION_ABORTED":
            what = f"the error of {name} was stored"
            facts.all_broken(run_id, check_all_tried(facts, what, run_id, outcome.call_id))
        return
    questions, answers = facts.questions[outcome.call_id], facts.answers[outcome.call_id]
    deferred = bool(questions) and questions[-1].kind == "result"
    if deferred and as_json(answers[len(questions) - 1 :]) != as_json([outcome.value]):
        facts.broken(2, run_id, f"{name} has the result {outcome.value!r}, which is not its answer")
    entries = [
        entry
        for entry in facts.entries[outcome.call_id]
        if (
            entry.asked
            if deferred and not entry.is_inner
            else entry.worker.process is writer and not entry.asks
        )
    ]
    if not entries or entries[-1].end != "returned":
        if not (outcome.from_hook or deferred):
            facts.broken(10, run_id, f"{name} has a result that it never returned")
        return
    entry = entries[-1]
    _check_children(facts, entry, children)
    if entry.value not in (None, as_json(outcome.value)) and not outcome.from_hook:
        facts.broken(2, run_id, f"{name} returned {entry.value}, and {outcome.value!r} is stored")
    for key in () if entry.is_inner else entry.state_before.keys() | entry.state_after.keys():
        if key.startswith("temp:") or entry.state_before.get(key) == entry.state_after.get(key):
            continue
        lost = key not in outcome.state_delta and key not in outcome.removed_keys
        if key.startswith(("app:", "user:")) and key not in commit.shared_keys:
            lost = lost or not _changed_by_a_later_call(facts, outcome, key)
        if lost:
            facts.broken(
                9, run_id, f"the result of {name} was stored without its change to {key!r}"
            )


def _check_children(facts: Facts, entry: ToolEntry, children: list[Any]) -> None:
    """Check that a real result does not rest on a child that was cut off or begun afresh."""

    def identity(child: Any) -> object:
        first: Any = facts.events[child.id][0]
        return child.agent, child.user, first.parts, first.state_delta

    told, process = entry.worker.reason, entry.worker.process
    fresh = [identity(child) for child in children if facts.creators[child.id] is process]
    for child in children:
        ends = [event for event in facts.events[child.id] if isinstance(event, RunEnded)]
        if not ends or any(end.status in ("completed", "failed") for end in ends):
            continue
        if isinstance(told, Detach) and told.message and told in [end.reason for end in ends]:
            facts.broken(6, entry.run_id, f"{entry.tool} returned, with its child cut off")
        left = ends[0].status not in SEALED and facts.owners.get(child.id) is not process
        if left and identity(child) in fresh:
            facts.broken(5, entry.run_id, f"{entry.tool} began {child.agent} afresh on a resume")


def _changed_by_a_later_call(facts: Facts, outcome: ToolResult | ToolReport, key: str) -> bool:
    """Return whether a later call of the same message changed the key, and so overrules this."""
    for event in facts.events[outcome.run_id]:
        ids = [call.id for call in event.calls] if isinstance(event, ModelMessage) else []
        if outcome.call_id in ids:
            later = ids[ids.index(outcome.call_id) + 1 :]
            results = [e for e in facts.events[outcome.run_id] if isinstance(e, ToolResult)]
            changes = [(*e.state_delta, *e.removed_keys) for e in results if e.call_id in later]
            return any(key in keys for keys in changes)
    return False


def _has_rested(facts: Facts, run_id: str, receipt: Receipt) -> bool:
    rests = (event for event in facts.events[run_id] if isinstance(event, Resting))
    return receipt.status == "deferred" and any(rest.call_id == receipt.call_id for rest in rests)


def _check_receipt(facts: Facts, run_id: str, receipt: Receipt) -> None:
    entries, status = facts.entries[receipt.call_id], receipt.status
    true = {
        "not_started": not entries,
        "completed": any(entry.end in ("returned", "raised") for entry in entries),
        "cancelled": bool(entries) and all(entry.end is not None for entry in entries),
        "pending": bool(entries),
        "deferred": any(entry.asks for entry in entries) or _has_rested(facts, run_id, receipt),
        "unknown": facts.work_may_be_lost,
    }.get(status, True)
    for entry in entries if status == "pending" else ():
        entry.counts_towards_cap = False
    counted = receipt.attempts >= len(entries) and (
        facts.work_may_be_lost or status == "running" or receipt.attempts == len(entries)
    )
    if not (true and counted):
        ends = ", ".join(entry.end or "still running" for entry in entries) or "never entered"
        text = f"{receipt.tool} is {status} after {receipt.attempts} attempts, and was: {ends}"
        facts.broken(10, run_id, text)
