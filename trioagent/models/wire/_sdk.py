"""This module has what the models that stand on a provider's SDK share. It imports no SDK.

The SDK finds the credentials, signs the request and sends it. The response's bytes are read here,
because the SDKs' own readers have no limit on size, never yield to other tasks while they have
bytes in hand, take a page of HTML for an empty stream, and leave a chain of generators to the
garbage collector after an error.

An SDK may be built on httpx or on httpx2, so the errors of both are known by their classes' names.
"""

import contextlib
import json
import re
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Generic, Protocol, TypeVar

import attrs
import trio

from ._failures import (
    CONNECT_TIMEOUT,
    Failure,
    bad_status,
    cut_off,
    error_in_reply,
    not_a_reply,
    silent,
    unreachable,
)
from ._forms import Json
from ._framing import EventParser
from ._server import Server, to_server

# How long to read on after a whole reply. Without the body's end, the connection is of no more use.
BODY_END_WAIT = 0.1
# Other tasks and a stop are let in after this many bytes, or this many pieces.
BYTES_PER_CHECKPOINT = 16 * 1024
PIECES_PER_CHECKPOINT = 64

# The SDKs set these headers themselves, and errors must be able to quote their values.
_PLAIN_HEADER = re.compile(
    "host|accept.*|connection|content-.*|user-agent|x-stainless-.*|(anthropic|openai)-(version|beta)"
)
_SECRET_ATTRIBUTES = (
    *("api_key", "auth_token", "access_token"),
    *("aws_access_key", "aws_secret_key", "aws_session_token"),
)


class _Client(Protocol):
    async def close(self) -> None: ...


class _Stream(Protocol):
    """What an SDK returns for a request with `stream=True`."""

    @property
    def response(self) -> Any: ...

    async def close(self) -> None: ...


class _Reply(Protocol):
    """A reply so far."""

    @property
    def complete(self) -> bool:
        """Whether the last event has come. None is passed on after that."""

    def add(self, event: Json) -> None:
        """Take one event, or the JSON that came in place of a stream. It may raise `Failure`."""


ClientT = TypeVar("ClientT", bound=_Client)


@attrs.define(eq=False)
class _Slot(Generic[ClientT]):
    client: ClientT | None = None
    opening: trio.Lock = attrs.Factory(trio.Lock)


class Clients(Generic[ClientT]):
    """A client for each Trio loop, because threads can share a model but not a connection.

    `make` is called in a thread, so it may import the SDK. If it only adapts the caller's client,
    `owned` is false, and nothing is ever closed.
    """

    def __init__(self, make: Callable[[], ClientT], *, owned: bool) -> None:
        self._make = make
        self._owned = owned
        self._slots = weakref.WeakKeyDictionary[trio.lowlevel.TrioToken, _Slot[ClientT]]()

    async def get(self) -> ClientT:
        """Return this loop's client, or raise `Failure`."""
        slot = self._slots.setdefault(trio.lowlevel.current_trio_token(), _Slot())
        if slot.client is not None:
            return slot.client
        async with slot.opening:
            if slot.client is None:
                # Importing an SDK and loading certificates would stall every other task. A client
                # that a cancel abandons holds no socket.
                slot.client = await trio.to_thread.run_sync(self._new, abandon_on_cancel=True)
            return slot.client

    async def aclose(self) -> None:
        """Close this loop's connections, even when cancelled. The next request opens new ones."""
        slot = self._slots.get(trio.lowlevel.current_trio_token())
        if self._owned and slot is not None and slot.client is not None:
            client, slot.client = slot.client, None
            await client.close()
        await trio.lowlevel.checkpoint()

    def _new(self) -> ClientT:
        try:
            return self._make()
        except Exception as error:
            # The text of any other error can hold a proxy's password.
            detail = str(error) if isinstance(error, OSError | ImportError) else ""
            raise Failure(
                "cannot be reached with this environment",
                "check SSL_CERT_FILE, HTTP_PROXY, HTTPS_PROXY and ALL_PROXY",
                detail or type(error).__name__,
            ) from None


def http_options(sdk: Any) -> dict[str, Any]:
    """Return the arguments for the `DefaultAsyncHttpxClient` of an SDK's module."""
    limits = type(sdk.DEFAULT_CONNECTION_LIMITS)
    return {
        "limits": limits(max_connections=None, max_keepalive_connections=100),
        "follow_redirects": False,  # A key in a header would go along to the other host.
        "headers": {"Accept-Encoding": "identity"},  # A compressor holds small events back.
    }


def request_timeout(sdk: Any) -> Any:
    """Return the `timeout` for each request, which leaves the waiting to `idle_timeout`."""
    return sdk.Timeout(None, connect=CONNECT_TIMEOUT)


class Unlogged(str):
    """A secret that stays out of an SDK's debug log, which has the `repr` of each request."""

    def __repr__(self) -> str:
        return "'***'"


def keys_of(client: object) -> list[str]:
    """Return the secrets that a caller's client holds."""
    values = (getattr(client, name, None) for name in _SECRET_ATTRIBUTES)
    return [value for value in values if value and isinstance(value, str)]


@attrs.define(eq=False, repr=False)
class Exchange:
    """The attempts at one request. `expected` completes "sent something that is not ...".

    `server` gains the secrets of each request as it was sent, because a caller's client can fetch
    tokens that nobody else knows of.
    """

    server: Server
    expected: str = attrs.field(kw_only=True)
    idle_timeout: float = attrs.field(kw_only=True)
    has_media: bool = attrs.field(kw_only=True)

    async def run(self, send: Callable[[], Awaitable[_Stream]], reply: _Reply) -> None:
        """Call `send` once, and read events until `reply` is complete, or raise `Failure`.

        A cancel closes the connection at once. What `reply.add` raises is passed on.
        """
        with trio.move_on_after(self.idle_timeout) as idle:
            try:
                stream = await send()
            except Exception as error:
                raise self._failure_to_send(error) from None
            chunks = stream.response.aiter_bytes()
            try:
                self._learn_secrets(stream.response.request)
                await self._read(chunks, reply, idle)
            finally:
                await _close(stream, chunks)
        if not reply.complete:
            raise silent(self.idle_timeout) if idle.cancelled_caught else cut_off()

    async def _read(
        self, chunks: AsyncIterator[bytes], reply: _Reply, idle: trio.CancelScope
    ) -> None:
        parser, work = EventParser(), 0
        while (data := await _next_chunk(chunks, reply)) is not None:
            for start in range(0, len(data), BYTES_PER_CHECKPOINT):
                piece = data[start : start + BYTES_PER_CHECKPOINT]
                if not reply.complete and (events := parser.feed(piece)):
                    for event in events:
                        self._add(event, reply)
                    self._move_deadline(idle, reply)
                work += len(piece) + BYTES_PER_CHECKPOINT // PIECES_PER_CHECKPOINT
                if work >= BYTES_PER_CHECKPOINT:
                    work = 0
                    await trio.lowlevel.checkpoint()
        for last in filter(_parse, parser.end()):
            self._add(last, reply)
        # A server can send one JSON body in place of a stream, or a bare error in the middle.
        if not reply.complete and (body := parser.other.strip()):
            self._add(body, reply)
            if not reply.complete:
                raise not_a_reply(body, self.expected, self.server)

    def _add(self, text: str, reply: _Reply) -> None:
        if reply.complete or text in ("[DONE]", "null"):
            return
        if (event := _parse(text)) is None:
            raise not_a_reply(text, self.expected, self.server)
        if _is_error(event):
            raise self._error(event)
        reply.add(event)

    def _move_deadline(self, idle: trio.CancelScope, reply: _Reply) -> None:
        if reply.complete:
            idle.relative_deadline = BODY_END_WAIT
        elif (due := trio.current_time() + self.idle_timeout) > idle.deadline:
            # Moving a deadline costs as much as parsing an event, so it moves a little further.
            idle.deadline = due + self.idle_timeout / 1000

    def _error(self, error: object) -> Failure:
        return error_in_reply(error, self.server, has_media=self.has_media)

    def _failure_to_send(self, error: Exception) -> Failure:
        if _is_a(error, "APIError"):
            self._learn_secrets(error.request)  # type: ignore[attr-defined]
        if _is_a(error, "APIStatusError"):
            response = error.response  # type: ignore[attr-defined]
            status, headers, body = response.status_code, response.headers, response.text
            return bad_status(status, headers, body, self.server, has_media=self.has_media)
        cause = (error.__cause__ or error) if _is_a(error, "APIConnectionError") else error
        if _is_a(cause, "ConnectError", "ConnectTimeout", "ProxyError"):
            return unreachable(cause, self.server)
        if _is_a(cause, "NetworkError", "RemoteProtocolError", "SSLError"):
            return cut_off(str(cause))
        # The text of a local protocol error quotes the header that it refuses.
        detail = "" if _is_a(cause, "LocalProtocolError") else str(cause)
        return Failure(
            "could not be asked",
            "check the client's settings and credentials",
            f"{type(cause).__name__}: {detail}".removesuffix(": "),
        )

    def _learn_secrets(self, request: Any) -> None:
        headers = {k: v for k, v in request.headers.items() if not _PLAIN_HEADER.fullmatch(k)}
        sent = to_server(str(request.url), self.server.remedies, headers=[headers])
        secrets = sorted({*self.server.secrets, *sent.secrets}, key=len, reverse=True)
        self.server = attrs.evolve(self.server, has_key=sent.has_key, secrets=tuple(secrets))


async def _next_chunk(chunks: AsyncIterator[bytes], reply: _Reply) -> bytes | None:
    try:
        return await anext(chunks, None)
    except Exception as error:
        if reply.complete:
            return None
        raise cut_off(str(error)) from None


async def _close(stream: _Stream, chunks: AsyncIterator[bytes]) -> None:
    """End the chain of generators behind `chunks`, by raising a cancel in the innermost.

    That closes the socket, if the body has not been read to its end. `aclose` stops short of
    httpcore's generators, and leaves them to the garbage collector.
    """
    with trio.CancelScope() as scope, contextlib.suppress(Exception):
        scope.cancel()
        async for _ in chunks:
            pass
    await stream.close()


def _is_error(event: Json) -> bool:
    if "type" in event:
        return event["type"] == "error" or bool(event.get("error"))
    # A whole response that has failed has its usage beside the error, so it is still a reply.
    return "usage" not in event and any(map(event.get, ("error", "message", "detail")))


def _is_a(error: BaseException, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _parse(text: str) -> Json | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if isinstance(value, list) and len(value) == 1:  # Google wraps its errors in a list.
        [value] = value
    return value if isinstance(value, dict) else None
