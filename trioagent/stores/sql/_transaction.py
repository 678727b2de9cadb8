"""This module implements `Transaction` in SQL that SQLite and PostgreSQL both take.

It neither begins nor commits anything: each store's thread does that around it. Names are escaped
on their way in, so that any string can be an id, and a row that cannot be decoded is `DamagedRow`.

A large set takes several statements, because a statement can hold only so many values. All are made
before the first answer is fetched, so PostgreSQL is sent them in one round trip.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from json.encoder import encode_basestring_ascii
from typing import Any, Protocol

from ...records._calls import CallRow, Receipt
from ...records._codec import (
    ROW_TAIL,
    UnknownKind,
    decode_effect,
    decode_ownership,
    decode_row,
    encode_effect,
    encode_row,
)
from ...records._effects import EffectRow, in_order_of_starts
from ...records._errors import StoreError
from ...records._events import Event
from ...records._lifecycle import FINAL
from ...records._marks import mark_of
from ...records._rows import Ownership, RunRow
from ...records._state import Change
from ...records._values import dumps, loads
from .._store import Query, T, holder_of, owner_of_key
from . import _statements as statements
from ._holder import Holder

# An older SQLite takes at most 999 values in a statement, and nests at most 1,000 terms.
_VALUES_AT_ONCE = 500
_MAX_INTEGER = 2**63 - 1

_EFFECTS = "shared_state WHERE app = ''"

_HAS_NEWER = """EXISTS (
    SELECT 1 FROM runs newer
    WHERE newer.session_id = runs.session_id AND newer.user_id = runs.user_id
        AND newer.position > runs.position AND (newer.app = runs.app{more}) IS TRUE)"""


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

    __slots__ = (
        "_db",
        "_holder",
        "_last",
        "_other_is_alive",
        "_others",
        "deleted",
        "now",
        "written",
    )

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
        # Whether each other holder that was asked about is alive.
        self._others: dict[str, bool] = {}
        self.now = now
        self.written: list[RunRow] = []
        self.deleted = False

    def is_alive(self, owner: str) -> bool:
        # Another holder's claim stands for as long as that holder does.
        if (holder := holder_of(owner)) == self._holder.id:
            return self.is_own(owner)
        if holder not in self._others:
            self._others[holder] = self._other_is_alive(holder)
        return self._others[holder]

    def is_own(self, owner: str) -> bool:
        return owner in self._holder.claims

    def steady_for(self, at_least: float) -> float:
        return self._holder.disruptions.steady_for(at_least)

    def run(self, run_id: str) -> RunRow | None:
        found = self._db.execute(statements.SELECT_RUN, (escape(run_id),))
        for (data,) in found.fetchall():
            text, row = self._holder.rows.get(run_id, (None, None))
            self._last = row if text == data else _decode(decode_row, data)
            return self._last
        return None

    def runs(self, query: Query) -> Iterator[RunRow]:
        [found] = self._select("data", [query])
        return (_decode(decode_row, data) for _, data in found)

    def runs_of_each(self, queries: Iterable[Query]) -> list[list[RunRow]]:
        return [
            [_decode(decode_row, data) for _, data in found]
            for found in self._select("data", list(queries))
        ]

    def ownerships(self, query: Query) -> list[Ownership]:
        start = f"CASE WHEN length(data) > {ROW_TAIL} THEN length(data) - {ROW_TAIL} ELSE 1 END"
        [found] = self._select(f"id, substr(data, {start})", [query])
        return [decode_ownership(_unescape(run_id), tail) for _, run_id, tail in found]

    def position(self, run_id: str) -> int:
        [[(position, _)]] = self._select("id", [Query(ids=[run_id])])
        return int(position)

    def _select(self, columns: str, queries: Sequence[Query]) -> list[list[Any]]:
        """Return, for each query, the position and these columns of the runs that match."""
        asked = [
            [self._db.execute(*_select_runs(columns, piece)) for piece in _pieces(query)]
            for query in queries
        ]
        return [
            sorted(_fetch(answers), reverse=query.newest_first)[: query.limit]
            for query, answers in zip(queries, asked, strict=True)
        ]

    def put_run(self, row: RunRow) -> None:
        last, self._last = self._last, row
        self.written.append(row)
        mark, text = mark_of(row), encode_row(row)
        self._keep(row, text)
        if last and (last.id, last.status, mark_of(last)) == (row.id, row.status, mark):
            # Setting an indexed column, even to the same value, would write a page of its index.
            self._db.execute(statements.UPDATE_RUN, (text, escape(row.id)))
            return
        self._db.execute(
            statements.PUT_RUN,
            (
                *map(escape, (row.id, row.app, row.user, row.session_id)),
                row.parent_id and escape(row.parent_id),
                row.parent_call_id,
                row.status,
                mark,
                text,
            ),
        )

    def _keep(self, row: RunRow, text: str) -> None:
        """Remember the row of a run that is owned here, so that `run` need not decode it."""
        rows, claims = self._holder.rows, self._holder.claims
        rows.pop(row.id, None)
        # A run's last write removes its entry. Runs that were lost have none, and would pile up.
        if len(rows) > 2 * len(claims):
            rows.clear()
        if row.owner in claims:
            rows[row.id] = text, row

    def delete_runs(self, run_ids: Collection[str]) -> None:
        for keys in _chunks(map(escape, run_ids)):
            for table, column in (("events", "run_id"), ("calls", "run_id"), ("runs", "id")):
                self._db.execute(f"DELETE FROM {table} WHERE {column} {_among(keys)}", keys)
            self._db.execute(f"DELETE FROM {_EFFECTS} AND user_id {_among(keys)}", keys)
            self.deleted, self._last = True, None
            self._holder.media.clear()  # Deleted data must not stay in memory either.
            self._holder.rows.clear()

    def events(self, run_id: str, after: int = 0, limit: int | None = None) -> list[Event]:
        found = self._db.execute(
            "SELECT data FROM events WHERE run_id = ? AND seq > ? ORDER BY seq LIMIT ?",
            (escape(run_id), min(after, _MAX_INTEGER), _MAX_INTEGER if limit is None else limit),
        )
        return [_decode(self._holder.media.decode, data) for (data,) in found.fetchall()]

    def events_of(self, wanted: Mapping[str, Collection[int] | None]) -> dict[str, list[Event]]:
        select = "SELECT run_id, seq, data FROM events WHERE {} ORDER BY run_id, seq".format
        whole = (escape(run_id) for run_id, seqs in wanted.items() if seqs is None)
        answers = [
            self._db.execute(select(f"run_id {_among(keys)}"), keys) for keys in _chunks(whole)
        ]
        for picks in _chunks((escape(run_id), seqs) for run_id, seqs in wanted.items() if seqs):
            numbers = (", ".join(f"{seq:d}" for seq in sorted(seqs)) for _, seqs in picks)
            terms = " OR ".join(f"(run_id = ? AND seq IN ({each}))" for each in numbers)
            answers.append(self._db.execute(select(terms), [key for key, _ in picks]))
        found: dict[str, list[Event]] = {run_id: [] for run_id in wanted}
        for key, _, data in _fetch(answers):
            found[_unescape(key)].append(_decode(self._holder.media.decode, data))
        return found

    def small_first_events(self, run_ids: Collection[str], max_size: int) -> dict[str, Event]:
        select = f"SELECT run_id, data FROM events WHERE seq = 1 AND length(data) <= {max_size:d}"
        answers = [
            self._db.execute(f"{select} AND run_id {_among(keys)}", keys)
            for keys in _chunks(map(escape, run_ids))
        ]
        decode = self._holder.media.decode
        return {_unescape(key): _decode(decode, data) for key, data in _fetch(answers)}

    def add_events(self, run_id: str, events: Sequence[Event]) -> None:
        key = escape(run_id)
        self._db.executemany(
            statements.ADD_EVENT,
            [(key, event.seq, self._holder.media.encode(event)) for event in events],
        )

    def calls(self, run_id: str) -> list[CallRow]:
        found = self._db.execute(statements.SELECT_CALLS, (escape(run_id),))
        return [_to_call(*columns) for columns in found.fetchall()]

    def calls_of(self, run_ids: Collection[str]) -> dict[str, list[CallRow]]:
        select = "SELECT position, run_id, call_id, tool, status, attempts, phase, author, branch"
        found: dict[str, list[CallRow]] = {run_id: [] for run_id in run_ids}
        answers = [
            self._db.execute(f"{select} FROM calls WHERE run_id {_among(keys)} ORDER BY 2, 1", keys)
            for keys in _chunks(map(escape, found))
        ]
        for _, key, *columns in _fetch(answers):
            found[_unescape(key)].append(_to_call(*columns))
        return found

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

    def effect(self, run_id: str, key: str) -> EffectRow | None:
        select = f"SELECT data FROM {_EFFECTS} AND user_id = ? AND name = ?"
        found = self._db.execute(select, (escape(run_id), escape(key))).fetchall()
        return _decode(decode_effect, found[0][0]) if found else None

    def effects_of(self, run_ids: Collection[str]) -> dict[str, list[EffectRow]]:
        select = f"SELECT data FROM {_EFFECTS} AND user_id {{}} ORDER BY user_id, name".format
        found: dict[str, list[EffectRow]] = {run_id: [] for run_id in run_ids}
        answers = [
            self._db.execute(select(_among(keys)), keys) for keys in _chunks(map(escape, found))
        ]
        for effect in in_order_of_starts(_decode(decode_effect, row[0]) for row in _fetch(answers)):
            found[effect.run_id].append(effect)
        return found

    def put_effects(self, effects: Iterable[EffectRow]) -> None:
        self._db.executemany(
            statements.PUT_EFFECT,
            [(escape(effect.run_id), effect.key, encode_effect(effect)) for effect in effects],
        )

    def shared(self, app: str, user: str) -> dict[str, Any]:
        app_key = escape(app)
        found = self._db.execute(statements.SELECT_SHARED, (app_key, app_key, escape(user)))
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


def _pieces(query: Query) -> list[Query]:
    """Split a query whose set is too large for one statement. An empty set needs none."""
    if query.ids is not None:
        return [query._replace(ids=ids) for ids in _chunks(sorted(set(query.ids)))]
    if query.parent_ids is not None:
        return [query._replace(parent_ids=ids) for ids in _chunks(sorted(set(query.parent_ids)))]
    if query.parent_call_ids is not None:
        chunks = _chunks(sorted(set(query.parent_call_ids)))
        return [query._replace(parent_call_ids=ids) for ids in chunks]
    return [query]


def _select_runs(columns: str, query: Query) -> tuple[str, list[Any]]:
    terms, indexed = ["TRUE"], _index_for(query)
    values: list[Any] = []

    def add(column: str, test: str, given: Iterable[str] = ()) -> None:
        # IS TRUE keeps the planner off a worse index, and leaves its estimates as they are.
        known = indexed.get(column)
        terms.append(f"{known} {test}" if known else f"({column} {test}) IS TRUE")
        values.extend(given)

    for column, name in (
        ("app", query.app),
        ("user_id", query.user),
        ("session_id", query.session_id),
        ("parent_id", query.parent_id),
    ):
        if name is not None:
            add(column, "= ?", [escape(name)])
    for column, names in (("id", query.ids), ("parent_id", query.parent_ids)):
        if names is not None:
            add(column, _among(names), map(escape, names))
    for column, words in (
        ("parent_call_id", query.parent_call_ids),
        ("status", query.statuses),
        ("reason", query.marks),
    ):
        if words is not None:
            add(column, _among(words), words)
    if query.marks_between is not None:
        add("reason", "BETWEEN ? AND ?", query.marks_between)
    if query.roots:
        add("parent_id", "IS NULL")
    if query.newest_of_session:
        # IS FALSE makes the database look up each run by itself. A join might read the whole index.
        more = " AND newer.parent_id IS NULL" * query.roots
        terms.append(f"({_HAS_NEWER.format(more=more)}) IS FALSE")
    order, beyond = ("DESC", "<") if query.newest_first else ("ASC", ">")
    beyond += "=" * query.inclusive
    if isinstance(query.after, int):
        terms.append(f"position {beyond} {query.after:d}")
    elif query.after is not None:
        terms.append(f"position {beyond} (SELECT position FROM runs WHERE id = ?)")
        values.append(escape(query.after))
    select = f"SELECT position, {columns} FROM runs WHERE {' AND '.join(terms)}"
    if query.limit is None:
        # Adding 0 keeps PostgreSQL from going through all runs, just to have these in order.
        return f"{select} ORDER BY position + 0", values
    by = f"position {order}" if query.marks_between is None else "reason"
    return f"{select} ORDER BY {by} LIMIT {min(query.limit, _MAX_INTEGER):d}", values


def _index_for(query: Query) -> dict[str, str]:
    """Return the columns of the index with the fewest likely matches, and how it spells them."""
    if query.ids is not None:
        return {"id": "id"}
    if query.parent_id is not None or query.parent_ids is not None:
        return {"parent_id": "parent_id"}
    if query.session_id is not None:
        return {"session_id": "session_id", "user_id": "user_id"}
    if query.marks is not None or query.marks_between is not None:
        return {"reason": "reason", "status": "status || ''"}
    # Nearly all of a store's runs are finished, so a final status narrows less than a user does.
    if query.statuses is not None and (query.user is None or set(FINAL).isdisjoint(query.statuses)):
        return {"status": "status"}
    return {"app": "app"} if query.user is None else {"user_id": "user_id"}


def _chunks(items: Iterable[T]) -> list[list[T]]:
    listed = list(items)
    return [listed[at : at + _VALUES_AT_ONCE] for at in range(0, len(listed), _VALUES_AT_ONCE)]


def _among(values: Collection[str]) -> str:
    return f"IN ({', '.join('?' * len(values)) or 'NULL'})"


def _fetch(answers: Iterable[Rows]) -> list[Any]:
    return [row for answer in answers for row in answer.fetchall()]


def _to_call(*columns: Any) -> CallRow:
    call_id, tool, status, attempts, phase, author, branch = columns
    receipt = Receipt(call_id=call_id, tool=_unescape(tool), status=status, attempts=attempts)
    return CallRow(receipt, phase, _unescape(author), _unescape(branch))


def escape(name: str) -> str:
    """Escape a name as JSON does, because databases refuse NUL and lone surrogates."""
    return encode_basestring_ascii(name)[1:-1]


def _unescape(text: str) -> str:
    name: str = _decode(loads, f'"{text}"') if "\\" in text else text
    return name


def _decode(decoder: Callable[[str], T], text: str) -> T:
    try:
        return decoder(text)
    except UnknownKind as kind:
        too_new = StoreError(
            f"the store holds a {kind}, which a later trioagent has written: upgrade trioagent"
        )
        too_new._is_refusal = too_new._needs_upgrade = True
        raise too_new from None
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise DamagedRow("it holds a row that cannot be read") from error
