"""What readers of a live run are shown. A reader is only a cursor, so nothing waits for it."""

import threading
from collections.abc import AsyncIterator, Callable, Iterable

import trio
from trio.lowlevel import enable_ki_protection

from ..agents._reply import check_size
from ..agents._updates import Latest
from ..records._events import Event, ModelMessage, ReasoningDelta, TextDelta, ToolUpdate
from ..records._limits import UPDATES_FOR_READERS
from ..records._parts import Reasoning, Text
from ..records._values import to_text

_UTF_16 = "utf-16-le", "surrogatepass"
_lock = threading.Lock()


class Feed:
    """One block's stored events, the model's reply so far, and the latest updates of tools."""

    __slots__ = (
        "_emit_open",
        "_reply_to",
        "_size",
        "author",
        "draft",
        "events",
        "lot",
        "run_id",
        "updates",
    )

    def __init__(self, run_id: str, author: str) -> None:
        self.run_id = run_id
        self.author = author
        self.events: list[Event] = []
        # The pieces of reasoning and of text.
        self.draft: tuple[list[str], list[str]] | None = None
        # Each with the number of events that came before it.
        self.updates: Latest[tuple[int, ToolUpdate]] | None = None
        self.lot = trio.lowlevel.ParkingLot()
        self._emit_open = False
        self._size = self._reply_to = 0

    def publish(self, events: Iterable[Event]) -> None:
        for event in events:
            self.events.append(event)
            if isinstance(event, ModelMessage):
                self.draft, self._emit_open = None, False
        self.wake()

    def wake(self) -> None:
        if self.lot:
            self.lot.unpark_all()

    def add_update(self, update: ToolUpdate, size: int) -> None:
        """Safe in any thread. It wakes nobody."""
        with _lock:
            self.updates = self.updates or Latest(*UPDATES_FOR_READERS)
        self.updates.add((len(self.events), update), size)

    def begin_reply(self, reply_to: int) -> None:
        self._reply_to = reply_to
        self.draft, self._emit_open, self._size = ([], []), True, 0

    @enable_ki_protection
    def emit(self, part: Text | Reasoning) -> None:
        if not isinstance(part, Text | Reasoning):
            raise TypeError(f"emit() takes Text or Reasoning, not {type(part).__name__}")
        if self._emit_open and self.draft is not None and part.text:
            self._size += len(part.text)
            check_size(self._size)
            self.draft[isinstance(part, Text)].append(part.text)
            self.wake()

    def cut_reply(self) -> ModelMessage | None:
        """Take no more of the reply, and return what has come of it, if anything."""
        self._emit_open = False
        if self.draft is None or not any(self.draft):
            return None
        reasoning, text = (to_text("".join(pieces)) for pieces in self.draft)
        parts = tuple(part for part in (Reasoning(reasoning), Text(text)) if part.text)
        return ModelMessage(
            run_id=self.run_id,
            author=self.author,
            parts=parts,
            interrupted=True,
            reply_to=self._reply_to,
        )


class Reader(AsyncIterator[Event]):
    """However late it reads, the deltas before a message add up to that message."""

    def __init__(self, feed: Feed, ended: Callable[[], bool]) -> None:
        self._feed = feed
        self._ended = ended
        self._index = 0
        self._update = 0
        # How much of the next message has been given, of reasoning and of text: in pieces, and in
        # UTF-16 units, which stay the same when the halves of a character are joined.
        self._pieces = [0, 0]
        self._units = [0, 0]

    @enable_ki_protection
    async def __anext__(self) -> Event:
        await trio.lowlevel.checkpoint_if_cancelled()
        if (event := self._next()) is not None or self._ended():
            await trio.lowlevel.cancel_shielded_checkpoint()
        while event is None and (event := self._next()) is None:
            if self._ended():
                raise StopAsyncIteration
            await self._feed.lot.park()
        return event

    def _next(self) -> Event | None:
        feed = self._feed
        caught_up = self._index == len(feed.events)
        # Text goes first, or a fast emitter would keep it from a slower reader.
        for kind, pieces in enumerate(feed.draft or ()) if caught_up else ():
            if text := "".join(pieces[self._pieces[kind] :]):
                self._pieces[kind] = len(pieces)
                return self._delta(kind, text)
        if feed.updates is not None and (found := feed.updates.first_from(self._update)):
            number, (position, update) = found
            if position <= self._index:
                self._update = number + 1
                return update
        if caught_up:
            return None
        event = feed.events[self._index]
        if isinstance(event, ModelMessage):
            for kind, whole in enumerate((event.reasoning, event.text)):
                if rest := whole.encode(*_UTF_16)[2 * self._units[kind] :]:
                    return self._delta(kind, rest.decode(*_UTF_16))
            self._pieces, self._units = [0, 0], [0, 0]
        self._index += 1
        return event

    def _delta(self, kind: int, text: str) -> Event:
        self._units[kind] += len(text) if text.isascii() else len(text.encode(*_UTF_16)) // 2
        delta = TextDelta if kind else ReasoningDelta
        return delta(run_id=self._feed.run_id, author=self._feed.author, text=text)
