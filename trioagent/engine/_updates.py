"""Keeping the latest of what tools emit, in bounded memory.

`emit` never waits, so a tool can outrun both its readers and its model. The oldest updates are
then dropped, and the model is told how many it has missed.
"""

import collections
import threading
from typing import Generic, TypeVar

T = TypeVar("T")


class Latest(Generic[T]):
    """Items numbered from 0, of which the oldest are dropped. Any thread may add."""

    __slots__ = ("_items", "_lock", "_max_count", "_max_size", "_size", "count")

    def __init__(self, max_count: int, max_size: int) -> None:
        self.count = 0
        self._items: collections.deque[tuple[T, int]] = collections.deque()
        self._max_count = max_count
        self._max_size = max_size
        self._size = 0
        self._lock = threading.Lock()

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
