"""This module follows a turn, and sends what a protocol's writer makes of it."""

import collections
import contextlib
from collections.abc import AsyncGenerator, Iterable
from typing import Any, Protocol, TypeAlias

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ... import Event, Question, RunRecord, StateEvent
from ..._json import to_json
from .._errors import HTTPError, explain
from .._event_sources import follow
from ._actions import Outcome
from ._chat import Chat, goes_on
from ._nested import NestedText
from ._turn import Call, Dropped, Item

Json: TypeAlias = dict[str, Any]

_REATTACH = HTTPError(503, "Reattach", "the answer goes on, but this stream cannot: reattach to it")


class Writer(Protocol):
    """Writes one stream in one protocol. It remembers what it has sent of its turn."""

    # The response's headers, and the bytes that follow its last event.
    headers: dict[str, str]
    last_words: bytes

    async def begin(self) -> Iterable[Json]:
        """Bring the client to where the turn is."""

    def change(self, changed: Item | Call) -> Iterable[Json]:
        """Say what is new about one piece of the turn."""

    async def redraw(self) -> Iterable[Json]:
        """Take back what the last step no longer has."""

    def state(self, before: Json | None, now: Json) -> Iterable[Json]: ...

    def end(self, record: RunRecord) -> Iterable[Json]:
        """Say how the run has come to rest."""

    def fail(self, error: HTTPError) -> Iterable[Json]:
        """Say why the stream ends before its run does."""


class ChatStream(Response):
    """An event stream that never ends without saying why.

    A replica that shuts down ends its streams in good order, which a client would otherwise take
    for the end of the answer.
    """

    def __init__(self, chat: Chat, outcome: Outcome, writer: Writer) -> None:
        self._chat, self._turn, self._writer = chat, outcome.turn, writer
        self._has_ended = False
        self._state: Json = {}
        self._nested = NestedText(chat.runner, outcome.turn.run_id)
        self._events = chat.service.stream(
            self._items(), outcome.run, outcome.on_disconnect, follows=outcome.turn.run_id
        )
        self._events.headers.update(writer.headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_between_events = True

        async def send_with_ending(message: Message) -> None:
            nonlocal is_between_events
            if message.get("more_body"):
                is_between_events = message["body"].endswith(b"\n\n")
            elif message["type"] == "http.response.body" and is_between_events:
                items = () if self._has_ended else self._writer.fail(_REATTACH)
                ending = "".join(f"data: {to_json(item)}\n\n" for item in items).encode()
                message = {**message, "body": ending + self._writer.last_words}
            await send(message)

        await self._events(scope, receive, send_with_ending)

    async def _items(self) -> AsyncGenerator[Json, None]:
        chat, turn, writer = self._chat, self._turn, self._writer
        try:
            self._state = first_state = await chat.state()
            # Each item is dropped from this queue as it is sent, so that only the backlog holds
            # what a stalled client has yet to read.
            due = collections.deque([*await writer.begin(), *writer.state(None, first_state)])
            while due:
                yield due.popleft()
            events = follow(
                chat.runner,
                turn.run_id,
                turn.seq,
                handovers=True,
                nested=True,
                arguments=True,
                user=chat.user,
            )
            async with contextlib.aclosing(events):
                async for parcel in events:
                    due += await self._take(parcel.take())
                    while due:
                        yield due.popleft()
            record = await chat.runner.get(turn.run_id)
            # Another request may have moved the run on, and the client must have all of that.
            async for event in chat.runner.events(turn.run_id, turn.seq, follow=False):
                for item in await self._take(event):
                    yield item
            if self._state is not first_state:
                # Only the store knows how the changes of parallel branches have come together.
                for item in self._set_state(await chat.state()):
                    yield item
            ending = writer.fail(_REATTACH) if goes_on(record) else writer.end(record)
        except Exception as error:
            ending = writer.fail(explain(error))
        for item in ending:
            yield item
        self._has_ended = True

    async def _take(self, event: Event) -> list[Json]:
        if event.run_id != self._turn.run_id:
            update = await self._nested.take(event)
            return await self._take(update) if update else []
        items: list[Json] = []
        for change in self._turn.take(event):
            if isinstance(change, Dropped):
                items += await self._writer.redraw()
            else:
                items += self._writer.change(change)
        # A question's change takes effect with its call's result.
        if isinstance(event, Question) or not isinstance(event, StateEvent):
            return items
        if event.state_delta or event.removed_keys:
            kept = {k: v for k, v in self._state.items() if k not in event.removed_keys}
            items += self._set_state(kept | dict(event.state_delta))
        return items

    def _set_state(self, state: Json) -> Iterable[Json]:
        before, self._state = self._state, state
        return self._writer.state(before, state) if state != before else ()
