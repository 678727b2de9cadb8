"""Keeping the latest of what tools emit, in bounded memory.

`emit` never waits, so a tool can outrun both its readers and its model. The oldest updates are
then dropped, and the model is told how many it has missed.
"""

import collections
import threading
from typing import Generic, NamedTuple, TypeVar

import attrs

from ..records._events import ToolUpdate

T = TypeVar("T")


class ShownUpdate(NamedTuple):
    """An update for readers, with its place among the stored events."""

    update: ToolUpdate
    # The `seq` of the event before it, and how many events its owner's block had stored by then.
    seq: int
    events_in_block: int = 0


@attrs.define(eq=False, repr=False)
class Latest(Generic[T]):
    """Items numbered from 0, of which the oldest are dropped. Any thread may add."""

    _max_count: int
    _max_size: int
    count: int = 0
    _size: int = 0
    _items: collections.deque[tuple[T, int]] = attrs.Factory(collections.deque)
    _lock: threading.Lock = attrs.Factory(threading.Lock)

    def add(self, item: T, size: int) -> None:
        with self._lock:
            self._items.append((item, size))
            self._size += size
            self.count += 1
            while len(self._items) > self._max_count or self._size > self._max_size:
                self._size -= self._items.popleft()[1]

    def first_from(self, number: int) -> tuple[int, T] | None:
        """Return the oldest item that is kept and has at least this number, with its number."""
        with self._lock:
            oldest = self.count - len(self._items)
            number = max(number, oldest)
            return (number, self._items[number - oldest][0]) if number < self.count else None

    def take(self) -> tuple[tuple[T, ...], int]:
        """Start afresh, and return the items that were kept and how many were dropped."""
        with self._lock:
            items = tuple([item for item, _ in self._items])
            dropped, self.count, self._size = self.count - len(items), 0, 0
            self._items.clear()
            return items, dropped
