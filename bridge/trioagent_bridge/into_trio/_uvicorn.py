"""This module has all that the bridge knows of uvicorn's objects. It never imports uvicorn.

ASGI tells an app of a shutdown only when the lifespan ends, and uvicorn ends that only once every
request has. A stream that waits for the shutdown would wait for ever. A signal handler is not
enough either, as `should_exit` and `--limit-max-requests` end a server with no signal. So the
server itself is found, and watched.

Of what is read here, only `should_exit` is meant for programs. So a release of uvicorn that lacks
the rest gets a warning, and its runs are still handed over.
"""

import asyncio
import logging
import sys
from collections.abc import Iterator
from typing import Any

logger = logging.getLogger("trioagent")


class Uvicorn:
    """The `uvicorn.Server` that serves an app."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._has_warned = False

    @property
    def has_stopped_listening(self) -> bool:
        """Whether its shutdown has begun. `--timeout-lame-duck` puts that off after a signal."""
        server = self._server
        try:
            return bool(server.started) and not any(each.is_serving() for each in server.servers)
        except (AttributeError, TypeError) as error:
            self._warn(error)
            return bool(server.should_exit)

    @property
    def graceful_timeout(self) -> float | None:
        """For how long its shutdown waits before it cancels requests, or None if it never does."""
        # Older releases have no such setting, and cancel nothing.
        return getattr(getattr(self._server, "config", None), "timeout_graceful_shutdown", None)

    def abort_connections(self, key: str, value: object) -> None:
        """Drop each connection whose latest request has `value` under `key` in its state.

        Otherwise uvicorn would wait until the client has read all that was written to it.
        """
        try:
            for connection in list(self._server.server_state.connections):
                scope = getattr(connection, "scope", None) or {}
                if scope.get("state", {}).get(key) is value:
                    connection.transport.abort()
        except (AttributeError, TypeError) as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "trioagent does not know this release of uvicorn (%s). A signal still hands runs "
                "over, but --limit-max-requests may not, and a stalled client can hold up the "
                "exit: upgrade both, or set --timeout-graceful-shutdown",
                error,
            )


def find_uvicorn() -> Uvicorn | None:
    """Return the uvicorn server that runs on this loop, if there is one.

    If there are several, return the one whose lifespan has called this function.
    """
    if (kind := getattr(sys.modules.get("uvicorn.server"), "Server", None)) is None:
        return None
    servers = {
        owner
        for task in asyncio.all_tasks()
        for owner in _owners(task)
        # `isinstance` would run the code of a lazy proxy, which any task may be waiting in.
        if issubclass(type(owner), kind) and hasattr(owner, "should_exit")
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
