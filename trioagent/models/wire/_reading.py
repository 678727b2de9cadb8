"""This module reads the body of a response, without holding up other tasks or leaking a socket."""

import contextlib
from collections.abc import AsyncIterator, Callable

import trio

# How long to wait for the end of the body after a reply's last event. A connection can be used
# again only if its body was read to the end.
BODY_END_WAIT = 0.1

# httpx awaits nothing while it has bytes in hand. So other tasks and a stop are let in after this
# many bytes, or after 64 small chunks, which is a millisecond or two of work.
_BYTES_PER_CHECKPOINT = 16 * 1024
_WORK_PER_CHUNK = _BYTES_PER_CHECKPOINT // 64


async def read_body(chunks: AsyncIterator[bytes], feed: Callable[[bytes], None]) -> None:
    """Pass all of a body to `feed`, in pieces that are each little work."""
    work = 0
    async for data in chunks:
        for start in range(0, len(data), _BYTES_PER_CHECKPOINT):
            feed(piece := data[start : start + _BYTES_PER_CHECKPOINT])
            work += len(piece) + _WORK_PER_CHUNK
            if work >= _BYTES_PER_CHECKPOINT:
                work = 0
                await trio.lowlevel.checkpoint()


class IdleTimer:
    """A cancel `scope` that is cancelled once the server has sent no event for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._now = trio.lowlevel.current_clock().current_time
        self._good_until = self._now()
        self.scope = trio.CancelScope(deadline=self._good_until + seconds)

    def restart(self) -> None:
        """Note that an event has come."""
        # Moving a deadline costs as much as parsing an event. So it is moved a thousandth too far,
        # and then stays as it is for the events that come within that time.
        if (now := self._now()) > self._good_until:
            self._good_until = now + self.seconds / 1000
            self.scope.deadline = self._good_until + self.seconds


async def unwind(chunks: AsyncIterator[bytes]) -> None:
    """End the chain of generators behind `chunks`, by raising a cancel in the innermost.

    That closes the socket, if the body has not been read to its end. `aclose` would not do, because
    it stops short of httpcore's generators, and leaves them to the garbage collector.
    """
    with trio.CancelScope() as scope, contextlib.suppress(Exception):
        scope.cancel()
        async for _ in chunks:
            pass
