"""A model that writes what a test tells it to, and a reader that waits for text."""

import json

import trio

from trioagent import (
    ArgumentsDelta,
    ModelMessage,
    ModelReply,
    Reasoning,
    ReasoningDelta,
    RunEnded,
    Text,
    TextDelta,
)


class Writer:
    """Each reply is what `say` has emitted, and the calls that `finish` is given."""

    def __init__(self):
        self._asked = trio.Event()

    async def generate(self, request, emit):
        self.emit, self._parts, self._done, self._error = emit, [], trio.Event(), None
        self._asked.set()
        try:
            await self._done.wait()
        except trio.Cancelled:
            self._asked = trio.Event()
            raise
        if self._error:
            raise self._error
        said = (
            kind("".join(part.text for part in self._parts if isinstance(part, kind)))
            for kind in (Reasoning, Text)
        )
        return ModelReply([*(part for part in said if part.text), *self._calls])

    async def say(self, *pieces):
        await self._asked.wait()
        for piece in pieces:
            self._parts.append(part := Text(piece) if isinstance(piece, str) else piece)
            self.emit(part)

    async def finish(self, *pieces, calls=()):
        await self.say(*pieces)
        self._calls, self._asked = calls, trio.Event()
        self._done.set()

    async def fail(self, error):
        await self.finish()
        self._error = error


class Reading:
    """All that has been read of some events, in `seen`."""

    def __init__(self, events):
        self._events, self.seen = events, []

    async def until(self, is_met):
        with trio.fail_after(60):
            while not (self.seen and is_met(self.seen[-1])):
                self.seen.append(await anext(self._events))
        return self.seen[-1]

    async def has(self, text, kind=TextDelta, author=None):
        """Read until the deltas of one kind are as long as `text`, and check that they are it."""

        def so_far():
            deltas = (event for event in self.seen if isinstance(event, kind))
            return "".join(event.text for event in deltas if author in (None, event.author))

        await self.until(lambda _: len(so_far()) >= len(text))
        assert so_far() == text

    async def rest(self):
        with trio.fail_after(60):
            self.seen += [event async for event in self._events]
        return self.seen


def check_deltas(events, *, arguments=False):
    """Assert that the deltas before each message add up to it, and return the messages' texts."""
    texts, drafts = [], {}
    for event in events:
        draft = drafts.setdefault(event.run_id, {}).setdefault(event.branch, {})
        if isinstance(event, TextDelta | ReasoningDelta | ArgumentsDelta):
            draft.setdefault(getattr(event, "call_id", type(event)), []).append(event.text)
        elif isinstance(event, ModelMessage):
            assert "".join(draft.get(TextDelta, ())) == event.text
            assert "".join(draft.get(ReasoningDelta, ())) == event.reasoning
            for call in event.calls if arguments else ():
                assert json.loads("".join(draft[call.id])) == call.args
            texts.append(event.text)
            draft.clear()
        elif isinstance(event, RunEnded):
            del drafts[event.run_id]
    return texts
