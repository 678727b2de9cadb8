"""This module has what the stdio and HTTP transports share, and keeps secrets out of errors."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import TypeAlias

import attrs
import trio
from mcp.shared.message import SessionMessage

from ..records._errors import TrioAgentError
from ..records._limits import MAX_ERROR_LENGTH, MIB

MAX_MESSAGE = 64 * MIB

# A shorter value, as in DEBUG=1, is no secret, and hiding it would blank out every "1".
_SHORTEST_SECRET = 4
# A shorter secret also occurs inside ordinary words, so it is hidden only as a whole word.
_DISTINCTIVE = 8


class MCPServerError(TrioAgentError):
    """An MCP server could not be started or reached, died, hung, or gave no usable answer."""


class Channels:
    """The messages of one connection, between the mcp package's client and a transport.

    The outbox is unbounded, because the client shields the sending of a cancellation: a server
    that has stopped reading would otherwise hold up a stop. A transport calls `end` when no
    more messages will come, and says in `failure` what it knows to have gone wrong. `lost` is
    whether the server ended the connection before the client did.
    """

    def __init__(self) -> None:
        self.outbox, self.to_send = trio.open_memory_channel[SessionMessage](float("inf"))
        self.received, self.inbox = trio.open_memory_channel[SessionMessage | Exception](0)
        self.failure = ""
        self.ended = trio.Event()
        self.lost = False

    def end(self) -> None:
        # If the client left first, the server has only followed it.
        self.lost = self.received.statistics().open_receive_channels > 0
        self.received.close()
        self.ended.set()


OpenTransport: TypeAlias = Callable[["Server", Channels], AbstractAsyncContextManager[None]]


@attrs.frozen
class Server:
    """How to reach a server. Its `name` is safe to store.

    `open_transport` carries the messages of one connection for as long as its block lasts.
    """

    name: str
    open_transport: OpenTransport = attrs.field(repr=False)
    secrets: re.Pattern[str] = attrs.field(repr=False)

    def __str__(self) -> str:
        return f"the MCP server {self.name}"

    def quote(self, text: str) -> str:
        """Return foreign text without the secrets that it may echo."""
        return self.secrets.sub("***", text)[:MAX_ERROR_LENGTH]


def secret_pattern(secrets: Iterable[str]) -> re.Pattern[str]:
    patterns = [
        re.escape(text) if len(text) >= _DISTINCTIVE else rf"(?<!\w){re.escape(text)}(?!\w)"
        for text in sorted(set(secrets), key=len, reverse=True)
        if len(text.strip()) >= _SHORTEST_SECRET
    ]
    return re.compile("|".join(patterns) or "(?!)")


def close_step_timeout() -> float:
    """Return how long one step of a close may take, so that all fit into the runner's grace."""
    return max(0, min(2, (trio.current_effective_deadline() - trio.current_time()) / 3))
