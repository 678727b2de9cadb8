"""This module makes the attempts at one request by way of a provider's SDK. It imports no SDK.

The SDK finds the credentials, signs the request and sends it. The response's bytes are read here,
because the SDKs' own readers have no limit on size, never yield to other tasks while they have
bytes in hand, take a page of HTML for an empty stream, and leave a chain of generators to the
garbage collector after an error.

An SDK may be built on httpx or on httpx2, so the errors of both are known by their classes' names.
"""

import json
import re
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, Protocol, Self

import attrs

from ...records._request import ModelRequest
from ._failures import (
    Failure,
    bad_status,
    cut_off,
    error_in_reply,
    not_a_reply,
    silent,
    unreachable,
)
from ._forms import Json, has_media
from ._framing import EventParser
from ._logs import hide_in_logs
from ._reading import BODY_END_WAIT, IdleTimer, read_body, unwind
from ._sdk_connection import Connection, Route, secrets_in
from ._server import to_server

# These headers hold no secret. The SDKs set them, and errors must be able to quote their values.
_PLAIN_HEADER = re.compile(
    "host|accept.*|connection|content-.*|user-agent|x-stainless-.*|(anthropic|openai)-(version|beta)"
)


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


class Exchange:
    """The attempts at one request.

    `server` gains the secrets of each request as it was sent, because a caller's client can fetch
    tokens that nobody else knows of.
    """

    def __init__(self, connection: Connection, request: ModelRequest, route: Route) -> None:
        self.server = route.server
        self._request = request
        self._connection = connection
        self._extra_headers = request.settings.extra_headers
        self._idle_timeout = connection.idle_timeout
        self._expected = connection.api.expected
        self._unused_route: Route | None = route

    @classmethod
    async def begin(cls, connection: Connection, request: ModelRequest) -> Self:
        return cls(connection, request, await connection.route(request.settings.extra_headers))

    def has_media(self) -> bool:
        """Whether the request has any. It reads the whole history, so it is only for errors."""
        return has_media(self._request)

    async def run(self, make_body: Callable[[], Json], reply: _Reply) -> None:
        """Ask once, and read events until `reply` is complete, or raise `Failure`.

        The SDK is loaded before `make_body` is called. A cancel closes the connection at once. What
        `reply.add` raises is passed on.
        """
        connection = self._connection
        # A token can expire in the wait before a retry, so a route serves only one attempt.
        route = self._unused_route or await connection.route(self._extra_headers)
        self._unused_route = None
        client = await connection.client(route)
        body = make_body()
        self._hide([*route.server.secrets, *secrets_in(body)])
        try:
            await self._ask(lambda: connection.send(client, body, route), reply)
        except Failure as failure:
            if failure.status == 401 and connection.renews_tokens:
                failure.retries = 1  # The token may have expired on its way.
            raise

    async def _ask(self, send: Callable[[], Awaitable[_Stream]], reply: _Reply) -> None:
        idle = IdleTimer(self._idle_timeout)
        with idle.scope:
            token = hide_in_logs(self.server.hide)
            try:
                stream = await send()
            except Exception as error:
                raise self._failure_to_send(error) from None
            finally:
                token.var.reset(token)
            chunks = stream.response.aiter_bytes()
            try:
                self._learn_secrets(stream.response.request)
                await self._read(_Chunks(chunks, reply), reply, idle)
            finally:
                await unwind(chunks)
                await stream.close()
        if not reply.complete:
            raise silent(self._idle_timeout) if idle.scope.cancelled_caught else cut_off()

    async def _read(self, chunks: AsyncIterator[bytes], reply: _Reply, idle: IdleTimer) -> None:
        parser = EventParser()

        def feed(piece: bytes) -> None:
            if not reply.complete and (events := parser.feed(piece)):
                for event in events:
                    self._add(event, reply)
                if reply.complete:
                    idle.scope.relative_deadline = BODY_END_WAIT
                else:
                    idle.restart()

        await read_body(chunks, feed)
        for last in filter(_parse, parser.end()):
            self._add(last, reply)
        # A server can send one JSON body in place of a stream, or a bare error in the middle.
        if not reply.complete and (body := parser.other.strip()):
            self._add(body, reply)
            if not reply.complete:
                raise not_a_reply(body, self._expected, self.server)

    def _add(self, text: str, reply: _Reply) -> None:
        if reply.complete or text in ("[DONE]", "null"):
            return
        if (event := _parse(text)) is None:
            raise not_a_reply(text, self._expected, self.server)
        if _is_error(event):
            raise self._error(event)
        reply.add(event)

    def _error(self, error: object) -> Failure:
        return error_in_reply(error, self.server, has_media=self.has_media())

    def _failure_to_send(self, error: Exception) -> Failure:
        # Since version 3, OpenAI's SDK takes the credentials out of its error's request. The server
        # may have echoed them, and the error before it has the request as it was sent.
        for each in (error, error.__context__):
            if each is not None and _is_a(each, "APIError", "HTTPStatusError"):
                self._learn_secrets(each.request)  # type: ignore[attr-defined]
        if _is_a(error, "APIStatusError"):
            response = error.response  # type: ignore[attr-defined]
            status, headers, body = response.status_code, response.headers, response.text
            return bad_status(status, headers, body, self.server, has_media=self.has_media())
        cause = (error.__cause__ or error) if _is_a(error, "APIConnectionError") else error
        if _is_a(cause, "ConnectError", "ConnectTimeout", "ProxyError"):
            return unreachable(cause, self.server)
        if _is_a(cause, "NetworkError", "RemoteProtocolError", "SSLError"):
            return cut_off(str(cause))
        return Failure(
            "could not be asked",
            "check the client's settings and credentials, or use it by itself to see why",
            f"{type(cause).__name__}: {_safe_words(cause)}".removesuffix(": "),
        )

    def _learn_secrets(self, request: Any) -> None:
        headers = {k: v for k, v in request.headers.items() if not _PLAIN_HEADER.fullmatch(k)}
        sent = to_server(str(request.url), self.server.remedies, headers=[headers])
        self.server = attrs.evolve(self.server, has_key=sent.has_key)
        self._hide(sent.secrets)

    def _hide(self, secrets: Iterable[str]) -> None:
        longest_first = sorted({*self.server.secrets, *secrets}, key=len, reverse=True)
        self.server = attrs.evolve(self.server, secrets=tuple(longest_first))


def _safe_words(error: BaseException) -> str:
    """Return the text of an error from before a request was sent, unless it may quote a secret.

    Such an error can come from the code that finds the credentials. Those cannot be hidden, because
    they are not known here yet. So only two kinds of text are kept: that of the SDKs' own errors
    and of an `ImportError`, and a text that is a constant in the code, which can quote nothing.
    """
    text = str(error)
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    is_literal = any(text in frame.f_code.co_consts for frame in frames)
    return (
        text if is_literal or _is_a(error, "ImportError", "AnthropicError", "OpenAIError") else ""
    )


@attrs.frozen
class _Chunks(AsyncIterator[bytes]):
    """The chunks of a body. An error in reading them is a `Failure`, unless the reply is whole."""

    _chunks: AsyncIterator[bytes]
    _reply: _Reply

    async def __anext__(self) -> bytes:
        try:
            return await anext(self._chunks)
        except Exception as error:
            if isinstance(error, StopAsyncIteration) or self._reply.complete:
                raise StopAsyncIteration from None
            raise cut_off(str(error)) from None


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
