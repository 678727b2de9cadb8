"""This module holds one connection to an MCP server, from its handshake to its close.

A connection is never opened again. Once it is not `usable`, the toolset makes a new one.
"""

import contextlib
import logging
import math
from typing import Any

import mcp_types as types
import trio
from mcp import Client, MCPError
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from ..records._values import describe_error
from ._server import Channels, MCPServerError, Server

logger = logging.getLogger("trioagent.mcp")

CALL_ID_KEY = "trioagent/call_id"


class Connection:
    """A connection that the runs of one toolset share. `run` is the task that holds it open."""

    def __init__(self, server: Server, timeout: float) -> None:
        self.usable = True
        self.calls = 0
        self.closed = trio.Event()
        self._server, self._timeout = server, timeout
        self._channels = Channels()
        self._client: Client | None = None
        self._failure = f"{server} was closed as it connected"
        self._connect_ended, self._close_requested = trio.Event(), trio.Event()
        self._listing = trio.Lock()
        self._tools: list[types.Tool] = []
        # `_changes` counts the signs that the tools may have changed. The cached list holds while
        # that count is what it was at the listing, and until the list expires.
        self._changes, self._listed, self._expires = 0, -1, -math.inf
        self._hears_changes = False

    @property
    def connected(self) -> bool:
        return self._client is not None

    def retire(self) -> None:
        """Close once the calls that are under way have ended."""
        self.usable = False
        if not self.calls:
            self._close_requested.set()

    def close(self) -> None:
        self.usable = False
        self._close_requested.set()

    async def opened(self) -> Client:
        await self._connect_ended.wait()
        if self._client is None:
            raise MCPServerError(self._failure)
        return self._client

    async def list_tools(self) -> list[types.Tool]:
        """Return the server's tools. It is the same list object until they may have changed."""
        client, asked = await self.opened(), trio.current_time()
        try:
            with trio.move_on_after(self._timeout):
                async with self._listing:
                    if self._listed != self._changes or self._expires < asked:
                        await self._list(client)
                    return self._tools
            cause = f"within {self._timeout:g} s: check it, or raise connect_timeout"
        except Exception as error:
            cause = f"({self.explain(error)}): check it, and try again"
        self.retire()
        raise MCPServerError(f"{self._server} did not list its tools {cause}")

    async def call(
        self, name: str, args: dict[str, Any], call_id: str, progress: ProgressFnT
    ) -> types.CallToolResult:
        client = await self.opened()
        meta: Any = {CALL_ID_KEY: call_id}
        self.calls += 1
        try:
            return await client.call_tool(name, args, progress_callback=progress, meta=meta)
        except BaseException:
            # This forces a new listing, which shows whether the server still answers.
            self._changes += 1
            raise
        finally:
            self.calls -= 1
            if not self.usable or self._channels.lost:
                self.retire()

    def explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self._channels.lost and self._channels.failure:
            return self._channels.failure
        if not isinstance(error, MCPError):
            return self._server.quote(describe_error(error))
        if isinstance(error, ConnectionClosedError):
            cause = describe_error(error.__cause__) if error.__cause__ else error.message
            return self._server.quote(cause)
        return ": ".join(filter(None, [self._channels.failure, self._server.quote(error.message)]))

    async def run(self, previous: "Connection | None") -> None:
        """Connect and serve until closed. It raises no `Exception`."""
        try:
            # The old server must go first, as two copies might fight over a file or a port.
            if previous is not None and not previous.calls:
                await previous.closed.wait()
            deadline = trio.current_time() + self._timeout
            # Some servers exit unless their first request is the handshake from before 2026, so a
            # server that hangs up gets a second try with that one.
            for mode in ("auto", "legacy"):
                if self.usable:
                    self._channels = Channels()
                    async with self._server.open_transport(self._server, self._channels):
                        await self._serve(mode, deadline)
        except MCPServerError as error:
            self._failure = str(error)
        except Exception as error:
            self._failure = f"{self._server} failed: {self.explain(error)}"
            if self.connected:
                logger.error("%s", self._failure)
        finally:
            self._give_up()
            self.closed.set()

    async def _serve(self, mode: str, deadline: float) -> None:
        channels = self._channels
        client = Client(
            contextlib.nullcontext((channels.inbox, channels.outbox)),
            mode=mode,
            message_handler=self._on_message,
            cache=None,
            # A tool that has run keeps its result, whatever its schema promised.
            validate_tool_results=False,
        )
        late = f"did not answer within {self._timeout:g} s: check it, or raise connect_timeout"
        try:
            async with trio.open_nursery() as nursery:
                scope = nursery.cancel_scope
                scope.deadline = deadline
                nursery.start_soon(_cancel_when, self._close_requested, scope)
                async with client, trio.open_nursery() as listeners:
                    # In protocol versions before 2026, notices of changes need no subscription.
                    self._hears_changes = client.protocol_version not in MODERN_PROTOCOL_VERSIONS
                    offer = client.server_capabilities.tools
                    if offer is not None and offer.list_changed and not self._hears_changes:
                        listeners.start_soon(self._listen, client)
                    scope.deadline, self._client = math.inf, client
                    self._connect_ended.set()
                    await channels.ended.wait()
                    self.close()
                    logger.warning(
                        "%s has gone: %s", self._server, channels.failure or "it hung up"
                    )
            if not self._close_requested.is_set():
                self._failure = f"{self._server} {late}"
        except Exception as error:
            if self.connected:
                raise
            cause = self.explain(error)
            self._failure = f"{self._server} did not connect ({cause}): check it and its settings"
            if mode == "auto" and channels.lost:
                return
        # Waiters are told now, because closing the transport may take seconds.
        self._give_up()

    def _give_up(self) -> None:
        self.usable = False
        self._connect_ended.set()

    async def _listen(self, client: Client) -> None:
        """Subscribe to changes of the tools.

        Nothing waits for the subscription, because a proxy may hold back a stream that never ends.
        """
        with contextlib.suppress(MCPError, SubscriptionLost):
            async with client.listen(tools_list_changed=True) as notices:
                self._hears_changes = bool(notices.honored.tools_list_changed)
                self._changes += 1
                async for _ in notices:
                    pass  # `_on_message` gets them too, and sooner.
        self._hears_changes = False
        self._changes += 1

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._changes += 1

    async def _list(self, client: Client) -> None:
        changes, tools, cursors = self._changes, dict[str, types.Tool](), set[str]()
        page = await client.list_tools()
        lifetime = page.ttl_ms / 1000 or (math.inf if self._hears_changes else 0)
        while True:
            tools.update({tool.name: tool for tool in page.tools})
            if not (cursor := page.next_cursor):
                break
            if cursor in cursors:
                raise ValueError("its pages go round in a circle")
            cursors.add(cursor)
            page = await client.list_tools(cursor=cursor)
        self._tools, self._listed = list(tools.values()), changes
        self._expires = trio.current_time() + lifetime


async def _cancel_when(event: trio.Event, scope: trio.CancelScope) -> None:
    await event.wait()
    scope.cancel()
