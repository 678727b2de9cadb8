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
from ..wire._logs import hide_in_logs
from ..wire._reading import BODY_END_WAIT, IdleTimer, read_body, unwind
from ._reply import Reply

if TYPE_CHECKING:
    import httpx2

# How long to wait for the usage after a finish reason, and for the body of an error.
TRAILER_WAIT = 2.0
MAX_ERROR_SIZE = 64 * 1024


class Client:
    """The connections of one Trio loop. Making one blocks, so that is done in a thread."""

    def __init__(self) -> None:
        import httpx2

        self._http = httpx2.AsyncClient(
            headers={
                "Content-Type": "application/json",
                "Accept": "text/event-stream, application/json",
                "Accept-Encoding": "identity",  # A compressor holds small events back.
            },
            timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=100),
        )
        # The latest endpoint, with its URL and headers as httpx2 has parsed them.
        self._parsed: tuple[Endpoint, httpx2.URL, httpx2.Headers] | None = None

    async def aclose(self) -> None:
        await self._http.aclose()

    async def exchange(
        self, endpoint: Endpoint, body: Content, reply: Reply, idle_timeout: float
    ) -> ModelReply:
        """Send `body` once and read the response into `reply`, or raise `Failure`."""
        import httpx2

        idle = IdleTimer(idle_timeout)
        try:
            with idle.scope:
                await _read_response(await self._send(endpoint, body), reply, idle)
        except (httpx2.InvalidURL, UnicodeError) as error:
            raise Failure("has a malformed URL", CHECK_URL, str(error)) from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise unreachable(error, endpoint.server) from None
        except (httpx2.HTTPError, ssl.SSLError) as error:
            if not reply.complete:
                remedy = TRY_LATER if reply.events else f"{TRY_LATER}, or {CHECK_URL}"
                raise cut_off(str(error), remedy) from None
        if idle.scope.cancelled_caught and not reply.complete:
            raise silent(idle_timeout)
        return reply.end()

    async def _send(self, endpoint: Endpoint, body: Content) -> "httpx2.Response":
        import httpx2

        if self._parsed is None or self._parsed[0] is not endpoint:
            headers = self._http.headers.copy()
            headers.update(endpoint.headers)
            self._parsed = endpoint, httpx2.URL(endpoint.url), headers
        _, url, headers = self._parsed
        content, length = body.for_httpx()
        if length:
            headers = headers.copy()
            headers.update(length)
        cookies = self._http.cookies
        request = httpx2.Request("POST", url, headers=headers, cookies=cookies, content=content)
        token = hide_in_logs(endpoint.server.hide)
        try:
            return await self._http.send(request, stream=True)
        finally:
            token.var.reset(token)


async def _read_response(response: "httpx2.Response", reply: Reply, idle: IdleTimer) -> None:
    def feed(piece: bytes) -> None:
        if not reply.feed(piece):
            return
        if reply.done:
            idle.scope.relative_deadline = BODY_END_WAIT
        elif reply.ending:
            idle.scope.relative_deadline = min(TRAILER_WAIT, idle.seconds)
        else:
            idle.restart()

    chunks = response.aiter_bytes()
    try:
        if not response.is_success:
            text = await _read_error(chunks)
            raise reply.turned_down(response.status_code, response.headers, text)
        await read_body(chunks, feed)  # httpx2 closes a response that has been read to its end.
    except BaseException:
        try:
            await unwind(chunks)
        finally:
            await response.aclose()
        raise


async def _read_error(chunks: AsyncIterator[bytes]) -> str:
    import httpx2

    body = b""
    with trio.move_on_after(TRAILER_WAIT), contextlib.suppress(httpx2.HTTPError):
        async for data in chunks:
            body += data
            if len(body) > MAX_ERROR_SIZE:
                break
    return body.decode(errors="replace")
