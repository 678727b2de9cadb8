"""This module sends server-sent events.

Each event is made only when the last has been sent, so nothing piles up behind a slow client. The
one event that it is reading waits in the backlog, and is kept nowhere else.
"""

import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AbstractContextManager
from typing import IO

import trio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .. import Run
from .._json import to_json
from ._backlog import BACKLOG, Backlog, Dropped, cut_off
from ._errors import explain
from ._event_sources import Parcel
from ._http import wait_for_disconnect

_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store, no-transform",
    "x-accel-buffering": "no",
}


class EventStream(Response):
    """A response that sends each item as JSON, with an `id` if it is a stored event.

    While the response lasts, its cancel scope is in `streams`, so that a shutdown can end it, and
    it stays inside the context manager `during`. `run` is the run that its request began, if any.
    If the client leaves first, `on_disconnect` is called with that run. It is not called if the
    server cancels the request.
    """

    def __init__(
        self,
        items: AsyncGenerator[object, None],
        *,
        run: Run | None,
        streams: set[trio.CancelScope],
        during: AbstractContextManager[None],
        keep_alive: float,
        on_disconnect: Callable[[Run], None],
        headers: Mapping[str, str],
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({**_HEADERS, **headers})
        self._items = items
        self._run = run
        self._streams = streams
        self._during = during
        self._keep_alive = keep_alive
        self._on_disconnect = on_disconnect
        self._reading = trio.Lock()
        self._sending = trio.Lock()
        # All the remaining events, once they have been read ahead.
        self._rest: IO[bytes] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        backlog: Backlog = scope[BACKLOG]
        dropped = False
        async with contextlib.aclosing(self._items), trio.open_nursery() as tasks:
            self._streams.add(tasks.cancel_scope)
            try:
                tasks.start_soon(self._watch, receive, tasks.cancel_scope)
                head = {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                with self._during:
                    await send(head)
                    tasks.start_soon(self._comment, backlog, send)
                    tasks.start_soon(self._read_ahead, backlog)
                    while (file := await self._hold_next(backlog)) is not None:
                        await self._write(backlog, file, send)
            except Dropped:
                dropped = True
            finally:
                self._streams.discard(tasks.cancel_scope)
            tasks.cancel_scope.cancel()
        await (cut_off(scope, send) if dropped else send({"type": "http.response.body"}))

    async def _hold_next(self, backlog: Backlog) -> IO[bytes] | None:
        async with self._reading:
            if data := await self._encode_next():
                return backlog.hold(self, data)
            rest, self._rest = self._rest, None
            return rest

    async def _encode_next(self) -> bytes:
        """Return the next item as it is sent, or nothing if there are no more."""
        try:
            return _encode(await anext(self._items))
        except StopAsyncIteration:
            return b""
        except Exception as error:
            await self._items.aclose()
            return _encode(explain(error).body)

    async def _read_ahead(self, backlog: Backlog) -> None:
        """Once the run is over, move the rest of its events to the backlog.

        Otherwise a slow client would keep the run in memory, and with it the whole history of its
        session.
        """
        if self._run is None:
            return
        # A failure is logged by the task that drives the run.
        with contextlib.suppress(Exception):
            await self._run.wait()
        async with self._reading:
            self._rest = rest = backlog.hold(self, await self._encode_rest())
            self._run = None
        try:
            await trio.sleep_forever()
        finally:
            backlog.release(self, rest)

    async def _encode_rest(self) -> bytes:
        pieces = []
        while data := await self._encode_next():
            pieces.append(data)
        return b"".join(pieces)

    async def _watch(self, receive: Receive, stream: trio.CancelScope) -> None:
        await wait_for_disconnect(receive)
        if self._run is not None:
            self._on_disconnect(self._run)
        stream.cancel()

    async def _comment(self, backlog: Backlog, send: Send) -> None:
        while True:
            await trio.sleep(self._keep_alive)
            await self._write(backlog, backlog.hold(self, b": keep-alive\n\n"), send)

    async def _write(self, backlog: Backlog, file: IO[bytes], send: Send) -> None:
        try:
            async with self._sending:
                await backlog.send(self, file, send)
        except OSError:
            # Some servers raise once the client has left. Every server tells `_watch`, so this task
            # waits to be cancelled by that.
            await trio.sleep_forever()
        finally:
            backlog.release(self, file)


def _encode(item: object) -> bytes:
    head = ""
    if isinstance(item, Parcel):
        head, item = f"id: {item.id}\n" if item.id else "", item.take()
    return f"{head}data: {to_json(item)}\n\n".encode()
