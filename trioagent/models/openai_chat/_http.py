"""This module makes one HTTP request to a model server, and keeps the pool of connections.

It imports httpx2 only when a model is first asked, so that `import trioagent` stays quick.
"""

import contextlib
import ssl
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import trio

from ...records._request import ModelReply
from ..wire._content import Content
from ..wire._endpoint import CHECK_URL, Endpoint
from ..wire._failures import CONNECT_TIMEOUT, TRY_LATER, Failure, cut_off, silent, unreachable
from ._reply import Reply

if TYPE_CHECKING:
    import httpx2

# How long to read on: for the usage after a finish reason, for the body of an error, and for the
# end of the body after [DONE], without which the connection cannot be used again.
TRAILER_WAIT = 2.0
BODY_END_WAIT = 0.1
MAX_ERROR_SIZE = 64 * 1024
# httpx2 awaits nothing while it has bytes in hand, so other tasks and a stop are let in after
# this many bytes, or this many pieces: a millisecond or two of work.
BYTES_PER_CHECKPOINT = 16 * 1024
PIECES_PER_CHECKPOINT = 64


class Pool:
    """The connections of one Trio loop."""

    def __init__(self) -> None:
        self._client: httpx2.AsyncClient | None = None
        self._opening = trio.Lock()

    async def client(self) -> "httpx2.AsyncClient":
        if self._client is not None:
            return self._client
        async with self._opening:
            if self._client is None:
                # Importing httpx2 and loading certificates would stall every other task. A client
                # that a cancel abandons holds no socket.
                self._client = await trio.to_thread.run_sync(_new_client, abandon_on_cancel=True)
            return self._client

    async def aclose(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            await client.aclose()


def _new_client() -> "httpx2.AsyncClient":
    import httpx2

    try:
        return httpx2.AsyncClient(
            headers={
                "Content-Type": "application/json",
                "Accept": "text/event-stream, application/json",
                "Accept-Encoding": "identity",  # A compressor holds small events back.
            },
            timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=100),
        )
    except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
        # The error's text can hold a proxy's password.
        raise Failure(
            "cannot be reached with this environment",
            "check SSL_CERT_FILE, HTTP_PROXY, HTTPS_PROXY and ALL_PROXY",
            str(error) if isinstance(error, OSError | ImportError) else "",
        ) from None


async def exchange(
    pool: Pool, endpoint: Endpoint, body: Content, reply: Reply, idle_timeout: float
) -> ModelReply:
    """Send `body` once and read the response into `reply`, or raise `Failure`."""
    client = await pool.client()
    import httpx2

    content, headers = body.for_httpx()
    try:
        with trio.move_on_after(idle_timeout) as idle:
            async with client.stream(
                "POST", endpoint.url, content=content, headers={**endpoint.headers, **headers}
            ) as response:
                chunks = response.aiter_bytes()
                try:
                    if not response.is_success:
                        text = await _read_error(chunks)
                        raise reply.turned_down(response.status_code, response.headers, text)
                    await _read_reply(chunks, reply, idle, idle_timeout)
                finally:
                    await _unwind(chunks)
    except (httpx2.InvalidURL, UnicodeError) as error:
        raise Failure("has a malformed URL", CHECK_URL, str(error)) from None
    except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
        raise unreachable(error, endpoint.server) from None
    except (httpx2.HTTPError, ssl.SSLError) as error:
        if not reply.complete:
            remedy = TRY_LATER if reply.events else f"{TRY_LATER}, or {CHECK_URL}"
            raise cut_off(str(error), remedy) from None
    if idle.cancelled_caught and not reply.complete:
        raise silent(idle_timeout)
    return reply.end()


async def _read_reply(
    chunks: AsyncIterator[bytes], reply: Reply, idle: trio.CancelScope, idle_timeout: float
) -> None:
    work = 0
    async for data in chunks:
        for start in range(0, len(data), BYTES_PER_CHECKPOINT):
            piece = data[start : start + BYTES_PER_CHECKPOINT]
            if reply.feed(piece):
                _move_deadline(reply, idle, idle_timeout)
            work += len(piece) + BYTES_PER_CHECKPOINT // PIECES_PER_CHECKPOINT
            if work >= BYTES_PER_CHECKPOINT:
                work = 0
                await trio.lowlevel.checkpoint()


def _move_deadline(reply: Reply, idle: trio.CancelScope, idle_timeout: float) -> None:
    if reply.done:
        idle.relative_deadline = BODY_END_WAIT
    elif reply.ending:
        idle.relative_deadline = min(TRAILER_WAIT, idle_timeout)
    elif (due := trio.current_time() + idle_timeout) > idle.deadline:
        # Moving a deadline costs as much as parsing an event, so it moves a little further.
        idle.deadline = due + idle_timeout / 1000


async def _read_error(chunks: AsyncIterator[bytes]) -> str:
    import httpx2

    body = b""
    with trio.move_on_after(TRAILER_WAIT), contextlib.suppress(httpx2.HTTPError):
        async for data in chunks:
            body += data
            if len(body) > MAX_ERROR_SIZE:
                break
    return body.decode(errors="replace")


async def _unwind(chunks: AsyncIterator[bytes]) -> None:
    """End the chain of generators behind `chunks`, by raising a cancel in the innermost.

    `aclose` stops short of httpcore2's, and leaves them to the garbage collector.
    """
    import httpx2

    with trio.CancelScope() as scope, contextlib.suppress(httpx2.HTTPError):
        scope.cancel()
        async for _ in chunks:
            pass
