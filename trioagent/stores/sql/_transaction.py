"""This module implements `Transaction` in SQL that SQLite and PostgreSQL both take.

It neither begins nor commits anything: each store's thread does that around it. Names are escaped
on their way in, so that any string can be an id, and a row that cannot be decoded is `DamagedRow`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from json.encoder import encode_basestring_ascii
from typing import Any, Protocol

from ...records._calls import CallRow, Receipt
from ...records._codec import UnknownKind, decode_event, decode_row, encode_event, encode_row
from ...records._errors import StoreError
from ...records._events import Event
from ...records._lifecycle import FINAL, LIVE
from ...records._rows import RunRow
from ...records._state import Change
from ...records._values import dumps, loads
from .._store import Query, T, holder_of, owner_of_key
from . import _statements as statements
from ._holder import Holder

# A listing is read in pieces, as its reader may want only the first few.
_PAGE = 256
_MAX_INTEGER = 2**63 - 1


class Rows(Protocol):
    """The answer to a statement."""

    def fetchall(self) -> list[Any]: ...


class Database(Protocol):
    """A connection to either database. Each `?` in a statement stands for a value."""

    def execute(self, sql: str, values: Sequence[Any], /) -> Rows: ...

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> object: ...


class DamagedRow(Exception):
    """Something in a table is not what trioagent wrote there."""


class SQLTransaction:
    """One job's `Transaction`. It notes the rows that the job has put, and whether it deleted."""

    __slots__ = ("_db", "_holder", "_last", "_other_is_alive", "deleted", "now", "written")

    def __init__(
        self,
        db: Database,
        holder: Holder,
        other_is_alive: Callable[[str], bool],
        now: Callable[[], float],
    ) -> None:
        self._db, self._holder, self._other_is_alive = db, holder, other_is_alive
        # The row that was last read by its id, or put. It tells `put_run` which columns change.
        self._last: RunRow | None = None
        self.now = now
        self.written: list[RunRow] = []
        self.deleted = False

    def is_alive(self, owner: str) -> bool:
        # Another holder's claim stands for as long as that holder does.
        holder = holder_of(owner)
        return self.is_own(owner) if holder == self._holder.id else self._other_is_alive(holder)

    def is_own(self, owner: str) -> bool:
        return owner in self._holder.claims

    def steady_for(self, at_least: float) -> float:
        return self._holder.disruptions.steady_for(at_least)

    def run(self, run_id: str) -> RunRow | None:
        found = self._db.execute(statements.SELECT_RUN, (escape(run_id),))
        for (data,) in found.fetchall():
            self._last = _decode(decode_row, data)
            return self._last
        return None

    def runs(self, query: Query) -> Iterator[RunRow]:
        terms, values, indexed = ["TRUE"], [], _index_for(query)

        def add(column: str, test: str) -> None:
            # IS TRUE keeps the planner off a worse index, and leaves its estimates as they are.
            known = indexed.get(column)
            terms.append(f"{known} {test}" if known else f"({column} {test}) IS TRUE")

        for column, name in (
            ("app", query.app),
            ("user_id", query.user),
            ("session_id", query.session_id),
            ("parent_id", query.parent_id),
        ):
            if name is not None:
                add(column, "= ?")
                values.append(escape(name))
        for column, words in (
            ("parent_call_id", query.parent_call_ids),
            ("status", query.statuses),
            ("reason", query.reasons),
        ):
            if words is not None:
                add(column, f"IN ({', '.join('?' * len(words)) or 'NULL'})")
                values.extend(words)
        order, beyond = ("DESC", "<") if query.newest_first else ("ASC", ">")
        if query.after is not None:
            terms.append(f"position {beyond} (SELECT position FROM runs WHERE id = ?)")
            values.append(escape(query.after))
        select = f"SELECT position, data FROM runs WHERE {' AND '.join(terms)}"
        if query.statuses == LIVE:
            # Live runs are few and new, but PostgreSQL would look for them from the oldest run on.
            # Adding 0 keeps it off that index. The rows then need sorting, so all are read at once.
            sql = f"{select} ORDER BY position + 0 {order}"
            for _, data in self._db.execute(sql, values).fetchall():
                yield _decode(decode_row, data)
            return
        onward = ""
        while True:
            sql = f"{select}{onward} ORDER BY position {order} LIMIT {_PAGE}"
            page = self._db.execute(sql, values).fetchall()
            for _, data in page:
                yield _decode(decode_row, data)
            if len(page) < _PAGE:
                return
            onward = f" AND position {beyond} {page[-1][0]:d}"

    def put_run(self, row: RunRow) -> None:
        last, self._last = self._last, row
        self.written.append(row)
        if last and (last.id, last.status, last.reason) == (row.id, row.status, row.reason):
            # Setting an indexed column, even to the same value, would write a page of its index.
            self._db.execute(statements.UPDATE_RUN, (encode_row(row), escape(row.id)))
            return
        self._db.execute(
            statements.PUT_RUN,
            (
                *map(escape, (row.id, row.app, row.user, row.session_id)),
                row.parent_id and escape(row.parent_id),
                row.parent_call_id,
                row.status,
                row.reason and type(row.reason).__name__,
                encode_row(row),
            ),
        )

    def delete_run(self, run_id: str) -> None:
        for table, column in (("events", "run_id"), ("calls", "run_id"), ("runs", "id")):
            self._db.execute(f"DELETE FROM {table} WHERE {column} = ?", (escape(run_id),))
        self.deleted, self._last = True, None

    def events(self, run_id: str, after: int = 0, limit: int | None = None) -> list[Event]:
        found = self._db.execute(
            "SELECT data FROM events WHERE run_id = ? AND seq > ? ORDER BY seq LIMIT ?",
            (escape(run_id), min(after, _MAX_INTEGER), _MAX_INTEGER if limit is None else limit),
        )
        return [_decode(decode_event, data) for (data,) in found.fetchall()]

    def add_events(self, run_id: str, events: Sequence[Event]) -> None:
        key = escape(run_id)
        self._db.executemany(
            statements.ADD_EVENT,
            [(key, event.seq, encode_event(event)) for event in events],
        )

    def calls(self, run_id: str) -> list[CallRow]:
        found = self._db.execute(statements.SELECT_CALLS, (escape(run_id),))
        return [
            CallRow(
                Receipt(call_id=call_id, tool=_unescape(tool), status=status, attempts=attempts),
                phase,
                _unescape(author),
                _unescape(branch),
            )
            for call_id, tool, status, attempts, phase, author, branch in found.fetchall()
        ]

    def put_calls(self, run_id: str, calls: Iterable[CallRow]) -> None:
        key = escape(run_id)
        self._db.executemany(
            statements.PUT_CALL,
            [
                (
                    key,
                    r.call_id,
                    escape(r.tool),
                    r.status,
                    r.attempts,
                    phase,
                    escape(by),
                    escape(on),
                )
                for r, phase, by, on in calls
            ],
        )

    def shared(self, app: str, user: str) -> dict[str, Any]:
        found = self._db.execute(statements.SELECT_SHARED, (escape(app), escape(user)))
        if not (rows := found.fetchall()):
            return {}
        texts = {_unescape(name): data for name, data in rows}
        return {key: _decode(loads, texts[key]) for key in sorted(texts)}

    def change_shared(self, app: str, user: str, change: Change) -> None:
        for key in (*change.delta, *change.removed):
            where = (escape(app), escape(owner_of_key(key, user)), escape(key))
            if key in change.delta:
                self._db.execute(statements.PUT_SHARED, (*where, dumps(change.delta[key])))
            else:
                self._db.execute(statements.DELETE_SHARED, where)


def _index_for(query: Query) -> dict[str, str]:
    """Return the columns of the index with the fewest likely matches, and how it spells them."""
    if query.parent_id is not None:
        return {"parent_id": "parent_id"}
    if query.session_id is not None:
        return {"session_id": "session_id", "user_id": "user_id"}
    if query.reasons is not None:
        return {"reason": "reason", "status": "status || ''"}
    # Nearly all of a store's runs are finished, so a final status narrows less than a user does.
    if query.statuses is not None and (query.user is None or set(FINAL).isdisjoint(query.statuses)):
        return {"status": "status"}
    return {"app": "app"} if query.user is None else {"user_id": "user_id"}


def escape(name: str) -> str:
    """Spell a name as inside a JSON string: databases refuse NUL and lone surrogates."""
    return encode_basestring_ascii(name)[1:-1]


def _unescape(text: str) -> str:
    name: str = _decode(loads, f'"{text}"')
    return name


def _decode(decoder: Callable[[str], T], text: str) -> T:
    try:
        return decoder(text)
    except UnknownKind as kind:
        raise StoreError(
            f"the store holds a {kind}, which a later trioagent has written: upgrade trioagent"
        ) from None
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise DamagedRow("it holds a row that cannot be read") from error
