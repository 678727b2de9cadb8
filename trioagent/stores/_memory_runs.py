"""The memory store's runs, indexed so that a listing costs the same however many there are."""

import bisect
import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence

from ..records._record import RunRow
from ._store import Query

_Key = tuple[str, str | None]
_ALL: _Key = "all", ""


class Runs:
    def __init__(self) -> None:
        self.rows: dict[str, RunRow] = {}
        self._counter = itertools.count()
        self._positions: dict[str, int] = {}
        self._ids: dict[int, str] = {}
        # By field and value, the positions of the runs that have it, in order.
        self._index: dict[_Key, list[int]] = {}

    def put(self, row: RunRow) -> RunRow | None:
        """Return the row that it replaces."""
        before = self.rows.get(row.id)
        if before is None:
            self.add(row, next(self._counter))
            return None
        self.rows[row.id] = row
        if before.status != row.status or before.reason is not row.reason:
            self._unlist(_changing_keys(before), self._positions[row.id])
            self._list(_changing_keys(row), self._positions[row.id])
        return before

    def add(self, row: RunRow, position: int) -> None:
        self.rows[row.id], self._positions[row.id], self._ids[position] = row, position, row.id
        self._list(_keys(row), position)

    def remove(self, run_id: str) -> tuple[RunRow, int]:
        """Return what `add` needs to put it back."""
        row, position = self.rows.pop(run_id), self._positions.pop(run_id)
        del self._ids[position]
        self._unlist(_keys(row), position)
        return row, position

    def matching(self, query: Query) -> Iterator[RunRow]:
        if query.after is not None and query.after not in self._positions:
            return
        parts = [self._walk(positions, query) for positions in self._fewest(query)]
        merged = parts[0] if len(parts) == 1 else heapq.merge(*parts, reverse=query.newest_first)
        for position in merged:
            row = self.rows[self._ids[position]]
            if (
                (query.parent_call_ids is None or row.parent_call_id in query.parent_call_ids)
                and query.app in (None, row.app)
                and query.user in (None, row.user)
                and query.session_id in (None, row.session_id)
                and query.parent_id in (None, row.parent_id)
                and (query.statuses is None or row.status in query.statuses)
                and (query.reasons is None or type(row.reason).__name__ in query.reasons)
            ):
                yield row

    def _fewest(self, query: Query) -> list[list[int]]:
        """Return the lists of the one filter that the fewest runs pass."""
        index = self._index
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
            ("reason", query.reasons),
            ("call", query.parent_call_ids),
        ):
            if values is not None:
                choices.append([index.get((field, value), []) for value in values])
        return min(choices, key=lambda lists: sum(map(len, lists)))

    def _walk(self, positions: Sequence[int], query: Query) -> Iterator[int]:
        places = range(len(positions))
        if query.after is not None and query.newest_first:
            places = places[: bisect.bisect_left(positions, self._positions[query.after])]
        elif query.after is not None:
            places = places[bisect.bisect_right(positions, self._positions[query.after]) :]
        return map(positions.__getitem__, places[::-1] if query.newest_first else places)

    def _list(self, keys: Iterable[_Key], position: int) -> None:
        for key in keys:
            if key[1] is not None:
                bisect.insort(self._index.setdefault(key, []), position)

    def _unlist(self, keys: Iterable[_Key], position: int) -> None:
        for key in keys:
            if positions := self._index.get(key):
                del positions[bisect.bisect_left(positions, position)]
                if not positions:
                    del self._index[key]


def _keys(row: RunRow) -> tuple[_Key, ...]:
    fixed = ("app", row.app), ("user", row.user), ("session", row.session_id)
    nested = ("parent", row.parent_id), ("call", row.parent_call_id)
    return _ALL, *fixed, *nested, *_changing_keys(row)


def _changing_keys(row: RunRow) -> tuple[_Key, ...]:
    return ("status", row.status), ("reason", type(row.reason).__name__ if row.reason else None)
