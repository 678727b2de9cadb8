"""Checks promise 12: that the effects which were to be undone are, and that no others are.

The runtime decides that from the top down, in the transaction that ends a call or a run. This file
decides it afterwards and from the bottom up: it follows each effect through the calls and runs
above it, and asks how each of them really ended.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .... import AgentEnded, AgentStarted, Event, ModelMessage
from .._facts import ROOT, Facts, ToolEntry
from .._promises import OVER, SEALED
from ._entries import Broken
from ._expected import is_under, within

_BY_A_MESSAGE = "a new message came in its session"


class _Link(NamedTuple):
    """A call or a workflow's step that an effect lies under, with the run that it belongs to."""

    run_id: str
    maker: str


class _Verdict(NamedTuple):
    """Why an effect was given up, and whether the kit can be sure that it was."""

    why: str
    is_sure: bool = True


def judge_effects(facts: Facts) -> None:
    """Check what has become of each effect that was entered, once the play is over."""
    for key, row in facts.effect_rows.items():
        entries = [each for each in facts.effects[key] if each.role == "effect"]
        if entries and facts.in_tree(row.run_id) and facts.rows[ROOT].status in OVER:
            for text in _judge(facts, row, has_undo=entries[0].effect._undo is not None):
                facts.broken(12, row.run_id, text)


def _judge(facts: Facts, row: Any, *, has_undo: bool) -> Iterator[str]:
    verdicts = list(_reasons_to_undo(facts, row))
    is_given_up = row.status in ("undo_due", "undone")
    if row.status == "running":
        yield f"{row.name} is still running, though its run is over"
    elif is_given_up and not verdicts:
        yield f"{row.name} is {row.status}, though nothing around it was given up"
    elif is_given_up and row.key in facts.surely_kept:
        yield f"{row.name} is {row.status}, though keep_effects had kept it"
    elif has_undo and not (is_given_up or row.status == "failed" or row.dismissed):
        sure = [verdict.why for verdict in verdicts if verdict.is_sure]
        if sure and not (row.has_result and _may_be_kept(facts, row)):
            yield f"{row.name} is left {row.status}, though {sure[0]}"


def _reasons_to_undo(facts: Facts, row: Any) -> Iterator[_Verdict]:
    if not row.has_result:
        yield _Verdict("it gave no result")
    for run_id, maker in _links_above(facts, row):
        run, events = facts.rows[run_id], facts.events[run_id]
        ends = [event for event in events if isinstance(event, AgentEnded)]
        failed = (path for its_run, path in facts.failed_steps if its_run == run_id)
        if any(is_under(_path_of(facts, maker), path) for path in failed):
            yield _Verdict("its step has failed")
        yield from _failure_of_call(facts, maker)
        if run.status == "rolled_back":
            # A tool that rolls back a finished run of its own may choose to keep its effects.
            yield _Verdict(f"{run.agent} was rolled back", run_id == ROOT or not row.kept)
        elif run.status in SEALED and run.reason.message != _BY_A_MESSAGE:
            yield _Verdict(f"{run.agent} was aborted")
        elif run.status in SEALED:
            if maker not in facts.messages and all(end.path != maker for end in ends):
                yield _Verdict("a new message cut its workflow off")
            elif facts.abort_faults:  # It may have come before the message, or after.
                yield _Verdict("an Abort came with the message", is_sure=False)


def _failure_of_call(facts: Facts, call_id: str) -> Iterator[_Verdict]:
    outcome, entries = facts.outcomes.get(call_id), facts.entries.get(call_id)
    if outcome is None or not entries:
        return
    why, last = f"the call to {outcome.name} has failed", entries[-1]
    if not outcome.from_hook and outcome.error_code is None:
        return
    if (not outcome.from_hook and outcome.error_code != "TOOL_ERROR") or last.end != "returned":
        yield _Verdict(why)
    elif last.asks or any(each.worker.process.impaired for each in entries):
        # The tool has returned, and a hook may have ended a later attempt without entering it.
        yield _Verdict(why, is_sure=False)


def _links_above(facts: Facts, row: Any) -> Iterator[_Link]:
    yield _Link(row.run_id, row.maker)
    run = facts.rows[row.run_id]
    while run.parent_id in facts.rows:
        yield _Link(run.parent_id, run.parent_call_id)
        run = facts.rows[run.parent_id]


def _path_of(facts: Facts, maker: str) -> str:
    """Return the path of the step that a call was made in. A workflow is its own step."""
    if (message := facts.messages.get(maker)) is None:
        return maker
    before: list[Event] = facts.events[message.run_id][: message.seq]
    starts = [e for e in before if isinstance(e, AgentStarted) and e.branch == message.branch]
    return starts[-1].path if starts else "0"


# The point of no return.


def effects_before(facts: Facts, call_id: str) -> list[Any]:
    """Return the effects that a `keep_effects` of this call covers, as far as they are stored."""
    own = facts.messages.get(call_id)

    def covers(link: _Link) -> bool:
        if own is None or link.run_id != own.run_id:
            return False
        outcome = facts.outcomes.get(link.maker)
        return link.maker == call_id or (outcome is not None and _came_before(outcome, own))

    return [row for row in facts.effect_rows.values() if any(map(covers, _links_above(facts, row)))]


def _came_before(outcome: Event, message: ModelMessage) -> bool:
    return (outcome.seq or 0) < (message.seq or 0) and within(message.branch, outcome.branch)


def _may_be_kept(facts: Facts, row: Any) -> bool:
    is_kept_alone = any(entry.effect._is_kept_alone for entry in facts.effects[row.key])
    if row.key in facts.maybe_kept or (row.kept and is_kept_alone):
        return True
    # The kit does not see a workflow's code, nor which branches had joined. There it must trust.
    runs = {link.run_id for link in _links_above(facts, row)}
    has_steps = any(isinstance(e, AgentStarted) for run_id in runs for e in facts.events[run_id])
    return bool(row.kept and (has_steps or row.in_workflow))


# What must wait for the undos.


def check_tool_after_undo(facts: Facts, entry: ToolEntry, call_id: str) -> Broken:
    """Check that a tool is not entered again once its call has been given up."""
    for row in facts.effect_rows.values():
        if row.maker == call_id and row.status in ("undo_due", "undone"):
            yield 12, f"{entry.tool} was entered again, though its {row.name} is {row.status}"


def check_all_tried(facts: Facts, what: str, run_id: str, call_id: str | None = None) -> Broken:
    """Check that the due undos under a run, or under one of its calls, have each had a try."""
    for row in facts.effect_rows.values():
        if row.status == "undo_due" and not row.undo_tries:
            for link in _links_above(facts, row):
                if link.run_id == run_id and call_id in (None, link.maker):
                    yield 12, f"{what} before the undo of {row.name} had been tried"
