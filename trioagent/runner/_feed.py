"""What readers of a live run are shown. A reader is only a cursor, so nothing waits for it."""

import collections
import threading
from collections.abc import AsyncIterator, Callable, Iterable

import trio
from trio.lowlevel import enable_ki_protection

from ..agents._reply import Draft
from ..agents._updates import Latest
from ..records._events import Event, ModelMessage, ReasoningDelta, TextDelta, ToolUpdate
from ..records._limits import UPDATES_FOR_READERS
from ._waiters import Waiters

_UTF_16 = "utf-16-le", "surrogatepass"
# Two threads may each bring a feed's first update.
_lock = threading.Lock()


class Feed:
    """One block's stored events, the models' replies so far, and the latest updates of tools."""

    __slots__ = ("drafts", "events", "updates", "waiters")

    def __init__(self) -> None:
        self.events: list[Event] = []
        # By branch.
        self.drafts: dict[str, Draft] = {}
        # Each with the number of events that came before it.
        self.updates: Latest[tuple[int, ToolUpdate]] | None = None
        self.waiters = Waiters()

    def publish(self, events: Iterable[Event]) -> None:
        for event in events:
            self.events.append(event)
            if isinstance(event, ModelMessage) and (draft := self.drafts.pop(event.branch, None)):
                draft.wake = None
        self.waiters.wake()

    def add_update(self, update: ToolUpdate, size: int) -> None:
        """Safe in any thread. It wakes nobody."""
        with _lock:
            self.updates = self.updates or Latest(*UPDATES_FOR_READERS)
        self.updates.add((len(self.events), update), size)

    def show(self, draft: Draft) -> None:
        self.drafts[draft.branch], draft.wake = draft, self.waiters.wake


class Reader(AsyncIterator[Event]):
    """However late it reads, the deltas before a message add up to that message."""

    def __init__(self, feed: Feed, ended: Callable[[], bool]) -> None:
        self._feed = feed
        self._ended = ended
        self._index = 0
        self._update = 0
        # By branch.
        self._given: dict[str, tuple[_Given, _Given]] = collections.defaultdict(_nothing_given)

    @enable_ki_protection
    async def __anext__(self) -> Event:
        await trio.lowlevel.checkpoint_if_cancelled()
        if (event := self._next()) is not None or self._ended():
            await trio.lowlevel.cancel_shielded_checkpoint()
        else:
            await self._feed.waiters.wait()
        while event is None and (event := self._next()) is None:
            if self._ended():
                raise StopAsyncIteration
            await self._feed.waiters.wait()
        return event

    def _next(self) -> Event | None:
        feed = self._feed
        caught_up = self._index == len(feed.events)
        # Text goes first, or a fast emitter would keep it from a slower reader.
        for draft in feed.drafts.values() if caught_up else ():
            reasoning, text = self._given[draft.branch]
            if len(draft.reasoning) > reasoning.pieces:
                return reasoning.more_of(draft, draft.reasoning)
            if len(draft.text) > text.pieces:
                return text.more_of(draft, draft.text)
        if feed.updates is not None and (found := feed.updates.first_from(self._update)):
            number, (position, update) = found
            if position <= self._index:
                self._update = number + 1
                return update
        if caught_up:
            return None
        event = feed.events[self._index]
        if isinstance(event, ModelMessage):
            reasoning, text = self._given[event.branch]
            rest = reasoning.rest_of(event, event.reasoning) or text.rest_of(event, event.text)
            if rest is not None:
                return rest
            del self._given[event.branch]
        self._index += 1
        return event


class _Given:
    """How much a reader has had of the text, or of the reasoning, of a branch's next message."""

    __slots__ = ("_kind", "_units", "pieces")

    def __init__(self, kind: type[TextDelta | ReasoningDelta]) -> None:
        self.pieces = 0
        self._kind = kind
        # UTF-16 units, which stay the same when the halves of a character are joined.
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


def _nothing_given() -> tuple[_Given, _Given]:
    return _Given(ReasoningDelta), _Given(TextDelta)
