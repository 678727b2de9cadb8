"""What readers of a live run are shown. A reader is only a cursor, so nothing waits for it."""

from collections.abc import AsyncIterator, Callable, Iterable

import trio
from trio.lowlevel import enable_ki_protection

from ..agents._reply import check_size
from ..records._events import Event, ModelMessage, ReasoningDelta, TextDelta
from ..records._parts import Reasoning, Text
from ..records._values import to_text


class Feed:
    """One block's stored events, and the model's reply so far."""

    __slots__ = ("_emit_open", "_size", "author", "draft", "events", "lot", "run_id")

    def __init__(self, run_id: str, author: str) -> None:
        self.run_id = run_id
        self.author = author
        self.events: list[Event] = []
        # The pieces of reasoning and of text.
        self.draft: tuple[list[str], list[str]] | None = None
        self.lot = trio.lowlevel.ParkingLot()
        self._emit_open = False
        self._size = 0

    def publish(self, events: Iterable[Event]) -> None:
        for event in events:
            self.events.append(event)
            if isinstance(event, ModelMessage):
                self.draft, self._emit_open = None, False
        self.wake()

    def wake(self) -> None:
        if self.lot:
            self.lot.unpark_all()

    def begin_reply(self) -> None:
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
        return ModelMessage(run_id=self.run_id, author=self.author, parts=parts, interrupted=True)


class Reader(AsyncIterator[Event]):
    """However late it reads, the deltas before a message add up to that message."""

    def __init__(self, feed: Feed, ended: Callable[[], bool]) -> None:
        self._feed = feed
        self._ended = ended
        self._index = 0
        # How much of the next message has been given, of reasoning and of text.
        self._pieces = [0, 0]
        self._characters = [0, 0]

    @enable_ki_protection
    async def __anext__(self) -> Event:
        if self._index < len(self._feed.events) or self._new_pieces() or self._ended():
            await trio.lowlevel.checkpoint()
        while (event := self._next()) is None:
            if self._ended():
                raise StopAsyncIteration
            await self._feed.lot.park()
        return event

    def _new_pieces(self) -> bool:
        return self._feed.draft is not None and list(map(len, self._feed.draft)) != self._pieces

    def _next(self) -> Event | None:
        feed = self._feed
        if self._index == len(feed.events):
            for kind, pieces in enumerate(feed.draft or ()):
                if text := "".join(pieces[self._pieces[kind] :]):
                    self._pieces[kind] = len(pieces)
                    return self._delta(kind, text)
            return None
        event = feed.events[self._index]
        if isinstance(event, ModelMessage):
            for kind, whole in enumerate((event.reasoning, event.text)):
                if text := whole[self._characters[kind] :]:
                    return self._delta(kind, text)
            self._pieces, self._characters = [0, 0], [0, 0]
        self._index += 1
        return event

    def _delta(self, kind: int, text: str) -> Event:
        self._characters[kind] += len(text)
        delta = TextDelta if kind else ReasoningDelta
        return delta(run_id=self._feed.run_id, author=self._feed.author, text=text)
