"""A store that lives as long as its object."""

import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import trio

from ..records._codec import decode_event, encode_event
from ..records._events import Event
from ..records._record import CallRow, RunRow
from ..records._state import Change
from ..records._values import dumps, loads
from ._memory_runs import Runs
from ._store import Query, Store, T, Transaction, owner_of_key


class _Tables:
    def __init__(self) -> None:
        self.runs = Runs()
        # Kept as text, so that nobody who holds an event or a value can change what is stored.
        self.events: dict[str, list[str]] = {}
        self.shared: dict[tuple[str, str], dict[str, str]] = {}
        self.calls: dict[str, dict[str, CallRow]] = {}


class MemoryStore(Store):
    """Keeps runs in memory, for as long as this object lives. Runners can share one.

    Its leases go by Trio's clock, so a test can move them with a `MockClock`.
    """

    _poll_interval = math.inf
    _transaction_timeout = 30.0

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
            for undo, *args in reversed(tx.undo):
                undo(*args)
            raise
        if tx.written:
            self._watcher(tx.written)
        if not write:  # For a write, it would cost a round a tenth of its time.
            await trio.lowlevel.cancel_shielded_checkpoint()
        return result


class _MemoryTransaction:
    __slots__ = ("_store", "_tables", "undo", "written")

    def __init__(self, store: MemoryStore) -> None:
        self._store = store
        self._tables = store._tables
        self.undo: list[tuple[Any, ...]] = []  # Each is a function, then its arguments.
        self.written: list[RunRow] = []

    def now(self) -> float:
        return trio.current_time() + self._store._offset

    def is_alive(self, owner: str) -> bool:
        return owner in self._store._claims

    def run(self, run_id: str) -> RunRow | None:
        return self._tables.runs.rows.get(run_id)

    def runs(self, query: Query) -> Iterator[RunRow]:
        return self._tables.runs.matching(query)

    def put_run(self, row: RunRow) -> None:
        runs = self._tables.runs
        before = runs.put(row)
        self.undo.append((runs.remove, row.id) if before is None else (runs.put, before))
        self.written.append(row)

    def delete_run(self, run_id: str) -> None:
        tables = self._tables
        self.undo.append((tables.runs.add, *tables.runs.remove(run_id)))
        self._remove(tables.events, run_id)
        self._remove(tables.calls, run_id)

    def events(self, run_id: str, after: int = 0, limit: int | None = None) -> list[Event]:
        end = None if limit is None else after + limit
        return [decode_event(text) for text in self._tables.events.get(run_id, [])[after:end]]

    def add_events(self, run_id: str, events: Sequence[Event]) -> None:
        stored = self._tables.events.setdefault(run_id, [])
        self.undo.append((operator.delitem, stored, slice(len(stored), None)))
        stored.extend(map(encode_event, events))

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
            self.undo.append((operator.setitem, mapping, key, mapping[key]))
        else:
            self.undo.append((operator.delitem, mapping, key))
        mapping[key] = value

    def _remove(self, mapping: dict[str, T], key: str) -> None:
        if key in mapping:
            self.undo.append((operator.setitem, mapping, key, mapping.pop(key)))
