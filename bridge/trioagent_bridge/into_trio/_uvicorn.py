"""This module has all that the bridge knows of uvicorn's objects. It never imports uvicorn.

ASGI tells an app of a shutdown only when the lifespan ends, and uvicorn ends that only once every
request has. A stream that waits for the shutdown would wait for ever. A signal handler is not
enough either, as `should_exit` and `--limit-max-requests` end a server with no signal. So the
server itself is found, and watched.
"""

import asyncio
import sys
from collections.abc import Iterator
from typing import Any


class Uvicorn:
    """The `uvicorn.Server` that serves an app."""

    def __init__(self, server: Any) -> None:
        self._server = server

    @property
    def has_stopped_listening(self) -> bool:
        """Whether its shutdown has begun. That is later than the signal if it plays lame duck."""
        server = self._server
        return bool(server.started) and not any(each.is_serving() for each in server.servers)

    @property
    def graceful_timeout(self) -> float | None:
        """The seconds from then on until it cancels the requests that are left, if it does."""
        seconds: float | None = self._server.config.timeout_graceful_shutdown
        return seconds

    def abort_connections(self, key: str, value: object) -> None:
        """Drop each connection whose latest request has `value` under `key` in its state.

        Otherwise uvicorn would wait until the client has read all that was written to it.
        """
        for connection in list(self._server.server_state.connections):
            scope = getattr(connection, "scope", None) or {}
            if scope.get("state", {}).get(key) is value:
                connection.transport.abort()


def find_uvicorn() -> Uvicorn | None:
    """Return the server on this loop, among several the one whose lifespan is calling."""
    if (module := sys.modules.get("uvicorn.server")) is None:
        return None
    servers = {
        owner
        for task in asyncio.all_tasks()
        for owner in _owners(task)
        if isinstance(owner, module.Server)
    }
    if len(servers) > 1:
        ours = {id(owner) for owner in _owners(asyncio.current_task()) if owner is not None}
        servers = {each for each in servers if id(getattr(each, "lifespan", None)) in ours}
    return Uvicorn(servers.pop()) if servers else None


def _owners(task: asyncio.Task[Any] | None) -> Iterator[object]:
    """Give the `self` of each method that a task is waiting in."""
    coroutine = task and task.get_coro()
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
        coroutine = getattr(coroutine, "cr_await", None)
