"""Listing an app's sessions for a person who is looking for one.

A session has no row, and the store has no index of what was said. So a listing goes through each
session's newest root run, from the newest down, and keeps those that match. It looks at one batch
in each transaction, so that a search of a large store holds nothing up and can be cancelled.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..records._events import Event, Question, Status, UserMessage
from ..records._lifecycle import FINAL, STATUSES
from ..records._questions import unanswered
from ..records._record import SessionSummary, may_read_as
from ..records._rows import RunRow, SessionKey
from ..stores._store import Query, Transaction
from ._lookups import existing, roots_of
from ._reads import reads_as, records_of
from ._undos import ids_with_due_undos

_BATCH = 200
# A session can begin with a few runs that only set its state, and so have no message.
_RUNS_FOR_A_FIRST_MESSAGE = 4
# A message is read with its pictures and files. The small ones come in one round trip, and the
# others a few at a time, so that they are never all in memory.
_SMALL_MESSAGE = 16 * 1024
_LARGE_MESSAGES_AT_ONCE = 32
_UNFINISHED = [status for status in STATUSES if status not in FINAL]
_NOT_COMPLETED = [status for status in STATUSES if status != "completed"]
_NOT_ROLLED_BACK = [status for status in STATUSES if status != "rolled_back"]


class SessionFilter(NamedTuple):
    """Which of an app's sessions to list. None matches anything."""

    app: str
    user: str | None
    status: Status | None
    needs_person: bool | None
    search: str | None


class Bookmark(NamedTuple):
    """Where a listing goes on, with what its first batch has found out for the later ones."""

    # The id or the position of the last run that was looked at. None is the beginning.
    after: str | int | None
    # The sessions in which an undo is due. It is None until they have been read.
    with_undos: set[SessionKey] | None = None


def list_sessions(
    tx: Transaction, wanted: SessionFilter, bookmark: Bookmark, limit: int
) -> tuple[list[SessionSummary], Bookmark | None]:
    """Return up to `limit` matches from the next batch, and a bookmark unless it was the last."""
    after, with_undos = bookmark
    if isinstance(after, str):
        existing(tx, after)
    if with_undos is None:
        with_undos = {root.session for root in roots_with_due_undos(tx, wanted.app)}
    batch = _read_batch(tx, wanted, after, with_undos)
    needy = with_undos | _sessions_held_up(tx, batch)
    rows = [
        row
        for row in batch
        if wanted.needs_person in (None, row.session in needy) and reads_as(tx, row, wanted.status)
    ]
    if wanted.search:
        rows = _containing(tx, rows, wanted.search.casefold())
    rows = rows[:limit]
    summaries = [
        SessionSummary(
            id=row.session_id,
            user=row.user,
            first_message=first,
            latest=record,
            needs_person=row.session in needy,
        )
        for row, first, record in zip(
            rows, _first_messages(tx, rows), records_of(tx, rows), strict=True
        )
    ]
    is_last = len(batch) < _BATCH
    return summaries, None if is_last else Bookmark(tx.position(batch[-1].id), with_undos)


def roots_with_due_undos(tx: Transaction, app: str) -> list[RunRow]:
    """Return an app's root runs that have an undo due, in themselves or in a nested run."""
    roots = roots_of(tx, tx.runs(Query(ids=ids_with_due_undos(tx))))
    return [root for root in roots if root.app == app]


def _read_batch(
    tx: Transaction, wanted: SessionFilter, after: str | int | None, with_undos: set[SessionKey]
) -> list[RunRow]:
    """Return the next sessions' newest roots, without those that an index can rule out."""
    statuses = None if wanted.status is None else may_read_as(wanted.status)
    query = Query(
        wanted.app,
        wanted.user,
        statuses=statuses,
        roots=True,
        newest_of_session=True,
        newest_first=True,
        after=after,
        limit=_BATCH,
    )
    if statuses or not wanted.needs_person:
        return list(tx.runs(query))
    # A session whose newest run has completed can need a person only for an undo.
    newest = [Query(*key, roots=True, newest_first=True, limit=1) for key in with_undos]
    found = tx.runs_of_each([query._replace(statuses=_NOT_COMPLETED), *newest])
    return list(tx.runs(query._replace(ids=[row.id for rows in found for row in rows])))


def _sessions_held_up(tx: Transaction, newest: Sequence[RunRow]) -> set[SessionKey]:
    """Return the sessions in which the newest run, or one ahead of it, asks or has failed."""
    # A run that has had no turn is queued, or was stopped while it was.
    ahead = tx.runs_of_each(
        Query(*row.session, roots=True, statuses=_UNFINISHED) for row in newest if not row.turn
    )
    return {
        row.session
        for row in itertools.chain(newest, *ahead)
        if row.status == "failed"
        or any(isinstance(wait, Question) for wait in unanswered(row.questions, row.answers))
    }


def _containing(tx: Transaction, rows: Sequence[RunRow], folded: str) -> list[RunRow]:
    """Return the rows that have this text in their session's id, its user or a user's message."""
    messages = _messages(tx, (Query(*row.session, roots=True) for row in rows))
    return [
        row
        for row, said in zip(rows, messages, strict=True)
        if any(folded in text.casefold() for text in (row.session_id, row.user, *said))
    ]


def _first_messages(tx: Transaction, rows: Sequence[RunRow]) -> list[str]:
    oldest = (
        Query(*row.session, roots=True, statuses=_NOT_ROLLED_BACK, limit=_RUNS_FOR_A_FIRST_MESSAGE)
        for row in rows
    )
    return [next(filter(None, said), "") for said in _messages(tx, oldest)]


def _messages(tx: Transaction, queries: Iterable[Query]) -> list[list[str]]:
    """Return, for each query, the text of the messages that began its runs."""
    found = tx.runs_of_each(queries)
    ids = [row.id for rows in found for row in rows]
    small = tx.small_first_events(ids, _SMALL_MESSAGE)
    texts = _texts(small.values())
    large = [run_id for run_id in ids if run_id not in small]
    for at in range(0, len(large), _LARGE_MESSAGES_AT_ONCE):
        wanted = {run_id: [1] for run_id in large[at : at + _LARGE_MESSAGES_AT_ONCE]}
        texts |= _texts(itertools.chain(*tx.events_of(wanted).values()))
    return [[texts[row.id] for row in rows if row.id in texts] for rows in found]


def _texts(events: Iterable[Event]) -> dict[str, str]:
    return {event.run_id: event.text for event in events if isinstance(event, UserMessage)}
