"""Accepting answers from any process, and ending the waits that are answered or whose time is up.

Only its owner adds events to a live run. So an answer is first put in the run's row, from where the
present or the next owner stores it as an event. From the moment it is in the row it counts: the
question takes no other answer, and does not expire.

A nested run's question has a copy in each run above it that waits for it. An answer goes to all of
them in one transaction.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..records._errors import BadAnswer
from ..records._events import Answer, Event, Question, Sleep, set_deadline
from ..records._lifecycle import FINAL, LIVE
from ..records._questions import (
    Decline,
    Questions,
    check_attempts,
    ends_of,
    is_awaited,
    to_answers,
    unanswered,
)
from ..records._rows import RunRow
from ..stores._store import Transaction
from ._lookups import ancestors, children_of_calls, existing, tree


def accept_answers(
    tx: Transaction, run_id: str, given: Mapping[str, Any], attempts: Mapping[str, int]
) -> None:
    """Accept answers to questions of a run and of those nested in it, all or none."""
    row = existing(tx, run_id)
    if row.status in ("stopping", *FINAL):
        raise BadAnswer(f"run {run_id} is {row.status}, and takes no answers", run_id=run_id)
    whole = tree(tx, row)
    rows = [each for each in whole if each.questions and each.status != "stopping"]
    accepted = [answer for each in rows for answer in each.answers]
    # A run comes before its children, so the original of a question takes the place of a copy.
    waits = {wait.id: wait for each in rows for wait in each.questions}
    # A live child may have given up a wait, but the copies are closed only when it next rests.
    calls = {each.parent_call_id for each in whole if each.status in LIVE}
    real = (w for w in waits.values() if not (w.under and w.under in calls and is_awaited(w)))
    still_open = unanswered(real, accepted)
    check_attempts(run_id, still_open, attempts)
    # If a confirmation's yes is sent twice, the second could pass for the call's deferred result.
    # Only the events show that there was a first, so they are read in just that case.
    questions = Questions()
    results = (wait for wait in still_open if isinstance(wait, Question) and wait.kind == "result")
    if any(given.get(wait.id) is True for wait in results):
        for events in tx.events_of({each.id: None for each in rows}).values():
            for event in events:
                questions.add(event)
    answers = to_answers(run_id, still_open, given, questions.confirmed, tx.now())
    post(tx, [*ancestors(tx, row), *rows], answers)


def post(tx: Transaction, rows: Sequence[RunRow], answers: Sequence[Answer]) -> None:
    """Put each answer in every one of these rows that has its question open."""
    for row in rows:
        if (changed := with_answers(row, answers)) is not row:
            tx.put_run(changed)


def decline_above(tx: Transaction, row: RunRow) -> None:
    """Close the copies of what `ctx.ask` has asked in a run that is aborted by itself.

    The runs above then go on. Otherwise they would wait for an answer that nobody can give.
    """
    asked = [wait for wait in row.questions if isinstance(wait, Question) and is_awaited(wait)]
    given = {question.id: Decline("its run was aborted") for question in asked}
    post(tx, list(ancestors(tx, row)), to_answers(row.id, asked, given, (), -math.inf))


def with_answers(row: RunRow, answers: Sequence[Answer]) -> RunRow:
    if not answers:
        return row
    asked = {(wait.id, wait.attempt) for wait in unanswered(row.questions, row.answers)}
    new = {answer.id: answer for answer in answers if (answer.id, answer.attempt) in asked}
    return row._replace(answers=(*row.answers, *new.values())) if new else row


def set_deadlines(tx: Transaction, events: Sequence[Event]) -> None:
    for event in events:
        if isinstance(event, (Question, Sleep)) and event.timeout is not None:
            set_deadline(event, tx.now())


def with_answers_from_below(tx: Transaction, row: RunRow, events: Sequence[Event]) -> RunRow:
    """Add to a row the answers that its children got before it had copies of their questions."""
    calls = {event.under for event in events if isinstance(event, Question) and event.under}
    children = children_of_calls(tx, row, calls) if calls else ()
    return with_answers(row, [answer for child in children for answer in child.answers])


def ended_waits(tx: Transaction, row: RunRow) -> list[Event]:
    """Return the events that end those of a run's waits that are answered or due."""
    return [*ends_of(row.questions, row.answers, tx.now())]
