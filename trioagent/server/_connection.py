"""This module makes a connection under hypercorn let go of sockets and buffers in good time.

It reaches into hypercorn's classes, which is why the project requires one minor version of it.
"""

from typing import Any

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.events import Event
from hypercorn.protocol.h2 import H2Protocol, StreamBuffer
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from starlette.types import ASGIApp, Message, Receive, Scope

from ._backlog import PIECE


class Connection(TCPServer):
    """One client's connection. Await `run` to serve it."""

    def __init__(self, app: ASGIApp, config: Config, stream: trio.SocketStream) -> None:
        self._asgi_app = app
        wrapper = ASGIWrapper(self._handle_request)  # type: ignore[arg-type]
        super().__init__(wrapper, config, WorkerContext(None), {}, stream)  # type: ignore[arg-type]

    async def close_when_idle(self) -> None:
        await self.context.terminated.set()

    async def _read_data(self) -> None:
        handle = self.protocol.handle

        async def handle_and_tidy(event: Event) -> None:
            await handle(event)
            await self._close_abandoned_buffers()

        self.protocol.handle = handle_and_tidy  # type: ignore[method-assign]
        await super()._read_data()
        # The client has gone. hypercorn would still keep its socket for the whole idle timeout.
        await self.close_when_idle()

    async def _close_abandoned_buffers(self) -> None:
        """Free each HTTP/2 response that would wait for ever for its client to take more.

        A proxy resets only the stream of a client that has left, and keeps the connection.
        """
        if isinstance(protocol := self.protocol.protocol, H2Protocol):
            for stream_id in protocol.stream_buffers.keys() - protocol.streams.keys():
                await protocol.stream_buffers[stream_id].close()

    async def _handle_request(self, scope: Scope, receive: Receive, send: Any) -> None:
        # When an HTTP/2 client takes no more, hypercorn goes on filling its buffer without limit.
        async def send_and_wait(message: Message) -> None:
            await send(message)
            buffer = self._http2_buffers().get(send.__self__.stream_id)
            if buffer is not None and len(buffer.buffer) >= PIECE:
                await buffer.drain()

        await self._asgi_app(scope, receive, send_and_wait if self._http2_buffers() else send)

    def _http2_buffers(self) -> dict[int, StreamBuffer]:
        protocol = self.protocol.protocol
        return protocol.stream_buffers if isinstance(protocol, H2Protocol) else {}
