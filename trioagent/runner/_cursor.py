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
from ..records._events import Event, ModelMessage, ReasoningDelta, TextDelta, private_copy
from ..stores._store import Transaction
from ..transactions._lookups import existing, is_owned

_PAGE = 256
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

    def _take(self) -> Event | None:
        return self._page.popleft() if self._page else None

    def _at_end(self) -> bool:
        # It is said only once, so a reader who comes back finds what has been stored since.
        found, self._found_the_end = self._found_the_end, False
        return found

    async def _wait(self) -> None:
        changed = self._keeper.change_event(self._run_id)
        events, owned = await self._keeper.read(self._read_page)
        self._page.extend(events)
        self._after += len(events)
        self._found_the_end = not (events or (owned and self._follow))
        if not (events or self._found_the_end):
            await self._keeper.wait_for_change(changed)

    def _read_page(self, tx: Transaction) -> tuple[list[Event], bool]:
        owned = is_owned(tx, existing(tx, self._run_id))
        return tx.events(self._run_id, self._after, _PAGE), owned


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
