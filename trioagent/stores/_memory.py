"""A store that lives as long as its object."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import trio

from ..records._codec import decode_event, encode_event
from ..records._events import Event
from ..records._record import CallRow, RunRow
from ..records._state import Change
from ..records._values import dumps, loads
from ._store import Query, Store, T, Transaction, owner_of_key


class _Tables:
    def __init__(self) -> None:
        self.rows: dict[str, RunRow] = {}
        self.by_session: dict[str, list[str]] = {}
        self.by_parent: dict[str, list[str]] = {}
        # Kept as text, so that nobody who holds an event or a value can change what is stored.
        self.events: dict[str, list[str]] = {}
        self.shared: dict[tuple[str, str], dict[str, str]] = {}
        self.calls: dict[str, dict[str, CallRow]] = {}


class MemoryStore(Store):
    """Keeps runs in memory, for as long as this object lives. Runners can share one.

    Its leases go by Trio's clock, so a test can move them with a `MockClock`.
    """

    _poll_interval = math.inf
    _patience = 30.0

    def __init__(self) -> None:
        super().__init__()
        self._tables = _Tables()
        self._closed_at = 0.0

    def __repr__(self) -> str:
        return "MemoryStore()"

    async def _open(self, watcher: Callable[[Sequence[RunRow]], None]) -> None:
        await super()._open(watcher)
        # Each `trio.run` starts its clock somewhere else, and this one must not go back.
        self._offset = max(time.time(), self._closed_at) - trio.current_time()

    async def _close(self) -> None:
        self._closed_at = trio.current_time() + self._offset

    @trio.lowlevel.enable_ki_protection
    async def _transact(self, job: Callable[[Transaction], T], *, write: bool) -> T:
        tx = _MemoryTransaction(self)
        try:
            result = job(tx)
        except BaseException:
            for undo in reversed(tx.undo):
                undo()
            raise
        if tx.written:
            self._watcher(tx.written)
        await trio.lowlevel.cancel_shielded_checkpoint()
        return result


class _MemoryTransaction:
    __slots__ = ("_deleted", "_store", "_tables", "undo", "written")

    def __init__(self, store: MemoryStore) -> None:
        self._store = store
        self._tables = store._tables
        self._deleted = False
        self.undo: list[Callable[[], object]] = []
        self.written: list[RunRow] = []

    def now(self) -> float:
        return trio.current_time() + self._store._offset

    def is_alive(self, owner: str) -> bool:
        return owner in self._store._claims

    def run(self, run_id: str) -> RunRow | None:
        return self._tables.rows.get(run_id)

    def runs(self, query: Query) -> Iterator[RunRow]:
        tables = self._tables
        ids: Sequence[str] | dict[str, RunRow] = tables.rows
        # An index need not hold the run that `after` names.
        if query.after is None and query.session_id is not None:
            ids = tables.by_session.get(query.session_id, ())
        elif query.after is None and query.parent_id is not None:
            ids = tables.by_parent.get(query.parent_id, ())
        ordered = reversed(ids) if query.newest_first else iter(ids)
        if query.after is not None:
            ordered = itertools.dropwhile(lambda run_id: run_id != query.after, ordered)
            next(ordered, None)
        for run_id in ordered:
            row = tables.rows[run_id]
            if (
                query.app in (None, row.app)
                and query.user in (None, row.user)
                and query.session_id in (None, row.session_id)
                and query.parent_id in (None, row.parent_id)
                and (query.statuses is None or row.status in query.statuses)
                and (query.reasons is None or type(row.reason).__name__ in query.reasons)
            ):
                yield row

    def put_run(self, row: RunRow) -> None:
        tables = self._tables
        if row.id not in tables.rows:
            self._append(tables.by_session.setdefault(row.session_id, []), row.id)
            if row.parent_id is not None:
                self._append(tables.by_parent.setdefault(row.parent_id, []), row.id)
        self._set(tables.rows, row.id, row)
        self.written.append(row)

    def delete_run(self, run_id: str) -> None:
        tables = self._tables
        row = tables.rows[run_id]
        # The order of `rows` is that of creation, so undoing must not put the row last.
        if not self._deleted:
            self._deleted = True
            self.undo.append(functools.partial(_refill, tables.rows, dict(tables.rows)))
        del tables.rows[run_id]
        self._unlist(tables.by_session, row.session_id, run_id)
        if row.parent_id is not None:
            self._unlist(tables.by_parent, row.parent_id, run_id)
        self._remove(tables.events, run_id)
        self._remove(tables.calls, run_id)

    def events(self, run_id: str, after: int = 0, limit: int | None = None) -> list[Event]:
        end = None if limit is None else after + limit
        return [decode_event(text) for text in self._tables.events.get(run_id, [])[after:end]]

    def add_events(self, run_id: str, events: Sequence[Event]) -> None:
        stored = self._tables.events.setdefault(run_id, [])
        for event in events:
            self._append(stored, encode_event(event))

    def calls(self, run_id: str) -> list[CallRow]:
        return list(self._tables.calls.get(run_id, {}).values())

    def put_calls(self, run_id: str, calls: Iterable[CallRow]) -> None:
        for call in calls:
            self._set(self._tables.calls.setdefault(run_id, {}), call.receipt.call_id, call)

    def shared(self, app: str, user: str) -> dict[str, Any]:
        if not (shared := self._tables.shared):
            return {}
        texts = shared.get((app, ""), {}) | shared.get((app, user), {})
        return {key: loads(texts[key]) for key in sorted(texts)}

    def change_shared(self, app: str, user: str, change: Change) -> None:
        for key in (*change.delta, *change.removed):
            texts = self._tables.shared.setdefault((app, owner_of_key(key, user)), {})
            if key in change.delta:
                self._set(texts, key, dumps(change.delta[key]))
            else:
                self._remove(texts, key)

    def _set(self, mapping: dict[str, T], key: str, value: T) -> None:
        if key in mapping:
            self.undo.append(functools.partial(mapping.__setitem__, key, mapping[key]))
        else:
            self.undo.append(functools.partial(mapping.pop, key))
        mapping[key] = value

    def _append(self, items: list[str], item: str) -> None:
        self.undo.append(items.pop)
        items.append(item)

    def _remove(self, mapping: dict[str, T], key: str) -> None:
        if key in mapping:
            self.undo.append(functools.partial(mapping.__setitem__, key, mapping.pop(key)))

    def _unlist(self, index: dict[str, list[str]], key: str, run_id: str) -> None:
        if others := [other for other in index[key] if other != run_id]:
            self._set(index, key, others)
        else:
            self._remove(index, key)


def _refill(rows: dict[str, RunRow], with_rows: dict[str, RunRow]) -> None:
    rows.clear()
    rows.update(with_rows)
