"""The life of a run, as three tables and the function that says what its end writes.

Theory of operation
-------------------

A run is in the store for good, and in a process only while a block (`async with runner.start`) is
open. So it has two states.

- Its **status** is stored, and every process sees it. `STATUSES` says which may follow which.
- Its **phase** is known only to the process that has the block. `PHASES` says what the run may do
  in each phase, and which may follow it.

One value joins the two. The **ending** says why the owner lets go of the run: it is answered, it
waits for answers, it has failed, or it was stopped with a reason. `ENDINGS` says what each one
writes, and which stops overrule it.

Three rules hold throughout.

1. Every ending reaches the run's tasks as a cancel, so there is one way to unwind.
2. The ending is written in one transaction, with the receipts and the seals. `conclude` makes that
   write, whether the run has an owner or not.
3. A stop that is stored in the row is weighed against the ending inside that transaction. So an
   Abort from another process wins, even if the owner has not heard of it.

The code obeys the tables: `with_status` and `LiveRun.enter` refuse a move that is not in them. The
supervisor (`runner/_supervisor.py`) is what takes a run through the phases.
"""

from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple, TypeAlias

import attrs

from ..stopping._reasons import (
    Abort,
    Detach,
    Handover,
    LeaseLost,
    OverBudget,
    Rollback,
    StopReason,
    strength,
)
from ._calls import CallRow, seal, without_owner
from ._events import Event, RunEnded, Status, ToolReport, ToolResult
from ._rows import HandlerStatus, RunRow
from ._state import NO_CHANGE, Change

# The stored status.


class StatusRule(NamedTuple):
    """One row of `STATUSES`."""

    # A live run has an owner, or has lost it. A resumable one is at rest, and `resume` continues
    # it. A final one never runs again.
    group: Literal["live", "resumable", "final"]
    may_become: set[Status]


# An Abort passes through "stopping" while tools unwind, and while undos and the handler are due.
_BY_ABORT: set[Status] = {"stopping", "aborted", "rolled_back"}
# A resumed run is "queued" if it has not yet had its turn in its session.
_BY_RESUME: set[Status] = {"queued", "running"}

# fmt: off
STATUSES: dict[Status, StatusRule] = {
    "queued":      StatusRule("live",      {*_BY_ABORT, "running", "detached", "failed"}),
    "running":     StatusRule("live",      {*_BY_ABORT, "waiting", "detached", "failed",
                                            "completed"}),
    "stopping":    StatusRule("live",      _BY_ABORT),
    "waiting":     StatusRule("resumable", {*_BY_ABORT, *_BY_RESUME}),
    # It fails from here if too many of its workers have died with no progress.
    "detached":    StatusRule("resumable", {*_BY_ABORT, *_BY_RESUME, "failed"}),
    "failed":      StatusRule("resumable", {*_BY_ABORT, *_BY_RESUME}),
    "completed":   StatusRule("final",     {"rolled_back"}),
    "aborted":     StatusRule("final",     {"rolled_back"}),
    "rolled_back": StatusRule("final",     set()),
}
# fmt: on

LIVE = tuple(status for status, rule in STATUSES.items() if rule.group == "live")
RESUMABLE = tuple(status for status, rule in STATUSES.items() if rule.group == "resumable")
FINAL = tuple(status for status, rule in STATUSES.items() if rule.group == "final")


def with_status(row: RunRow, status: Status) -> RunRow:
    """Return the row with another status, which `STATUSES` must allow."""
    if status != row.status and status not in STATUSES[row.status].may_become:
        raise AssertionError(f"run {row.id} cannot go from {row.status} to {status}")
    return row._replace(status=status)


def can_be_stopped(status: Status, reason: StopReason) -> bool:
    """Return whether a stop can still change a run. Only a Rollback changes a final one."""
    return ("rolled_back" if isinstance(reason, Rollback) else "aborted") in (
        STATUSES[status].may_become
    )


# The phase, in the process that has the run's block.

Phase: TypeAlias = Literal[
    "claiming",  # The claim is on its way to the store. A stop that comes now is kept for later.
    "working",  # The run waits for its turn in the session, or its agents are at work.
    "finishing",  # The last agent has answered, but its `after_agent` hook may yet transfer.
    "cancelled",  # The cancel has landed, and Trio is still delivering it to the run's tasks.
    "unwinding",  # The supervisor waits for those tasks, and stores the results that still come.
    "storing",  # The ending is fixed. It is being written, and then the abort handler runs.
    "at_rest",  # This process no longer owns the run, but the block is open.
    "aborting_late",  # An Abort has reached the open block, and is being stored.
    "exited",  # The block has exited. Only `Runner.stop` reaches the run now.
]


class PhaseRule(NamedTuple):
    """One row of `PHASES`."""

    # Whether `Run.send` is accepted, which takes an agent that will still hear the message.
    takes_messages: bool
    # Whether a model may be asked, or a tool entered.
    starts_work: bool
    # Whether a stop that comes now can still change the ending.
    ending_is_open: bool
    # Whether this process holds a lease on the run.
    owned: bool
    may_become: set[Phase]


# A run goes from "claiming" straight to "at_rest" if there is nothing to run. From "working" and
# "unwinding" it does so only if an exception has cut its supervisor short.
# fmt: off
PHASES: dict[Phase, PhaseRule] = {
    #                          messages work   open   owned  may become
    "claiming":      PhaseRule(False,   False, True,  True,  {"working", "at_rest"}),
    "working":       PhaseRule(True,    True,  True,  True,  {"finishing", "cancelled", "at_rest"}),
    "finishing":     PhaseRule(False,   True,  True,  True,  {"working", "cancelled"}),
    "cancelled":     PhaseRule(False,   False, True,  True,  {"unwinding"}),
    "unwinding":     PhaseRule(False,   False, True,  True,  {"storing", "at_rest"}),
    "storing":       PhaseRule(False,   False, False, True,  {"at_rest"}),
    "at_rest":       PhaseRule(False,   False, False, False, {"aborting_late", "exited"}),
    "aborting_late": PhaseRule(False,   False, False, False, {"at_rest"}),
    "exited":        PhaseRule(False,   False, False, False, set()),
}
# fmt: on


# The ending.


@attrs.frozen
class Answered:
    """The run has its answer, and none of its calls is open."""


@attrs.frozen
class Waiting:
    """The run has done all that it can until one of its waits has ended."""


@attrs.frozen
class Failed:
    """The run cannot go on. `error` is the text that is stored, and `wait` raises `exception`."""

    error: str
    exception: Exception | None = None


@attrs.frozen
class Stopped:
    """The run was stopped. If that has overruled a failure, `error` keeps the failure's text."""

    reason: StopReason
    error: str | None = None


Ending: TypeAlias = Answered | Waiting | Failed | Stopped


class EndingRule(NamedTuple):
    """One row of `ENDINGS`."""

    status: Status
    # Whether each unfinished call gets an error as its result, so that it never runs again.
    seals_calls: bool
    # The stops that take this ending's place.
    overruled_by: type[StopReason] | tuple[()]
    # What `current_stop_reason` tells the tools and nested runs that an ending cuts off, if the
    # ending has no reason of its own. It is never stored as this run's reason.
    tools_hear: StopReason | None = None


WAITS_FOR_AN_ANSWER = Detach("it waits for an answer")

# `Stopped` has three rows, by its reason. Of two reasons in one row, the stronger is stored.
# fmt: off
ENDINGS: dict[type, EndingRule] = {
    #                    status         seals  overruled  tools hear
    Answered: EndingRule("completed",   False, Abort),
    Waiting:  EndingRule("waiting",     False, Abort,     WAITS_FOR_AN_ANSWER),
    Failed:   EndingRule("failed",      False, Abort,     Detach("the run failed")),
    Detach:   EndingRule("detached",    False, Abort),
    Abort:    EndingRule("aborted",     True,  Rollback),
    Rollback: EndingRule("rolled_back", True,  ()),
}
# fmt: on


def rule_of(ending: Ending) -> EndingRule:
    """Return an ending's row of `ENDINGS`. A reason that is no Abort counts as a Detach."""
    if not isinstance(ending, Stopped):
        return ENDINGS[type(ending)]
    return ENDINGS[next((k for k in (Rollback, Abort) if isinstance(ending.reason, k)), Detach)]


def with_stop(ending: Ending | None, reason: StopReason) -> Ending:
    """Return the ending that holds once a stop has come after `ending`."""
    if ending is None:
        return Stopped(reason)
    grows = isinstance(ending, Stopped) and strength(reason) > strength(ending.reason)
    if grows or isinstance(reason, rule_of(ending).overruled_by):
        return Stopped(reason, _error_of(ending))
    return ending


def _error_of(ending: Ending) -> str | None:
    return ending.error if isinstance(ending, Failed | Stopped) else None


# What a stop request and an ending write.


def with_stop_request(row: RunRow, reason: StopReason) -> RunRow:
    """Return the row of a live run that has been asked to stop.

    An Abort changes the status at once, so that it outlives a crash of the owner.
    """
    if strength(reason) <= strength(row.reason):
        return row
    if isinstance(reason, Abort):
        row = with_status(row, "stopping")._replace(spare_handler=not reason.run_handler)
    return row._replace(reason=built_in(reason))


class HandlerResult(NamedTuple):
    """What came of the abort handler, with the state change that it returned."""

    status: HandlerStatus
    change: Change = NO_CHANGE


class LastWrite(NamedTuple):
    """An ending, with what is stored beside it."""

    ending: Ending
    # When the stop reached the run's owner, if it had one.
    stopped_at: float | None = None
    handled: HandlerResult | None = None
    # Whether the writer goes on to try the undos that an Abort makes due.
    will_undo: bool = False


def conclude(
    row: RunRow, unfinished: Sequence[CallRow], write: LastWrite, *, has_undos: bool = False
) -> tuple[RunRow, list[Event], list[CallRow]]:
    """Return the row, the last events and the receipts with which a run comes to rest.

    An aborted run is sealed, but stays "stopping" and keeps its owner, if its abort handler is due
    or if it `has_undos` that are about to be tried. It is concluded a second time after those.
    """
    ending = weigh_stored_stop(row, write.ending)
    rule = rule_of(ending)
    status, reason = rule.status, built_in(ending.reason) if isinstance(ending, Stopped) else None

    handler, change = write.handled or (row.handler, NO_CHANGE)
    if status == "rolled_back":
        handler, change = "skipped" if handler == "due" else handler, NO_CHANGE
    elif status == "aborted":
        handler = handler or ("due" if _needs_handler(row, write.ending) else None)
        status = "stopping" if handler == "due" else status
    if has_undos and write.will_undo and row.status not in FINAL:
        status = "stopping"

    calls = [call._replace(receipt=without_owner(call.receipt)) for call in unfinished]
    events: list[Event] = []
    if rule.seals_calls:
        # Results come before reports, because a report waits for the round that it interrupts.
        events += [last_word(row, call) for call in sorted(calls, key=lambda c: c.phase != "open")]
        calls = [call._replace(phase="closed") for call in calls]
        row = row._replace(held_back=())
    if status != "stopping":
        events.append(
            RunEnded(
                run_id=row.id,
                author=row.agent,
                status=status,
                reason=reason,
                state_delta=dict(change.delta),
                started_at=(row.started_at or None) if row.status in LIVE else None,
                stopped_at=write.stopped_at,
                error=ending.error if isinstance(ending, Failed) else None,
            )
        )
    if not any(call.phase == "open" for call in calls):
        row = row._replace(shared={}, pinned={})  # Only a call that runs again would read them.
    row = with_status(row, status)._replace(
        reason=reason,
        error=_error_of(ending) or row.error,
        handler=handler,
        owner=row.owner if status == "stopping" else None,
    )
    return row, events, calls


def last_word(row: RunRow, call: CallRow) -> Event:
    """Return the event that ends a call of an aborted run.

    That is a seal, unless the call has already failed and its outcome is held back in the row.
    """
    held = row.held(call.receipt.call_id)
    if isinstance(held, ToolResult | ToolReport):
        return attrs.evolve(held)
    return seal(row.id, call)


def weigh_stored_stop(row: RunRow, ending: Ending) -> Ending:
    """Return the ending that holds, given the stop that the row may already have."""
    if row.reason is None:
        return ending
    if row.status == "stopping" and isinstance(ending, Stopped):
        # An owner stores its Abort at once, so the stored one came first, and wins a tie.
        return with_stop(Stopped(row.reason, ending.error), ending.reason)
    return with_stop(ending, row.reason)


def _needs_handler(row: RunRow, ending: Ending) -> bool:
    reason = ending.reason if isinstance(ending, Stopped) else None
    spared = row.spare_handler or (isinstance(reason, Abort) and not reason.run_handler)
    # A run that never had its turn has done nothing, and the session's state is not its own.
    return row.has_handler and row.turn > 0 and not spared


# Reasons as they are stored. Subclasses come before their bases.
BUILT_IN_REASONS = (Rollback, Abort, LeaseLost, Handover, OverBudget, Detach)


def built_in(reason: StopReason) -> StopReason:
    """Return `reason` as it is stored: its nearest built-in class, with its message."""
    kind = next((kind for kind in BUILT_IN_REASONS if isinstance(reason, kind)), Detach)
    return kind(str(reason.message))


@attrs.frozen
class _InheritedAbort(Abort):
    """An Abort that has come down from the run that this one is nested in."""

    run_handler: ClassVar[bool] = False


def inherited(reason: StopReason) -> StopReason:
    """Return `reason` as a nested run stores it. Only the outermost run runs an abort handler."""
    if isinstance(reason, Abort) and reason.run_handler:
        return _InheritedAbort(reason.message)
    return reason
