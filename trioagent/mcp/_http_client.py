"""This module has the HTTP client that the mcp package's transport sends its requests with.

It keeps the server's URL and the session's id out of logs, and notes which requests cannot have
been carried out. It also reads each event stream to its end, so that the connection can be used
again.
"""

import contextlib
import re
from collections.abc import AsyncIterator
from typing import Any

import httpx2
import mcp_types as types
import trio
from mcp.shared.message import SessionMessage

from ..models.wire._logs import hide_in_logs
from ._server import (
    CALL_ID_KEY,
    MAX_MESSAGE,
    Channels,
    Delivery,
    Secrets,
    Session,
    current_delivery,
)

_SESSION_HEADERS = "mcp-session-id", "mcp-protocol-version"
# At the level DEBUG, httpcore2 logs a response's headers before anything here has seen them.
_SESSION_ID_IN_LOG = re.compile(r"(?<=b'mcp-session-id', b')[^']*", re.IGNORECASE)
_EVENT_STREAM = "text/event-stream"
_BODY_END_WAIT = 0.05
# With these a server, or a proxy before it, turns a request away without acting on it.
_REFUSALS = frozenset({307, 308, 400, 401, 402, 403, 404, 405, 406, 407, 413, 414, 415, 429, 431})


def origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


class _RedactedURL(httpx2.URL):
    """A URL that prints as its origin, because httpx2 logs every URL and ours may hold a key."""

    def __str__(self) -> str:
        return origin(self)


class HTTPClient(httpx2.AsyncClient):
    """The HTTP client of one connection."""

    def __init__(
        self,
        target: httpx2.URL,
        headers: httpx2.Headers,
        auth: httpx2.Auth | None,
        secrets: Secrets,
        channels: Channels,
    ) -> None:
        super().__init__(
            headers=headers,
            auth=auth,
            # The hooks see each request as it goes out, also those that `auth` repeats.
            event_hooks={"request": [self._on_request], "response": [self._on_response]},
            # A tool's own timeout is the only limit on a call, and each holds a connection.
            timeout=httpx2.Timeout(None, connect=30),
            limits=httpx2.Limits(max_connections=None),
        )
        # The transport logs the URL that it is given, so it gets this, and `send` swaps it.
        self.placeholder_url = f"{origin(target)}/..."
        self._target, self._secrets, self._channels = target, secrets, channels
        self._extensions: dict[str, str] = {}
        if channels.session is not None:
            self.headers.update(_headers_of(channels.session))

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        # This is never reset, because the transport goes on to log what it finds in the response.
        # Only the connection's own tasks come here.
        hide_in_logs(self._hide)
        request.url = _RedactedURL(
            self._target if request.url == self.placeholder_url else request.url
        )
        # An OAuth provider finds the server's URL there, and binds its tokens to it.
        for key, value in request.extensions.items():
            if value == self.placeholder_url:
                self._extensions[key] = str(self._target)
        request.extensions = {**request.extensions, **self._extensions}
        delivery = _delivery_of(request)
        delivery.may_have_arrived = False
        try:
            response = await super().send(request, **options)
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            delivery.may_have_arrived = False
            raise
        if request.method != "POST":
            return response
        self._channels.failure = (
            f"it answered HTTP {response.status_code}" if response.is_error else ""
        )
        session = [request.headers.get(name, "") for name in _SESSION_HEADERS]
        if response.is_success and all(session):
            self._channels.session = Session(*session)
        kind = response.headers.get("content-type", "").lower()
        if response.status_code == 200 and kind.startswith(_EVENT_STREAM):
            return await _read_ahead(response, self._channels)
        return response

    async def end_session(self) -> None:
        if self._channels.session is not None:
            # An `auth` may raise anything, and the server ends an idle session by itself.
            with contextlib.suppress(Exception):
                headers = _headers_of(self._channels.session)
                await self.delete(self._target, headers=headers, extensions=self._extensions)

    def _hide(self, text: str) -> str:
        return _SESSION_ID_IN_LOG.sub("***", self._secrets.hide(text))

    async def _on_request(self, request: httpx2.Request) -> None:
        _delivery_of(request).may_have_arrived = True
        if token := request.headers.get("authorization"):
            self._secrets.add_token(token.rpartition(" ")[2])
        if session_id := request.headers.get("mcp-session-id"):
            self._secrets.add_token(session_id)

    async def _on_response(self, response: httpx2.Response) -> None:
        if session_id := response.headers.get("mcp-session-id"):
            self._secrets.add_token(session_id)
        delivery = _delivery_of(response.request)
        delivery.status = response.status_code
        delivery.may_have_arrived = response.status_code not in _REFUSALS
        delivery.retry_after = response.headers.get("retry-after", "")


def _headers_of(session: Session) -> dict[str, str]:
    return dict(zip(_SESSION_HEADERS, (session.id, session.version), strict=True))


def _delivery_of(request: httpx2.Request) -> Delivery:
    """Return where to note what comes of a request. Nobody reads that of a GET or of a sign-in."""
    is_message = request.method == "POST" and isinstance(request.url, _RedactedURL)
    return (current_delivery.get() if is_message else None) or Delivery()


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
            _name_its_call(message, _delivery_of(response.request).call_id)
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


def _name_its_call(item: SessionMessage, call_id: str | None) -> None:
    """Note in a server's request on which call's stream it came, as nothing else in it says."""
    if call_id and isinstance(item.message, types.JSONRPCRequest) and item.message.params:
        meta = item.message.params.setdefault("_meta", {})
        if isinstance(meta, dict):
            meta[CALL_ID_KEY] = call_id


async def _exhaust(events: AsyncIterator[object]) -> None:
    with contextlib.suppress(httpx2.HTTPError):
        async for _ in events:
            pass


def _with_body(response: httpx2.Response, kind: str, body: str) -> httpx2.Response:
    headers = {k: v for k, v in response.headers.items() if k in _SESSION_HEADERS}
    headers["content-type"] = kind
    return httpx2.Response(200, headers=headers, content=body.encode(), request=response.request)
