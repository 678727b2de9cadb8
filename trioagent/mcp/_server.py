"""This module has what the stdio and HTTP transports share, and keeps secrets out of errors."""

import collections
import contextvars
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import TypeAlias

import attrs
import mcp_types as types
import trio
from mcp.shared.message import SessionMessage

from ..records._errors import TrioAgentError
from ..records._limits import MAX_ERROR_LENGTH, MIB

MAX_MESSAGE = 64 * MIB
CALL_ID_KEY = "trioagent/call_id"

# A shorter value, as in DEBUG=1, is no secret, and hiding it would blank out every "1".
_SHORTEST_SECRET = 4
# A shorter secret also occurs inside ordinary words, so it is hidden only as a whole word.
_DISTINCTIVE = 8
# Tokens are replaced as they expire, and only the latest can still be echoed.
_MOST_TOKENS = 32


class MCPServerError(TrioAgentError):
    """An MCP server could not be started or reached, died, hung, or gave no usable answer."""


class ToolError(Exception):
    """The server has answered that a call failed."""


@attrs.define(auto_exc=True, slots=False)
class RequestFailed(Exception):
    """A request got no result. `text` has no secrets, and `answer` is the server's error, as is."""

    text: str
    may_have_arrived: bool = True
    has_lost_session: bool = False
    answer: types.ErrorData | None = attrs.field(default=None, repr=False)
    # Whether the answer is the server's own, and was not made up for an HTTP error.
    is_own_answer: bool = False

    @property
    def code(self) -> int | None:
        return None if self.answer is None else self.answer.code

    def __str__(self) -> str:
        return self.text


@attrs.frozen
class Session:
    """What a second client needs to join an HTTP session. Only versions before 2026 have those."""

    id: str
    version: str


@attrs.define
class Delivery:
    """What the HTTP transport has learnt of one request, and the mcp package's errors leave out."""

    call_id: str | None = None
    may_have_arrived: bool = True
    status: int = 0
    retry_after: str = ""


# The sender of a request sets this, and the transport runs in a copy of the sender's context.
current_delivery = contextvars.ContextVar[Delivery | None]("trioagent.mcp.delivery", default=None)

Outgoing: TypeAlias = tuple[SessionMessage, contextvars.Context]


class Outbox(trio.abc.SendChannel[SessionMessage]):
    """Queues each message with its sender's context.

    Besides our `Delivery`, that holds the request's clock, which the mcp package stops while a
    person signs in.
    """

    def __init__(self, channel: trio.MemorySendChannel[Outgoing]) -> None:
        self._channel = channel

    async def send(self, value: SessionMessage) -> None:
        await self._channel.send((value, contextvars.copy_context()))

    def close(self) -> None:
        self._channel.close()

    async def aclose(self) -> None:
        await self._channel.aclose()


class Channels:
    """The messages of one connection, between the mcp package's client and a transport.

    The outbox is unbounded, because the client shields the sending of a cancellation: a server
    that has stopped reading would otherwise hold up a stop. A transport calls `end` when no
    more messages will come, and says in `failure` what it knows to have gone wrong. `lost` is
    whether the server ended the connection before the client did.

    `session` is the HTTP session, which is given at the start if it is another client's. The
    transport ends it on leaving, unless it was joined, or `tasks` has the ids of unfinished tasks.
    """

    def __init__(self, session: Session | None = None) -> None:
        self.session, self.has_joined = session, session is not None
        self.tasks: set[str] = set()
        queue, self.to_send = trio.open_memory_channel[Outgoing](float("inf"))
        self.outbox = Outbox(queue)
        self.received, self.inbox = trio.open_memory_channel[SessionMessage | Exception](0)
        self.failure = ""
        self.ended = trio.Event()
        self.lost = False

    def end(self) -> None:
        # If the client left first, the server has only followed it.
        self.lost = self.received.statistics().open_receive_channels > 0
        self.received.close()
        self.ended.set()


class Secrets:
    """What errors and logs hide: the values of a server's settings, and the tokens sent to it."""

    def __init__(self, fixed: Iterable[str]) -> None:
        self._fixed = set(fixed)
        self._tokens = collections.deque[str](maxlen=_MOST_TOKENS)
        self._pattern = _pattern_of(self._fixed)

    def add_token(self, token: str) -> None:
        if token not in self._fixed and token not in self._tokens:
            self._tokens.append(token)
            self._pattern = _pattern_of({*self._fixed, *self._tokens})

    def hide(self, text: str) -> str:
        return self._pattern.sub("***", text)


OpenTransport: TypeAlias = Callable[["Server", Channels], AbstractAsyncContextManager[None]]


@attrs.frozen
class Server:
    """How to reach a server. Its `name` is safe to store.

    `open_transport` carries the messages of one connection for as long as its block lasts.
    `is_child` is whether the server is a process of ours, which ends with its connection. The
    last three are options of `MCPToolset`.
    """

    name: str
    open_transport: OpenTransport = attrs.field(repr=False)
    secrets: Secrets = attrs.field(repr=False)
    is_child: bool = False
    connect_timeout: float = 30.0
    elicitation: bool = False
    tasks: bool | None = None

    def __str__(self) -> str:
        return f"the MCP server {self.name}"

    def quote(self, text: str) -> str:
        """Return foreign text without the secrets that it may echo."""
        return self.secrets.hide(text)[:MAX_ERROR_LENGTH]


def _pattern_of(secrets: set[str]) -> re.Pattern[str]:
    patterns = [
        re.escape(text) if len(text) >= _DISTINCTIVE else rf"(?<!\w){re.escape(text)}(?!\w)"
        for text in sorted(secrets, key=len, reverse=True)
        if len(text.strip()) >= _SHORTEST_SECRET
    ]
    return re.compile("|".join(patterns) or "(?!)")


def close_step_timeout() -> float:
    """Return how long one step of a close may take, so that all fit into the runner's grace."""
    return max(0, min(2, (trio.current_effective_deadline() - trio.current_time()) / 3))
