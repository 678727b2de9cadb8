"""This module holds the bytes that clients have yet to read, within a bound.

A large body is sent a piece at a time, so that the HTTP server buffers only one piece of it. The
rest waits in memory while there is room, and otherwise in a temporary file that has no name. When
the whole backlog is over its limit, the client that has gone longest without reading loses its
response. No client is cut off merely for being slow, because a disconnect can stop a run.
"""

import contextlib
import io
import tempfile
from typing import IO

from starlette.responses import Response
from starlette.types import Scope, Send

from ._errors import logger

BACKLOG = "trioagent.backlog"  # The app's backlog is kept under this key in a request's scope.
PIECE = 64 * 1024
_MOST_IN_MEMORY = 32 * 1024 * 1024


class Dropped(Exception):
    """The rest of a response was dropped, to make room for others."""


class Backlog:
    """The unsent bytes of all of one app's responses."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._total = self._in_memory = 0
        # Each response's files, with their sizes. The response that was read longest ago is first.
        self._held: dict[Response, dict[IO[bytes], int]] = {}

    def hold(self, response: Response, data: bytes) -> IO[bytes]:
        """Return `data` as a file to `send`. The caller must `release` it."""
        if (size := len(data)) <= PIECE:
            return io.BytesIO(data)
        if self._total + size > self._limit:
            self._make_room(response, size)
        file = _on_disk(data) if self._in_memory + size > _MOST_IN_MEMORY else None
        if file is None:
            file = io.BytesIO(data)
            self._in_memory += size
        self._total += size
        self._held.setdefault(response, {})[file] = size
        return file

    def release(self, response: Response, file: IO[bytes]) -> None:
        files = self._held.get(response, {})
        size = files.pop(file, 0)
        if not files:
            self._held.pop(response, None)
        self._total -= size
        if isinstance(file, io.BytesIO):
            self._in_memory -= size
        file.close()

    async def send(self, response: Response, file: IO[bytes], send: Send) -> None:
        """Send a held file as more of a response's body, or raise `Dropped` part of the way."""
        while not file.closed:
            if not (piece := file.read(PIECE)):
                return
            if response in self._held:
                self._held[response] = self._held.pop(response)
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        raise Dropped

    def _make_room(self, response: Response, size: int) -> None:
        for other in [each for each in self._held if each is not response]:
            if self._total + size <= self._limit:
                return
            logger.warning("a response was cut off: slow clients have filled max_backlog")
            for file in list(self._held[other]):
                self.release(other, file)


async def cut_off(scope: Scope, send: Send) -> None:
    """End a response that was dropped, so that its client does not wait for the rest."""
    # Under HTTP/1 the server closes the connection of an unfinished response, which is the clearest
    # sign. Under HTTP/2 hypercorn would leave the stream open.
    if not scope["http_version"].startswith("1"):
        await send({"type": "http.response.body"})


def _on_disk(data: bytes) -> IO[bytes] | None:
    # This does not use a thread. The write only fills the system's cache, which takes less time
    # than making the JSON did, and the bodies that waited for a thread would pile up in memory.
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile())
            file.write(data)
            file.seek(0)
            stack.pop_all()
            return file
    except OSError as error:
        logger.warning("a slow client's response stays in memory: %s: check TMPDIR", error)
        return None
