"""This module listens for connections, and shuts the server down in order.

hypercorn handles each connection, but its accept loop is not used. In that loop a fault in one
connection ends all of them, and a client that has stopped reading holds up the exit for ever.
"""

import contextlib
import functools
import logging
import math
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Iterator

import trio
from hypercorn.config import Config

from ._app import SECONDS_FOR_CLOSING, App, admits_anyone, drain
from ._connection import Connection
from ._errors import logger, unwrap_group
from ._guard import is_loopback

# This is longer than the idle timeout of the usual proxies, so they never send into a connection as
# it closes.
_IDLE_SECONDS = 75.0


async def serve(
    app: App,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    no_auth: bool = False,
    until: Callable[[], Awaitable[object]] | None = None,
    finish: float = 0.0,
    task_status: trio.TaskStatus[str] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve `app` until SIGTERM or Ctrl-C, or until `until()` returns; then hand its runs over.

    If you start it with `nursery.start`, that returns the server's URL. `finish` is as for
    `Runner.drain`. A cancel stops the runs with the cancel's own reason.

    For an address other than loopback it raises `PermissionError`, unless the app has a token or a
    user hook, or you pass `no_auth=True`.
    """
    if not 0 <= finish < math.inf:
        raise ValueError(f"finish must be a finite number of seconds, 0 or more, not {finish!r}")
    if admits_anyone(app) and not (is_loopback(host) or no_auth):
        raise PermissionError(
            f"anyone who can reach {host!r} could use the agent: "
            "give create_app a token or a user hook, or pass no_auth=True"
        )
    connections = _Connections(app)
    try:
        async with contextlib.AsyncExitStack() as stack:
            until = until or stack.enter_context(_signals())
            listeners = await trio.open_tcp_listeners(port, host=host)
            for listener in listeners:
                await stack.enter_async_context(listener)
            handlers = await stack.enter_async_context(trio.open_nursery())
            stack.callback(handlers.cancel_scope.cancel)
            stack.callback(connections.cut)
            async with app.lifespan():
                async with trio.open_nursery() as accepting:
                    accept = functools.partial(trio.serve_listeners, handler_nursery=handlers)
                    await accepting.start(accept, connections.handle, listeners)
                    address, port = listeners[0].socket.getsockname()[:2]
                    address = f"[{address}]" if ":" in address else address
                    task_status.started(f"http://{address}:{port}")
                    await until()
                    accepting.cancel_scope.cancel()
                seconds = await drain(app, finish)
                await connections.finish(seconds + SECONDS_FOR_CLOSING)
    except BaseExceptionGroup as group:
        raise unwrap_group(group) from None


@contextlib.contextmanager
def _signals() -> Iterator[Callable[[], Awaitable[None]]]:
    async def wait() -> None:
        await anext(received)
        # A further SIGTERM is ignored until the runs are stored, and Ctrl-C is the way out.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as received:
        yield wait


class _Connections:
    """The open connections, each of which is handled by hypercorn."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._config = Config()
        self._config.errorlog = logging.getLogger("trioagent.server")
        self._config.include_server_header = False
        self._config.keep_alive_timeout = _IDLE_SECONDS
        # At its limit, hypercorn closes an HTTP/2 connection under the streams that are open.
        self._config.keep_alive_max_requests = sys.maxsize
        self._open: dict[trio.SocketStream, tuple[Connection, trio.Event]] = {}

    async def handle(self, stream: trio.SocketStream) -> None:
        connection, closed = Connection(self._app, self._config, stream), trio.Event()
        self._open[stream] = connection, closed
        try:
            await connection.run()
        except Exception as error:
            logger.info("a connection failed: %r", unwrap_group(error))
        finally:
            del self._open[stream]
            closed.set()

    async def finish(self, seconds: float) -> None:
        """Close the idle connections, and give the others `seconds` to end their responses."""
        connections = list(self._open.values())
        for connection, _ in connections:
            await connection.close_when_idle()
        with trio.move_on_after(seconds):
            for _, closed in connections:
                await closed.wait()

    def cut(self) -> None:
        for stream in self._open:
            with contextlib.suppress(OSError):
                stream.socket.shutdown(socket.SHUT_RDWR)
