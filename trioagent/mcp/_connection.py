"""This module holds one connection to an MCP server, from its handshake to its close.

A connection is never opened again. Once it is not `usable`, its `Connections` makes a new one.
"""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import mcp_types as types
import pydantic
import trio
from mcp import Client, MCPError
from mcp.client import MCPMessage, SendNext
from mcp.client.extension import advertise
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from ..records._values import describe_error
from ._open_requests import OpenRequests
from ._server import (
    Channels,
    Delivery,
    MCPServerError,
    RequestFailed,
    Server,
    Session,
    current_delivery,
)

logger = logging.getLogger("trioagent.mcp")

TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
# For how long a server that has no tools is not looked at again.
_NO_TOOLS_MS = 3_600_000
_RawResult = pydantic.RootModel[dict[str, Any]]


class _Request(types.Request[dict[str, Any], str]):
    """Any request. The mcp package has no client for tasks, so ours are plain JSON."""


class _TaskRequest(_Request):
    """A request about a task, whose id a proxy finds in a header."""

    name_param = "taskId"


class Connection:
    """A connection that the runs of one toolset share. `run` is the task that holds it open."""

    def __init__(self, server: Server, joins: Session | None = None) -> None:
        self.joins, self.open_requests = joins, OpenRequests(server)
        self.usable = True
        self.calls = 0
        self.closed = trio.Event()
        self._server, self._timeout = server, server.connect_timeout
        self._channels = Channels(joins)
        self._client: Client | None = None
        self._version, self._offers = "", types.ServerCapabilities()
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

    @property
    def session(self) -> Session | None:
        return self._channels.session

    @property
    def unfinished_tasks(self) -> set[str]:
        """The ids of the tasks for whose sake the session is to outlive this connection."""
        return self._channels.tasks

    @property
    def is_modern(self) -> bool:
        """Whether the protocol's version is 2026-07-28 or later."""
        return self._version in MODERN_PROTOCOL_VERSIONS

    def may_run_as_task(self, tool: types.Tool) -> bool:
        """Whether a call may become a task. The client decides before 2026, the server since."""
        if self._server.tasks is False:
            return False
        if self.is_modern:
            return bool(self._server.tasks) and TASKS_EXTENSION in (self._offers.extensions or {})
        requests = self._offers.tasks and self._offers.tasks.requests
        if not (requests and requests.tools and requests.tools.call and tool.execution):
            return False
        # A child process's task would be lost with this worker, whereas a plain call can be made
        # again. So a child is asked for a task only if the tool requires one.
        is_wanted = bool(self._server.tasks) and not self._server.is_child
        support = tool.execution.task_support
        return support == "required" or (support == "optional" and is_wanted)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self.calls += 1
        try:
            yield
        finally:
            self.calls -= 1
            if not self.usable or self._channels.lost:
                self.retire()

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

    async def request(
        self,
        method: str,
        params: Mapping[str, Any],
        call_id: str | None = None,
        progress: ProgressFnT | None = None,
    ) -> dict[str, Any]:
        """Return the server's result as JSON, or raise `RequestFailed`."""
        try:
            client = await self.opened()
        except MCPServerError as error:
            raise RequestFailed(str(error), may_have_arrived=False) from None
        kind = _TaskRequest if "taskId" in params else _Request
        request, delivery = kind(method=method, params=dict(params)), Delivery(call_id)
        token = current_delivery.set(delivery)
        try:
            with self.in_use():
                send = client.session.send_request
                return (await send(request, _RawResult, progress_callback=progress)).root
        except BaseException as error:
            # This forces a new listing, which shows whether the server still answers. A server that
            # has refused the request is not asked, because it has just answered, and would most
            # likely refuse the listing too.
            self._changes += delivery.may_have_arrived or not delivery.status
            if not isinstance(error, Exception):
                raise
            # The cause is dropped, because it may quote a secret.
            raise self._failure_of(error, delivery) from None
        finally:
            current_delivery.reset(token)

    async def list_again(self) -> None:
        self._changes += 1
        await self.list_tools()

    def _failure_of(self, error: Exception, delivery: Delivery) -> RequestFailed:
        is_lost, cause = isinstance(error, ConnectionClosedError), self.explain(error)
        answer = error.error if isinstance(error, MCPError) and not is_lost else None
        if delivery.may_have_arrived:
            what = "was lost during" if is_lost else "failed"
        else:
            what = "refused" if delivery.status else "could not be reached for"
        if delivery.retry_after:
            cause += f"; Retry-After: {self._server.quote(delivery.retry_after):.40}"
        # The specification has 404 for a session that is lost, and many servers answer 400.
        has_lost_session = (
            self.session is not None
            and delivery.status in (400, 404)
            and (answer is None or answer.code != types.INVALID_PARAMS)
        )
        if has_lost_session:
            self.retire()
        return RequestFailed(
            f"{self._server} {what} the call ({cause})",
            may_have_arrived=delivery.may_have_arrived,
            has_lost_session=has_lost_session,
            answer=answer,
            is_own_answer=delivery.status < 300,
        )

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
            for mode in ("legacy",) if self.joins else ("auto", "legacy"):
                if self.usable:
                    self._channels = Channels(self.joins)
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
            elicitation_callback=self.open_requests.elicit if self._server.elicitation else None,
            extensions=[advertise(TASKS_EXTENSION)] if self._server.tasks else None,
            middleware=[self._adapt],
        )
        late = f"did not answer within {self._timeout:g} s: check it, or raise connect_timeout"
        try:
            async with trio.open_nursery() as nursery:
                scope = nursery.cancel_scope
                scope.deadline = deadline
                nursery.start_soon(_cancel_when, self._close_requested, scope)
                async with client, trio.open_nursery() as listeners:
                    self._version, self._offers = (
                        client.protocol_version,
                        client.server_capabilities,
                    )
                    asks_blindly = self._server.is_child and not self.is_modern
                    self.open_requests.take_turns = asks_blindly and self._server.elicitation
                    # In protocol versions before 2026, notices of changes need no subscription.
                    self._hears_changes = not self.is_modern
                    offer = self._offers.tools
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

    async def _adapt(self, message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
        """Make the mcp package's client work with tasks from before 2026.

        A connection that joins another's session sends no handshake, because that would begin a new
        session.
        """
        if self.joins and message.method == "initialize":
            about = {"name": self._server.name, "version": ""}
            return {"protocolVersion": self.joins.version, "capabilities": {}, "serverInfo": about}
        if self.joins and message.method == "notifications/initialized":
            return {}
        result = await send(message)
        # The client would refuse a task as a malformed result.
        return {"content": [], **result} if "task" in message.params else result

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
        page = await self._first_page(client)
        lifetime = page.ttl_ms / 1000 or (math.inf if self._hears_changes else 0)
        while True:
            tools.update({tool.name: tool for tool in page.tools})
            # An empty cursor is a cursor like any other. But older servers write one on their last
            # page, and when they are given it they refuse it or begin again.
            if (cursor := page.next_cursor) is None or {"", cursor} <= cursors:
                break
            if cursor in cursors:
                raise ValueError("its pages go round in a circle")
            cursors.add(cursor)
            try:
                page = await client.list_tools(cursor=cursor)
            except MCPError as error:
                if cursor or self.is_modern or isinstance(error, ConnectionClosedError):
                    raise
                break
        self._tools, self._listed = list(tools.values()), changes
        self._expires = trio.current_time() + lifetime

    async def _first_page(self, client: Client) -> types.ListToolsResult:
        """Ask for the tools, unless the server declares only other things. Some declare nothing."""
        if self._offers.tools is not None or not (self._offers.prompts or self._offers.resources):
            try:
                return await client.list_tools()
            except MCPError as error:
                if self._offers.tools is not None or error.code != types.METHOD_NOT_FOUND:
                    raise
        logger.warning("%s offers no tools", self._server)
        return types.ListToolsResult(tools=[], ttl_ms=_NO_TOOLS_MS)


async def _cancel_when(event: trio.Event, scope: trio.CancelScope) -> None:
    await event.wait()
    scope.cancel()
