"""This module makes sure that a request has been read to its end before its response ends."""

import trio
from starlette.types import Message, Receive, Send

_SECONDS_FOR_THE_REST = 2.0


class Exchange:
    """One request's `receive` and `send`, wrapped to discard any body that was left unread.

    Otherwise hypercorn would wait for ever to queue the rest, and a client that is still sending
    would get a reset in place of its 401 or 413.
    """

    def __init__(self, receive: Receive, send: Send) -> None:
        self.responding = False
        self._receive = receive
        self._send = send
        self._all_read = trio.Event()

    async def receive(self) -> Message:
        message = await self._receive()
        if not message.get("more_body"):
            self._all_read.set()
        return message

    async def send(self, message: Message) -> None:
        self.responding = True
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        if not is_last or self._all_read.is_set():
            await self._send(message)
            return
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self._discard)
            await self._send({**message, "more_body": True})
            with trio.move_on_after(_SECONDS_FOR_THE_REST):
                await self._all_read.wait()
            await self._send({"type": "http.response.body"})
            tasks.cancel_scope.cancel()

    async def _discard(self) -> None:
        while not self._all_read.is_set():
            await self.receive()
