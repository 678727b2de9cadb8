"""This module reaches an MCP server at a URL, through the mcp package's HTTP transport."""

import base64
import contextlib
import functools
import re
import uuid
from collections.abc import AsyncIterator, Mapping
from urllib.parse import unquote

import anyio
import httpx2
import mcp_types as types
import trio
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from ._http_client import HTTPClient, origin
from ._server import MAX_MESSAGE, Channels, Secrets, Server, close_step_timeout

# Some services put a key in the path. A shorter segment is taken for a word, such as "mcp".
_SHORTEST_PATH_KEY = 16


def http_server(url: str, headers: Mapping[str, str], auth: httpx2.Auth | None) -> Server:
    if not isinstance(auth, httpx2.Auth | None):
        raise TypeError(
            f"auth must be an httpx2.Auth, not {type(auth).__name__}: take one from "
            "mcp.client.oauth, such as BrowserAuth, ClientCredentialsAuth or BearerAuth"
        )
    target, sent = _parse(url), httpx2.Headers()
    segments = [*target.path.split("/"), *target.raw_path.decode().partition("?")[0].split("/")]
    secrets = [segment for segment in segments if len(segment) >= _SHORTEST_PATH_KEY]
    for pair in target.query.decode().split("&"):
        value = pair.split("=", 1)[-1]
        secrets += [value, unquote(value)]
    if target.userinfo:
        login = f"{target.username}:{target.password}".encode()
        sent["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        secrets += [target.username, target.password, *target.userinfo.decode().split(":")]
    for key, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", key, re.ASCII):
            raise ValueError("a header's name is malformed: pass headers={'Name': 'value'}")
        if not (isinstance(value, str) and value.strip().isprintable() and value.isascii()):
            raise ValueError(f"the header {key} must be one line of ASCII text: copy it again")
        sent[key] = value.strip()
    if auth is not None and "Authorization" in sent:
        raise ValueError("auth would replace the Authorization header or the URL's login: give one")
    for value in sent.values():
        secrets += [value, value.rpartition(" ")[2]]
    open_transport = functools.partial(_transport, target.copy_with(userinfo=b""), sent, auth)
    return Server(origin(target), open_transport, Secrets(secrets))


def _parse(url: str) -> httpx2.URL:
    with contextlib.suppress(httpx2.InvalidURL, ValueError):
        target = httpx2.URL(url.strip())
        in_range = target.port is None or 0 < target.port < 65536
        if target.scheme in ("http", "https") and target.host and in_range:
            return target
    # The URL is not quoted, because there is no telling which part of it is a password.
    raise ValueError(
        "the MCP server's URL is malformed: pass the likes of http://localhost:8000/mcp, "
        "with any password in it percent-encoded"
    )


@contextlib.asynccontextmanager
async def _transport(
    target: httpx2.URL,
    headers: httpx2.Headers,
    auth: httpx2.Auth | None,
    server: Server,
    channels: Channels,
) -> AsyncIterator[None]:
    client = HTTPClient(target, headers, auth, server.secrets, channels)
    ids = _RequestIds(f"{uuid.uuid4().hex}-" if channels.has_joined else "")
    transport = streamable_http_client(
        client.placeholder_url,
        http_client=client,
        terminate_on_close=False,
        max_sse_event_size=MAX_MESSAGE,
        keep_open_on_network_error=True,
    )
    async with client:
        async with transport as (incoming, outgoing), trio.open_nursery() as nursery:

            async def send() -> None:
                async with outgoing:
                    async for message, context in channels.to_send:
                        async with trio.open_nursery() as sender:
                            context.run(sender.start_soon, send_one, ids.outward(message))

            async def send_one(message: SessionMessage) -> None:
                with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    await outgoing.send(message)

            async def receive() -> None:
                async for message in incoming:
                    with contextlib.suppress(trio.BrokenResourceError):
                        await channels.received.send(ids.inward(message))
                channels.end()

            nursery.start_soon(send)
            nursery.start_soon(receive)
            yield
            # The transport ends once it has posted what is queued, such as cancellations.
            channels.outbox.close()
            with trio.move_on_after(close_step_timeout()):
                await channels.ended.wait()
            nursery.cancel_scope.cancel()
        # The session is ended here, because the transport would do it with no time limit, or behind
        # a shield of five seconds.
        with trio.move_on_after(close_step_timeout()):
            if not (channels.has_joined or channels.tasks):
                await client.end_session()


class _RequestIds:
    """Gives our requests' ids a prefix, if there is one.

    Every client counts its requests from 1. In a session that two of them share, the server would
    give one the answer that is meant for the other.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def outward(self, item: SessionMessage) -> SessionMessage:
        match item.message if self._prefix else None:
            case types.JSONRPCRequest() as request:
                request.id = f"{self._prefix}{request.id}"
            case types.JSONRPCNotification(method="notifications/cancelled", params=dict(params)):
                params["requestId"] = f"{self._prefix}{params['requestId']}"
        return item

    def inward(self, item: SessionMessage | Exception) -> SessionMessage | Exception:
        answer = item.message if self._prefix and isinstance(item, SessionMessage) else None
        if isinstance(answer, types.JSONRPCResponse | types.JSONRPCError):
            with contextlib.suppress(ValueError):
                answer.id = int(str(answer.id).removeprefix(self._prefix))
        return item
