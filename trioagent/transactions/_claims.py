"""Becoming a run's owner.

A claimant first reads the run, and checks outside any transaction that its code can continue it.
The claim succeeds only if the run has no new event or answer, so what was checked is what is taken.
From then on the row names the claim, and the fence accepts no other.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from ..records._calls import Receipt
from ..records._effects import EffectRow
from ..records._errors import RunBusy
from ..records._events import Answer, Event, TimeUp, UserMessage, change_of
from ..records._lifecycle import FINAL, LIVE, Failed, LastWrite, with_status
from ..records._limits import MAX_IDLE_RECOVERIES
from ..records._linger import Linger
from ..records._marks import wake_time
from ..records._record import is_handed_over
from ..records._rows import RunRow, with_events
from ..stopping._reasons import LeaseLost
from ..stores._store import Transaction
from ._answers import post
from ._fence import Fenced
from ._lookups import ancestors, existing, is_owned, tree
from ._reads import own_effects, read_receipts
from ._recovery import with_deaths_counted
from ._room import check_room
from ._stops import HasHandler, bring_to_rest, end_without_owner
from ._turns import BlockingRun, TurnGrant, take_turn


class ParentCall(NamedTuple):
    """The tool call under which a run is claimed."""

    run_id: str
    owner: str
    call_id: str
    # Whether the parent and the run that is claimed are in one store.
    same_store: bool


class Claim(NamedTuple):
    """What a claimant asks for."""

    # The run as the claimant read it, or for a new run as it is to be.
    row: RunRow
    # The first message, if the run is new.
    message: UserMessage | None
    # The events that end the run's waits. `own_answers` has those that the claimant has brought.
    ends: list[Answer | TimeUp]
    own_answers: list[Answer]
    owner: str
    lease: float
    parent_call: ParentCall | None
    # Whether `recover` makes it, and not a caller who has asked for this run.
    recovering: bool
    has_handler: HasHandler
    # This is ignored when `recovering`, because a recovered run keeps the linger that it has.
    linger: Linger | None


class Claimed(NamedTuple):
    """The run after a claim. It has no owner if nothing was left to run."""

    row: RunRow
    receipts: list[Receipt]
    # The events that the claim has stored. For a new run, `turn` says whether it has its turn.
    events: list[Event]
    turn: TurnGrant | BlockingRun | None
    effects: Sequence[EffectRow] = ()


def claim(tx: Transaction, wanted: Claim) -> Claimed | None:
    """Take the run, or return None if it has moved on since the claimant read it."""
    # A worker that has lost the parent must not start or take over its children. A parent with the
    # child's own id can only be in another store, so this one cannot tell who owns it.
    if wanted.parent_call is not None and (
        wanted.parent_call.same_store or wanted.parent_call.run_id != wanted.row.id
    ):
        parent = tx.run(wanted.parent_call.run_id)
        lost = (
            wanted.parent_call.same_store
            if parent is None
            else parent.owner != wanted.parent_call.owner
        )
        if lost:
            raise Fenced
    row = tx.run(wanted.row.id)
    if (row.last_seq if row else 0) != wanted.row.last_seq:
        return None
    if row is not None and row.questions and _waits_have_changed(tx, row, wanted):
        return None
    return _create(tx, wanted) if row is None else _take_over(tx, row, wanted)


def _waits_have_changed(tx: Transaction, row: RunRow, wanted: Claim) -> bool:
    """Return whether another answer has come, or one of the claimant's own has become late."""
    answered = {answer.id for answer in wanted.own_answers}
    deadlines = (wait.deadline for wait in row.questions if wait.id in answered)
    is_late = any(deadline is not None and deadline <= tx.now() for deadline in deadlines)
    return is_late or row.answers != wanted.row.answers


def check_free(row: RunRow, parent_call: ParentCall | None, *, owned: bool) -> None:
    """Raise `RunBusy` for an owned run, unless the claimant is the call that it belongs to."""
    if owned and (parent_call is None or parent_call.call_id != row.parent_call_id):
        raise RunBusy(
            f"run {row.id} is {row.status} under a live owner: follow it with runner.events(), "
            "or stop it first",
            run_id=row.id,
        )


def claim_handler(tx: Transaction, run_id: str, owner: str, lease: float) -> RunRow | None:
    """Take a sealed run to run its abort handler, or return None if someone else has."""
    row = existing(tx, run_id)
    if row.handler != "due" or is_owned(tx, row):
        return None
    claims = row.handler_claims + 1
    tx.put_run(
        row := row._replace(owner=owner, lease=lease, seen_at=tx.now(), handler_claims=claims)
    )
    return row


def _create(tx: Transaction, wanted: Claim) -> Claimed:
    """Store a new run with its first message, and ask for its turn."""
    assert wanted.message is not None
    check_room(tx, wanted.row.session, change_of(wanted.message))
    events: list[Event] = [wanted.message]
    row = with_events(wanted.row._replace(childless_at=wanted.row.started_at), events, time.time())
    if row.parent_id and (parent := tx.run(row.parent_id)) and not parent.may_have_children:
        tx.put_run(parent._replace(childless_at=None))
    tx.add_events(row.id, events)
    row, turn = take_turn(tx, _owned(tx, row, wanted), events, wanted.has_handler)
    # A run that was not rejected at once waits for what is still ahead, such as an abort handler.
    row = row._replace(busy="queue") if row.busy == "reject" and not row.turn else row
    tx.put_run(row)
    return Claimed(row, [], events, turn)


def _take_over(tx: Transaction, row: RunRow, wanted: Claim) -> Claimed | None:
    """Claim a run that exists, and store the answers that come with the claim."""
    owned = is_owned(tx, row)
    check_free(row, wanted.parent_call, owned=owned)
    if wanted.recovering and not (is_handed_over(row, owned=owned) or wake_time(row) <= tx.now()):
        raise RunBusy(f"run {row.id} no longer waits for a worker", run_id=row.id)
    # An Abort above this run must reach it, even if its owner died before passing it on.
    for ancestor in ancestors(tx, row):
        if ancestor.status == "stopping" and not is_owned(tx, ancestor):
            end_without_owner(tx, ancestor, LeaseLost())
    row = existing(tx, row.id)
    if row.status in ("stopping", *FINAL):
        return None
    row = with_deaths_counted(tx, row) if wanted.recovering else row._replace(recoveries=0)
    if row.status in LIVE:
        row = end_without_owner(tx, row, LeaseLost())
    if row.recoveries > MAX_IDLE_RECOVERIES:
        error = (
            f"it was recovered {MAX_IDLE_RECOVERIES} times with no progress, and each worker died: "
            "find what stops its workers, then resume it"
        )
        row = bring_to_rest(tx, row, LastWrite(Failed(error)))[0]
        return Claimed(row, read_receipts(tx, row), [], None, own_effects(tx, row))
    # An open call must see the shared keys that it saw on its last attempt.
    if not any(call.phase == "open" for call in tx.calls(row.id)):
        row = row._replace(shared=tx.shared(row.app, row.user))
    if not row.turn:
        row = row._replace(waits_since=tx.now())
    if wanted.own_answers and any(wait.under for wait in row.questions):
        post(tx, tree(tx, row)[1:], wanted.own_answers)
    events: list[Event] = [*wanted.ends]
    row = with_events(row, events, time.time())
    tx.add_events(row.id, events)
    tx.put_run(row := _owned(tx, row, wanted))
    return Claimed(row, read_receipts(tx, row), events, None, own_effects(tx, row))


def _owned(tx: Transaction, row: RunRow, wanted: Claim) -> RunRow:
    return with_status(row, "running" if row.turn else "queued")._replace(
        reason=None,
        error=None,
        has_handler=row.has_handler or wanted.has_handler(row),
        linger=row.linger if wanted.recovering else wanted.linger,
        owner=wanted.owner,
        lease=wanted.lease,
        seen_at=tx.now(),
        started_at=(now := time.time()),
        childless_at=None if row.may_have_children else now,
        updated_at=now,
    )
