"""A run and a session as users see them, and how a stored row reads.

A row cannot say that its owner has died, because a dead owner writes nothing. So whoever reads a
row also finds out whether it is `owned`: whether its owner is alive and within its lease. Reading
never changes the store.
"""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Generic

import attrs

from ..stopping._reasons import Handover, LeaseLost, StopReason, stronger
from ._calls import Receipt, without_owner
from ._effects import EffectRecord, EffectRow, in_order_of_starts, to_effect_record
from ._events import Question, Status, Usage, private_copy
from ._linger import Linger
from ._questions import earliest_deadline, unanswered
from ._rows import HandlerStatus, RunRow
from ._type_variables import Output
from ._values import copy_json

# A run with one of these statuses reads as detached once it has lost its owner.
DETACHED_IF_UNOWNED: tuple[Status, ...] = "queued", "running"


@attrs.frozen(kw_only=True)
class RunRecord(Generic[Output]):
    """A run, as the store tells it.

    Attributes:
        id: The run's id.
        app: The app of its session.
        user: The user of its session.
        session_id: The id of its session.
        agent: The name of its agent.
        parent_id: For a nested run, the run that started it.
        parent_call_id: For a nested run, the call that started it.
        status: Its `Status`.
        text: The text of the latest model message. That is the answer, or as much as had come when
            the run was stopped.
        reasoning: The reasoning of that message.
        output: The answer of a completed run, which is typed if the agent has an `output_type`.
            Until the run has completed it is None, whatever its annotation says.
        error: Why the run failed.
        reason: Why the run was stopped.
        abort_handler: What became of the abort handler: "due", "completed", "failed" or "skipped".
            It is None if there was none to run.
        receipts: A `Receipt` for each call.
        questions: Each open `Question`, including those of its nested runs.
        usage: The `Usage` of this run alone.
        total_usage: The usage of this run and of every run nested in it, however that has ended.
        created_at: When the run was created. This and the other times are in UTC.
        started_at: When it was last started or resumed.
        updated_at: When it last changed.
        effects: An `EffectRecord` for each of its own effects, oldest first.
        wakes_at: The earliest deadline of its open waits, and of those of the nested runs that it
            waits for.
        linger: The `Linger` that it was last started or resumed with.
    """

    id: str
    app: str
    user: str
    session_id: str
    agent: str
    parent_id: str | None
    parent_call_id: str | None
    status: Status
    text: str
    reasoning: str
    output: Output
    error: str | None
    reason: StopReason | None
    abort_handler: HandlerStatus | None
    receipts: tuple[Receipt, ...]
    questions: tuple[Question, ...]
    usage: Usage
    total_usage: Usage = attrs.field(
        default=attrs.Factory(lambda self: self.usage, takes_self=True), eq=False, repr=False
    )
    created_at: datetime
    started_at: datetime
    updated_at: datetime
    effects: tuple[EffectRecord, ...] = ()
    wakes_at: datetime | None = None
    linger: Linger | None = attrs.field(default=None, eq=False, repr=False)
    _typed_by: str | None = attrs.field(default=None, repr=False, eq=False)
    # Whether it has answers that it is yet to go on with, and whether its tree has any effect.
    _has_answers: bool = attrs.field(default=False, repr=False, eq=False)
    _has_effects: bool = attrs.field(default=False, repr=False, eq=False)


@attrs.frozen(kw_only=True)
class SessionSummary:
    """A session as `Runner.sessions` lists it.

    Attributes:
        id: The session's id.
        user: The user whom it belongs to.
        first_message: The text of its first message.
        latest: Its newest root run.
        needs_person: Whether that run, or one that it is queued behind, has failed or has an open
            question. It is also true if an undo is due anywhere in the session.
    """

    id: str
    user: str
    first_message: str
    latest: RunRecord
    needs_person: bool


def as_read(row: RunRow, *, owned: bool) -> RunRow:
    """Return the row as it reads: a live run without an owner is detached, unless aborted."""
    if row.status in DETACHED_IF_UNOWNED and not owned:
        return row._replace(status="detached", reason=stronger(row.reason, LeaseLost()))
    return row


def may_read_as(status: Status) -> tuple[Status, ...]:
    """Return the stored statuses of the runs that `as_read` may give this status."""
    return (status, *DETACHED_IF_UNOWNED) if status == "detached" else (status,)


def is_handed_over(row: RunRow, *, owned: bool) -> bool:
    """Return whether the run waits for any worker to pick it up."""
    row = as_read(row, owned=owned)
    return row.status == "detached" and isinstance(row.reason, Handover)


def to_record(
    row: RunRow,
    receipts: Iterable[Receipt],
    effects: Iterable[EffectRow],
    nested_usage: Mapping[str, Usage],
    *,
    owned: bool,
) -> RunRecord:
    """Return the record of a row. It shares nothing with the row that its reader could change."""
    row = as_read(row, owned=owned)
    output = answer_value(row.text, row.output, row.typed_by)
    waits = unanswered(row.questions, row.answers)
    wakes_at = earliest_deadline(waits)
    return RunRecord(
        id=row.id,
        app=row.app,
        user=row.user,
        session_id=row.session_id,
        agent=row.agent,
        parent_id=row.parent_id,
        parent_call_id=row.parent_call_id,
        status=row.status,
        text=row.text,
        reasoning=row.reasoning,
        output=output if row.status == "completed" else None,
        typed_by=row.typed_by if row.status == "completed" else None,
        questions=private_copy(tuple(wait for wait in waits if isinstance(wait, Question))),
        error=row.error,
        reason=row.reason,
        abort_handler=row.handler,
        receipts=tuple(receipts if owned else map(without_owner, receipts)),
        usage=row.usage,
        total_usage=sum(nested_usage.values(), row.usage),
        created_at=datetime.fromtimestamp(row.created_at, UTC),
        started_at=datetime.fromtimestamp(row.started_at or row.created_at, UTC),
        updated_at=datetime.fromtimestamp(row.updated_at, UTC),
        effects=tuple(map(to_effect_record, in_order_of_starts(effects))),
        wakes_at=None if wakes_at is None else datetime.fromtimestamp(wakes_at, UTC),
        linger=row.linger,
        has_answers=bool(row.answers),
        has_effects=row.effects_in_tree > 0,
    )


def answer_value(text: str, output: Any, typed_by: str | None) -> Any:
    """Return a stored answer as JSON data, in a copy of its own.

    A plain answer is stored with no `output`, and stands for its text. A typed answer always
    stands for its `output`, because None is a value that a type can have.
    """
    return text if output is None and typed_by is None else copy_json(output)
