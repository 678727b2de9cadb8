"""The base of all readers of events, and the reader that takes a block's events from memory.

A reader is only a position. Nothing waits for it, so a slow reader cannot hold a run up, and one
that leaves its loop leaves nothing behind. It gets a copy of each event, so what it does to one
reaches neither the run nor another reader.
"""

import collections
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable

import trio
from trio.lowlevel import enable_ki_protection

from ..engine._journal import Journal
from ..records._events import Event, ModelMessage, private_copy
from ._deltas import DeltaTracker, Wanted


class EventCursor(AsyncIterator[Event]):
    """The iterator that every reader gets. A subclass says where the events come from.

    Each `__anext__` is a checkpoint, and a cancel never takes an event with it.
    """

    @abstractmethod
    def _take(self) -> Event | None:
        """Return the next event if it is at hand, and move past it."""

    @abstractmethod
    def _at_end(self) -> bool:
        """Return whether no more events will come, given that none is at hand."""

    @abstractmethod
    def _wait(self) -> Awaitable[object]:
        """Wait until there may be more."""

    @enable_ki_protection
    async def __anext__(self) -> Event:
        await trio.lowlevel.checkpoint_if_cancelled()
        if (event := self._take()) is not None or self._at_end():
            await trio.lowlevel.cancel_shielded_checkpoint()
        else:
            await self._wait()
        while event is None and (event := self._take()) is None:
            if self._at_end():
                raise StopAsyncIteration
            await self._wait()
        return event


class BlockCursor(EventCursor):
    """One block's stored events, with the deltas and updates that are never stored between them.

    However late it reads, the deltas before a model's message add up to that message.
    """

    def __init__(self, journal: Journal, is_over: Callable[[], bool], wanted: Wanted) -> None:
        self._journal, self._is_over = journal, is_over
        self._next_event = self._next_update = 0
        self._trackers: dict[str, DeltaTracker] = collections.defaultdict(
            lambda: DeltaTracker(wanted)
        )
        # A message, after the deltas that were missing before it.
        self._ready: collections.deque[Event] = collections.deque()

    def _at_end(self) -> bool:
        return self._is_over()

    def _wait(self) -> Awaitable[None]:
        return self._journal.readers.park()

    def _take(self) -> Event | None:
        if self._ready:
            return self._ready.popleft()
        journal = self._journal
        caught_up = self._next_event == len(journal.events)
        # Text goes first, or a fast emitter would keep it from a slower reader.
        for draft in journal.drafts.values() if caught_up else ():
            if (delta := self._trackers[draft.branch].more_of(draft)) is not None:
                return delta
        if journal.updates is not None and (found := journal.updates.first_from(self._next_update)):
            number, shown = found
            if shown.events_in_block <= self._next_event:
                self._next_update = number + 1
                return private_copy(shown.update)
        if caught_up:
            return None
        event = journal.events[self._next_event]
        self._next_event += 1
        if isinstance(event, ModelMessage):
            self._ready += self._trackers[event.branch].rest_of(event)
            del self._trackers[event.branch]
        self._ready.append(private_copy(event))
        return self._ready.popleft()
