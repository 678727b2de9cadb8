"""What the two ways to reach an MCP server have in common."""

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

# The likes of DEBUG=1 hide nothing, and would blank out every "1".
_SHORTEST_SECRET = 4
# A shorter secret also occurs inside ordinary words.
_DISTINCTIVE = 8


class MCPServerError(TrioAgentError):
    """An MCP server could not be started or reached, died, hung, or gave no usable answer."""


class Wire:
    """The messages of one connection, between the mcp package's client and a transport.

    The outbox is unbounded, because the client shields the sending of a cancellation: a server
    that has stopped reading would otherwise hold up a stop. A transport calls `end` when no
    more will come, and keeps in `trouble` what it knows of a failure.
    """

    def __init__(self) -> None:
        self.outbox, self.to_send = trio.open_memory_channel[SessionMessage](float("inf"))
        self.received, self.inbox = trio.open_memory_channel[SessionMessage | Exception](0)
        self.trouble = ""
        self.ended = trio.Event()
        self.lost = False

    def end(self) -> None:
        # If the client left first, the server has only followed it.
        self.lost = self.received.statistics().open_receive_channels > 0
        self.received.close()
        self.ended.set()


Carry: TypeAlias = Callable[["Server", Wire], AbstractAsyncContextManager[None]]


@attrs.frozen
class Server:
    """How to reach a server. Its `name` is safe to store, and `carry` serves a wire."""

    name: str
    carry: Carry = attrs.field(repr=False)
    secrets: re.Pattern[str] = attrs.field(repr=False)

    def __str__(self) -> str:
        return f"the MCP server {self.name}"

    def quote(self, text: str) -> str:
        """Return foreign text without the secrets that it may echo."""
        return self.secrets.sub("***", text)[:MAX_ERROR_LENGTH]


def any_of(secrets: Iterable[str]) -> re.Pattern[str]:
    patterns = [
        re.escape(text) if len(text) >= _DISTINCTIVE else rf"(?<!\w){re.escape(text)}(?!\w)"
        for text in sorted(set(secrets), key=len, reverse=True)
        if len(text.strip()) >= _SHORTEST_SECRET
    ]
    return re.compile("|".join(patterns) or "(?!)")


def patience() -> float:
    """Return how long one step of a close may take, so that all fit into the runner's grace."""
    return max(0, min(2, (trio.current_effective_deadline() - trio.current_time()) / 3))
