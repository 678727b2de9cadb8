"""This module has the store that keeps runs in memory, for as long as its object lives.

A transaction runs in the caller's task from start to end without an `await`, so nothing can come
between its steps. If its job raises, the changes are undone in reverse order.
"""

import bisect
import heapq
import itertools
import math
import operator
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import trio

from ..records._calls import CallRow
from ..records._codec import decode_event, encode_event, stored_size
from ..records._effects import EffectRow, in_order_of_starts
from ..records._events import Event
from ..records._marks import mark_of
from ..records._rows import Ownership, RunRow
from ..records._state import Change
from ..records._values import dumps, loads
from ._kept_media import Apart
from ._store import Query, Store, T, Transaction, owner_of_key

# A field of a run and a value of it. Every run is also listed under `_ALL`.
_Key = tuple[str, str | None]
_ALL: _Key = "all", ""


class MemoryStore(Store):
    """Keeps runs in memory, for as long as this object lives. Runners can share one.

    Its leases go by Trio's clock, so a test can move them with a `MockClock`.
    """

    _poll_interval = math.inf
    _transaction_timeout = 30.0
    _timeout = 0.0
    _is_shared = False

    def __init__(self) -> None:
        super().__init__(trio.current_time)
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
        result = self._run(job)
        # Only a read lets other tasks run. Yielding after each write too would make a round take
        # a tenth longer.
        if not write:
            await trio.lowlevel.cancel_shielded_checkpoint()
        return result

    def _write_blocking(self, job: Callable[[Transaction], T], seconds: float) -> T:
        return self._run(job)

    def _run(self, job: Callable[[Transaction], T]) -> T:
        tx = _MemoryTransaction(self)
        try:
            result = job(tx)
        except BaseException:
            for undo, *args in reversed(tx.undo):
                undo(*args)
            raise
        if tx.written:
            self._watcher(tx.written)
        return result


def _to_event(stored: str | Apart) -> Event:
    return decode_event(stored) if isinstance(stored, str) else stored.event()


class _MemoryTransaction:
    """A `Transaction` that changes the tables in place, and notes how to undo each change."""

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

    def is_own(self, owner: str) -> bool:
        # Trio's clock steps only when a test moves it, and that test wants the lease to lapse.
        return False

    def steady_for(self, at_least: float) -> float:
        return self._store._disruptions.steady_for(at_least)

    def run(self, run_id: str) -> RunRow | None:
        return self._tables.runs.rows.get(run_id)

    def runs(self, query: Query) -> Iterator[RunRow]:
        return itertools.islice(self._tables.runs.matching(query), query.limit)

    def runs_of_each(self, queries: Iterable[Query]) -> list[list[RunRow]]:
        return [list(self.runs(query)) for query in queries]

    def ownerships(self, query: Query) -> list[Ownership]:
        return [Ownership(row.id, row.owner, row.lease, row.seen_at) for row in self.runs(query)]

    def position(self, run_id: str) -> int:
        return self._tables.runs.positions[run_id]

    def put_run(self, row: RunRow) -> None:
        runs = self._tables.runs
        before = runs.put(row)
        self.undo.append((runs.remove, row.id) if before is None else (runs.put, before))
        self.written.append(row)

    def delete_runs(self, run_ids: Collection[str]) -> None:
        tables = self._tables
        for run_id in run_ids:
            self.undo.append((tables.runs.add, *tables.runs.remove(run_id)))
            self._remove(tables.events, run_id)
            self._remove(tables.calls, run_id)
            self._remove(tables.effects, run_id)

    def events(self, run_id: str, after: int = 0, limit: int | None = None) -> list[Event]:
        end = None if limit is None else after + limit
        return list(map(_to_event, self._tables.events.get(run_id, [])[after:end]))

    def events_of(self, wanted: Mapping[str, Collection[int] | None]) -> dict[str, list[Event]]:
        found = {}
        for run_id, seqs in wanted.items():
            texts = self._tables.events.get(run_id, [])
            if seqs is not None:
                texts = [texts[seq - 1] for seq in sorted(seqs) if seq <= len(texts)]
            found[run_id] = list(map(_to_event, texts))
        return found

    def small_first_events(self, run_ids: Collection[str], max_size: int) -> dict[str, Event]:
        firsts = (event for run_id in run_ids for event in self.events(run_id, limit=1))
        return {event.run_id: event for event in firsts if stored_size(event) <= max_size}

    def add_events(self, run_id: str, events: Sequence[Event]) -> None:
        stored = self._tables.events.setdefault(run_id, [])
        self.undo.append((operator.delitem, stored, slice(len(stored), None)))
        stored += [Apart.of(event) or encode_event(event) for event in events]

    def calls(self, run_id: str) -> list[CallRow]:
        return list(self._tables.calls.get(run_id, {}).values())

    def calls_of(self, run_ids: Collection[str]) -> dict[str, list[CallRow]]:
        return {run_id: self.calls(run_id) for run_id in run_ids}

    def put_calls(self, run_id: str, calls: Iterable[CallRow]) -> None:
        for call in calls:
            self._set(self._tables.calls.setdefault(run_id, {}), call.receipt.call_id, call)

    def effect(self, run_id: str, key: str) -> EffectRow | None:
        return self._tables.effects.get(run_id, {}).get(key)

    def effects_of(self, run_ids: Collection[str]) -> dict[str, list[EffectRow]]:
        effects = self._tables.effects
        return {run_id: in_order_of_starts(effects.get(run_id, {}).values()) for run_id in run_ids}

    def put_effects(self, effects: Iterable[EffectRow]) -> None:
        for effect in effects:
            self._set(self._tables.effects.setdefault(effect.run_id, {}), effect.key, effect)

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


class _Tables:
    """All that a memory store holds."""

    def __init__(self) -> None:
        self.runs = _IndexedRuns()
        # Events and values are kept as text, so that nobody who holds one can change what is
        # stored.
        self.events: dict[str, list[str | Apart]] = {}
        self.shared: dict[tuple[str, str], dict[str, str]] = {}
        self.calls: dict[str, dict[str, CallRow]] = {}
        self.effects: dict[str, dict[str, EffectRow]] = {}


class _IndexedRuns:
    """The rows of the runs, indexed so that a listing costs the same however many there are.

    A run's position is its number in the order of creation.
    """

    def __init__(self) -> None:
        self.rows: dict[str, RunRow] = {}
        self._counter = itertools.count()
        self.positions: dict[str, int] = {}
        self._ids: dict[int, str] = {}
        # For each field and value, this holds the sorted positions of the runs that have it.
        self._index: dict[_Key, list[int]] = {}
        # The marks that any run has, sorted.
        self._marks: list[str] = []

    def put(self, row: RunRow) -> RunRow | None:
        """Add or replace a row, and return the row that it replaces."""
        before = self.rows.get(row.id)
        if before is None:
            self.add(row, next(self._counter))
            return None
        self.rows[row.id] = row
        if before.status != row.status or mark_of(before) != mark_of(row):
            self._remove_from_index(_changing_keys(before), self.positions[row.id])
            self._add_to_index(_changing_keys(row), self.positions[row.id])
        return before

    def add(self, row: RunRow, position: int) -> None:
        self.rows[row.id], self.positions[row.id], self._ids[position] = row, position, row.id
        self._add_to_index(_keys(row), position)

    def remove(self, run_id: str) -> tuple[RunRow, int]:
        """Remove a row, and return what `add` needs to put it back."""
        row, position = self.rows.pop(run_id), self.positions.pop(run_id)
        del self._ids[position]
        self._remove_from_index(_keys(row), position)
        return row, position

    def matching(self, query: Query) -> Iterator[RunRow]:
        if isinstance(query.after, str) and query.after not in self.positions:
            return
        for position in self._candidates(query):
            row = self.rows[self._ids[position]]
            if (
                (query.parent_call_ids is None or row.parent_call_id in query.parent_call_ids)
                and query.app in (None, row.app)
                and query.user in (None, row.user)
                and query.session_id in (None, row.session_id)
                and query.parent_id in (None, row.parent_id)
                and (query.statuses is None or row.status in query.statuses)
                and (query.marks is None or mark_of(row) in query.marks)
                and not (query.roots and row.parent_id)
                and not (query.newest_of_session and self._has_newer(row, query.roots))
            ):
                yield row

    def _candidates(self, query: Query) -> Iterator[int]:
        if query.marks_between is not None:
            lowest, highest = query.marks_between
            marks = self._marks
            places = range(bisect.bisect_left(marks, lowest), bisect.bisect_right(marks, highest))
            return (position for place in places for position in self._index["mark", marks[place]])
        walks = [self._walk(positions, query) for positions in self._narrowest_lists(query)]
        return (
            walks[0] if len(walks) == 1 else iter(heapq.merge(*walks, reverse=query.newest_first))
        )

    def _has_newer(self, row: RunRow, roots: bool) -> bool:
        newer = Query(*row.session, after=row.id, roots=roots)
        return next(self.matching(newer), None) is not None

    def _narrowest_lists(self, query: Query) -> list[list[int]]:
        """Return the index's lists of positions for the filter that the fewest runs pass."""
        index = self._index
        if query.ids is not None:
            return [sorted({self.positions[each] for each in query.ids if each in self.positions})]
        if query.parent_ids is not None:
            lists = (index.get(("parent", each), ()) for each in set(query.parent_ids))
            return [sorted(itertools.chain.from_iterable(lists))]
        choices = [[index.get(_ALL, [])]]
        for key in (
            ("session", query.session_id),
            ("parent", query.parent_id),
            ("user", query.user),
            ("app", query.app),
        ):
            if key[1] is not None:
                if key not in index:
                    return [[]]
                choices.append([index[key]])
        for field, values in (
            ("status", query.statuses),
            ("mark", query.marks),
            ("call", query.parent_call_ids),
        ):
            if values is not None:
                choices.append([index.get((field, value), []) for value in values])
        return min(choices, key=lambda lists: sum(map(len, lists)))

    def _walk(self, positions: Sequence[int], query: Query) -> Iterator[int]:
        """Yield sorted positions in the query's direction, starting from its `after`."""
        places = range(len(positions))
        if query.after is not None:
            start = query.after if isinstance(query.after, int) else self.positions[query.after]
            is_left = query.newest_first != query.inclusive
            cut = (bisect.bisect_left if is_left else bisect.bisect_right)(positions, start)
            places = places[:cut] if query.newest_first else places[cut:]
        return map(positions.__getitem__, places[::-1] if query.newest_first else places)

    def _add_to_index(self, keys: Iterable[_Key], position: int) -> None:
        for key in keys:
            if key[1] is not None:
                if key[0] == "mark" and key not in self._index:
                    bisect.insort(self._marks, key[1])
                bisect.insort(self._index.setdefault(key, []), position)

    def _remove_from_index(self, keys: Iterable[_Key], position: int) -> None:
        for key in keys:
            if positions := self._index.get(key):
                del positions[bisect.bisect_left(positions, position)]
                if not positions:
                    del self._index[key]
                    if key[0] == "mark":
                        del self._marks[bisect.bisect_left(self._marks, key[1] or "")]


def _keys(row: RunRow) -> tuple[_Key, ...]:
    fixed = ("app", row.app), ("user", row.user), ("session", row.session_id)
    nested = ("parent", row.parent_id), ("call", row.parent_call_id)
    return _ALL, *fixed, *nested, *_changing_keys(row)


def _changing_keys(row: RunRow) -> tuple[_Key, ...]:
    return ("status", row.status), ("mark", mark_of(row))
