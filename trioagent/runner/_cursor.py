"""Reading a run's events, from its block or from the store.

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
from ..engine._lease_keeper import LeaseKeeper
from ..models._reply import Draft
from ..records._codec import stored_size
from ..records._events import Event, ModelMessage, ReasoningDelta, TextDelta, private_copy
from ..stores._store import Transaction
from ..transactions._lookups import existing, is_owned

_PAGE = 256
# A reader that stalls keeps its page, so a page has at most this many bytes. The event that does
# not fit is read by itself, once it is asked for.
_PAGE_SIZE = 256 * 1024
_LARGE_READS = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("large reads")
_UTF_16 = "utf-16-le", "surrogatepass"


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


class StoreCursor(EventCursor):
    """A run's stored events, a page at a time. With `follow`, it goes on while the run is owned."""

    def __init__(self, keeper: LeaseKeeper, run_id: str, after: int, follow: bool) -> None:
        self._keeper, self._run_id, self._after, self._follow = keeper, run_id, after, follow
        # They were decoded for this reader, so they need no copy.
        self._page: collections.deque[Event] = collections.deque()
        self._found_the_end = False
        self._events_to_read = _PAGE
        self._next_may_be_large = False

    def _take(self) -> Event | None:
        return self._page.popleft() if self._page else None

    def _at_end(self) -> bool:
        # It is said only once, so a reader who comes back finds what has been stored since.
        found, self._found_the_end = self._found_the_end, False
        return found

    async def _wait(self) -> None:
        if self._next_may_be_large:
            async with _large_reads():
                self._add(await self._keeper.read(self._read_one))
            self._next_may_be_large = False
            return
        changed = self._keeper.change_event(self._run_id)
        events, owned, self._next_may_be_large = await self._keeper.read(self._read_page)
        self._add(events)
        if self._next_may_be_large:
            # What did not fit is read again, so the next page is no longer than this one.
            self._events_to_read = len(events) or 1
        elif events:
            self._events_to_read = min(2 * self._events_to_read, _PAGE)
        elif owned and self._follow:
            await self._keeper.wait_for_change(changed)
        else:
            self._found_the_end = True

    def _add(self, events: list[Event]) -> None:
        self._page.extend(events)
        self._after += len(events)

    def _read_page(self, tx: Transaction) -> tuple[list[Event], bool, bool]:
        """Return a page, whether the run is owned, and whether the next event did not fit."""
        owned = is_owned(tx, existing(tx, self._run_id))
        events, size = tx.events(self._run_id, self._after, self._events_to_read), 0
        for index, event in enumerate(events):
            if (size := size + stored_size(event)) > _PAGE_SIZE:
                return events[:index], owned, True
        return events, owned, False

    def _read_one(self, tx: Transaction) -> list[Event]:
        return tx.events(self._run_id, self._after, 1)


def _large_reads() -> trio.CapacityLimiter:
    """Return what keeps a crowd of readers from each having a large event in memory at once."""
    if (limiter := _LARGE_READS.get(None)) is None:
        _LARGE_READS.set(limiter := trio.CapacityLimiter(2))
    return limiter


class BlockCursor(EventCursor):
    """One block's stored events, with the deltas and updates that are never stored between them.

    However late it reads, the deltas before a model's message add up to that message.
    """

    def __init__(self, journal: Journal, is_over: Callable[[], bool]) -> None:
        self._journal, self._is_over = journal, is_over
        self._next_event = self._next_update = 0
        # For each branch, how much it has had of the next message's reasoning, and of its text.
        self._given: dict[str, tuple[_Given, _Given]] = collections.defaultdict(
            lambda: (_Given(ReasoningDelta), _Given(TextDelta))
        )

    def _at_end(self) -> bool:
        return self._is_over()

    def _wait(self) -> Awaitable[None]:
        return self._journal.readers.park()

    def _take(self) -> Event | None:
        journal = self._journal
        caught_up = self._next_event == len(journal.events)
        # Text goes first, or a fast emitter would keep it from a slower reader.
        for draft in journal.drafts.values() if caught_up else ():
            reasoning, text = self._given[draft.branch]
            if len(draft.reasoning) > reasoning.pieces:
                return reasoning.more_of(draft, draft.reasoning)
            if len(draft.text) > text.pieces:
                return text.more_of(draft, draft.text)
        if journal.updates is not None and (found := journal.updates.first_from(self._next_update)):
            number, (position, update) = found
            if position <= self._next_event:
                self._next_update = number + 1
                return private_copy(update)
        if caught_up:
            return None
        event = journal.events[self._next_event]
        if isinstance(event, ModelMessage):
            reasoning, text = self._given[event.branch]
            rest = reasoning.rest_of(event, event.reasoning) or text.rest_of(event, event.text)
            if rest is not None:
                return rest
            del self._given[event.branch]
        self._next_event += 1
        return private_copy(event)


class _Given:
    """How much a reader has had of the text, or of the reasoning, of a branch's next message."""

    __slots__ = ("_kind", "_units", "pieces")

    def __init__(self, kind: type[TextDelta | ReasoningDelta]) -> None:
        self.pieces = 0
        self._kind = kind
        # It counts UTF-16 units, because a character that came in two halves is stored joined.
        self._units = 0

    def more_of(self, draft: Draft, pieces: list[str]) -> Event:
        text, self.pieces = "".join(pieces[self.pieces :]), len(pieces)
        return self._delta(draft, text)

    def rest_of(self, message: ModelMessage, whole: str) -> Event | None:
        if whole and (rest := whole.encode(*_UTF_16)[2 * self._units :]):
            return self._delta(message, rest.decode(*_UTF_16))
        return None

    def _delta(self, of: Draft | Event, text: str) -> Event:
        self._units += len(text) if text.isascii() else len(text.encode(*_UTF_16)) // 2
        return self._kind(run_id=of.run_id, author=of.author, branch=of.branch, text=text)
