"""This module has the HTTP client that the mcp package's transport sends its requests with.

It keeps the server's URL out of logs, and reads each event stream to its end, so that the
connection can be used again.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import httpx2
import mcp_types as types
import trio
from mcp.shared.message import SessionMessage

from ._server import MAX_MESSAGE, Channels

_SESSION_HEADERS = "mcp-session-id", "mcp-protocol-version"
_EVENT_STREAM = "text/event-stream"
_BODY_END_WAIT = 0.05


def origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


class _RedactedURL(httpx2.URL):
    """A URL that prints as its origin, because httpx2 logs every URL and ours may hold a key."""

    def __str__(self) -> str:
        return origin(self)


class HTTPClient(httpx2.AsyncClient):
    """The HTTP client of one connection."""

    def __init__(self, target: httpx2.URL, headers: httpx2.Headers, channels: Channels) -> None:
        super().__init__(
            headers=headers,
            # A tool's own timeout is the only limit on a call, and each holds a connection.
            timeout=httpx2.Timeout(None, connect=30),
            limits=httpx2.Limits(max_connections=None),
        )
        # The transport logs the URL that it is given, so it gets this, and `send` swaps it.
        self.placeholder_url = f"{origin(target)}/..."
        self._target, self._channels = target, channels
        self._end_session_request: httpx2.Request | None = None

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        request.url = _RedactedURL(
            self._target if request.url == self.placeholder_url else request.url
        )
        response = await super().send(request, **options)
        if request.method != "POST":
            return response
        self._channels.failure = (
            f"it answered HTTP {response.status_code}" if response.is_error else ""
        )
        if response.is_success and "mcp-session-id" in request.headers:
            session = {k: v for k, v in request.headers.items() if k in _SESSION_HEADERS}
            self._end_session_request = self.build_request("DELETE", request.url, headers=session)
        kind = response.headers.get("content-type", "").lower()
        if response.status_code == 200 and kind.startswith(_EVENT_STREAM):
            return await _read_ahead(response, self._channels)
        return response

    async def end_session(self) -> None:
        if self._end_session_request is not None:
            with contextlib.suppress(httpx2.HTTPError):
                await self.send(self._end_session_request)


async def _read_ahead(response: httpx2.Response, channels: Channels) -> httpx2.Response:
    """Pass on the events of a response, and return one that holds only its answer.

    The transport would drop the stream at the answer. That costs each call a new connection, and
    leaves four async generators to the garbage collector, of which Trio warns.
    """
    events = aiter(httpx2.EventSource(response, max_event_size=MAX_MESSAGE))
    last_id = retry = ""
    try:
        async for event in events:
            last_id = f"id: {event.id}\n" if event.id else last_id
            retry = retry if event.retry is None else f"retry: {event.retry}\n"
            if event.event != "message" or not event.data:
                continue
            if (message := _unless_answer(event.data)) is None:
                with trio.move_on_after(_BODY_END_WAIT):
                    await _exhaust(events)
                return _with_body(response, "application/json", event.data)
            with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                await channels.received.send(message)
    except httpx2.RequestError as error:
        if not last_id or isinstance(error, httpx2.SSEError):
            raise
    finally:
        # Only a cancel that is raised in the innermost generator ends them all.
        with trio.CancelScope() as scope:
            scope.cancel()
            await _exhaust(events)
        await response.aclose()
    # The stream ended without an answer. Given the last event's id, the transport resumes from
    # there, and without one it fails the request.
    return _with_body(response, _EVENT_STREAM, f"{last_id}{retry}data:\n\n")


def _unless_answer(data: str) -> SessionMessage | None:
    with contextlib.suppress(ValueError):
        message = types.jsonrpc_message_adapter.validate_json(data, by_name=False)
        if isinstance(message, types.JSONRPCRequest | types.JSONRPCNotification):
            return SessionMessage(message)
    return None


async def _exhaust(events: AsyncIterator[object]) -> None:
    with contextlib.suppress(httpx2.HTTPError):
        async for _ in events:
            pass


def _with_body(response: httpx2.Response, kind: str, body: str) -> httpx2.Response:
    headers = {k: v for k, v in response.headers.items() if k in _SESSION_HEADERS}
    headers["content-type"] = kind
    return httpx2.Response(200, headers=headers, content=body.encode(), request=response.request)
