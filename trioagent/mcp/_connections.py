"""This module keeps a toolset's connections, and makes a new one when the last has failed."""

import contextlib
import logging
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Self, TypeVar

import mcp_types as types
import trio

from ._connection import Connection
from ._open_requests import OpenRequest, ParkedRequests
from ._server import MCPServerError, RequestFailed, Server, Session

logger = logging.getLogger("trioagent.mcp")

T = TypeVar("T")

# The connections of every toolset in this process. The undo of a task finds its server among them.
_all = weakref.WeakSet["Connections"]()


def connections_to(name: str, prefix: str) -> list["Connections"]:
    return [each for each in list(_all) if (each.server.name, each.prefix) == (name, prefix)]


class Connections:
    """The connections to one server. While it is entered, it has a nursery for their tasks."""

    def __init__(self, server: Server, prefix: str) -> None:
        self.server, self.prefix = server, prefix
        self.parked = ParkedRequests()
        self._exits: contextlib.AsyncExitStack | None = None
        self._nursery: trio.Nursery | None = None
        self._token: trio.lowlevel.TrioToken | None = None
        self._connections: list[Connection] = []
        self._lost: set[Session] = set()
        _all.add(self)

    @property
    def is_entered(self) -> bool:
        return self._exits is not None

    @property
    def is_open_here(self) -> bool:
        return self._nursery is not None and self._token is trio.lowlevel.current_trio_token()

    @property
    def is_connected(self) -> bool:
        last = self._last(None)
        return last is not None and last.usable and last.connected

    async def __aenter__(self) -> Self:
        self._exits, self._token = contextlib.AsyncExitStack(), trio.lowlevel.current_trio_token()
        self._nursery = await self._exits.enter_async_context(trio.open_nursery())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        assert self._exits is not None
        try:
            await self._close()
        finally:
            try:
                await self._exits.aclose()
            finally:
                self._exits, self._connections = None, []

    async def aclose(self) -> None:
        await self._close()
        for connection in self._connections:
            await connection.closed.wait()

    @contextlib.asynccontextmanager
    async def borrowed(self) -> AsyncIterator["Connections"]:
        """Give these connections if they are open, and else others to the same server."""
        if self.is_open_here:
            yield self
        else:
            async with Connections(self.server, self.prefix) as others:
                yield others

    def current(self, session: Session | None = None) -> Connection:
        """Return a usable connection, in `session` if that is given. It may still be connecting."""
        nursery, last = self._open_nursery(), self._last(session)
        if last is not None and last.usable:
            return last
        connection = Connection(self.server, session)
        self._connections = [c for c in self._connections if not c.closed.is_set()] + [connection]
        nursery.start_soon(connection.run, last, name=str(self.server))
        return connection

    async def list_tools(self) -> list[types.Tool]:
        connection = self.current()
        was_working = connection.connected
        try:
            return await connection.list_tools()
        except MCPServerError as error:
            if not was_working:
                raise
            logger.warning("connecting again, because %s", error)
            return await self.current().list_tools()

    async def use(
        self, send: Callable[[Connection], Awaitable[T]], session: Session | None = None
    ) -> T:
        """Return what `send` gets from a connection, with a second try if the session is lost.

        The second try is safe, because a server runs nothing for a session that it does not know.
        """
        try:
            return await send(await self.opened(None if session in self._lost else session))
        except RequestFailed as failure:
            if not failure.has_lost_session:
                raise
        if session is not None:  # A server may keep a task apart from the session that began it.
            self._lost.add(session)
        return await send(await self.opened())

    async def opened(self, session: Session | None = None) -> Connection:
        try:
            connection = self.current(session)
            await connection.opened()
        except MCPServerError as error:
            raise RequestFailed(str(error), may_have_arrived=False) from None
        return connection

    def start(self, request: OpenRequest) -> None:
        """Send a request from a task of the toolset, so that it can outlast its caller."""
        self._open_nursery().start_soon(request.run, name=f"a request to {self.server}")

    def task_ended(self, task_id: str, session: Session | None) -> None:
        for connection in self._connections:
            connection.unfinished_tasks.discard(task_id)
            if session and connection.joins == session and not connection.unfinished_tasks:
                connection.retire()

    def _open_nursery(self) -> trio.Nursery:
        if self._nursery is None:
            raise MCPServerError(
                f"<MCPToolset {self.server.name}> is not open: give it to an agent of an entered "
                "runner"
            )
        return self._nursery

    def _last(self, session: Session | None) -> Connection | None:
        for each in reversed(self._connections):
            if each.joins is None if session is None else each.session == session:
                return each
        return None

    async def _close(self) -> None:
        self._nursery = None
        try:
            await self.parked.cancel_all()
        finally:
            for connection in self._connections:
                connection.close()
