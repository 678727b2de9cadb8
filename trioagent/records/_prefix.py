"""A snapshot of a growing list that costs nothing to take."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar, overload

T = TypeVar("T")


class Prefix(Sequence[T]):
    """A list that is only ever appended to, frozen at its present length, and then `tail`."""

    __slots__ = ("_items", "_length", "_tail")

    def __init__(self, items: list[T], tail: tuple[T, ...]) -> None:
        self._items = items
        self._length = len(items)
        self._tail = tail

    def __len__(self) -> int:
        return self._length + len(self._tail)

    def __iter__(self) -> Iterator[T]:
        return itertools.chain(itertools.islice(self._items, self._length), self._tail)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        index = range(len(self))[index]
        return self._items[index] if index < self._length else self._tail[index - self._length]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))
