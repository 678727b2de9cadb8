"""This module sends server-sent events.

Each event is made only when the last has been sent, so nothing piles up behind a slow client.
"""

import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AbstractContextManager

import trio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .. import Event
from .._json import to_json
from ._errors import explain
from ._http import wait_for_disconnect

_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store, no-transform",
    "x-accel-buffering": "no",
}


class EventStream(Response):
    """A response that sends each item as JSON, with an `id` if it is a stored event.

    While it lasts, its cancel scope is in `streams`, and it is inside `during`. `on_disconnect` is
    called if the client leaves first, and not if the server cancels the request.
    """

    def __init__(
        self,
        items: AsyncGenerator[object, None],
        *,
        streams: set[trio.CancelScope],
        during: AbstractContextManager[None],
        keep_alive: float,
        on_disconnect: Callable[[], None],
        headers: Mapping[str, str],
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({**_HEADERS, **headers})
        self._items = items
        self._streams = streams
        self._during = during
        self._keep_alive = keep_alive
        self._on_disconnect = on_disconnect
        self._sending = trio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._items), trio.open_nursery() as tasks:
            self._streams.add(tasks.cancel_scope)
            try:
                tasks.start_soon(self._watch, receive, tasks.cancel_scope)
                head = {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                with self._during:
                    await send(head)
                    tasks.start_soon(self._comment, send)
                    await self._pump(send)
            finally:
                self._streams.discard(tasks.cancel_scope)
            tasks.cancel_scope.cancel()
        await send({"type": "http.response.body"})

    async def _pump(self, send: Send) -> None:
        try:
            async for item in self._items:
                seq = item.seq if isinstance(item, Event) else None
                head = "" if seq is None else f"id: {seq}\n"
                await self._write(send, f"{head}data: {to_json(item)}\n\n")
        except Exception as error:
            await self._write(send, f"data: {to_json(explain(error).body)}\n\n")

    async def _watch(self, receive: Receive, stream: trio.CancelScope) -> None:
        await wait_for_disconnect(receive)
        self._on_disconnect()
        stream.cancel()

    async def _comment(self, send: Send) -> None:
        while True:
            await trio.sleep(self._keep_alive)
            await self._write(send, ": keep-alive\n\n")

    async def _write(self, send: Send, text: str) -> None:
        async with self._sending:
            # Some servers raise once the client has left. Every server tells `_watch`, so this task
            # waits to be cancelled by that.
            try:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            except OSError:
                await trio.sleep_forever()
