"""This module keeps a model's HTTP client or SDK client, and makes it when it is first needed.

Threads that each call `trio.run` can share a model, but not a connection. So each Trio loop has a
client of its own.
"""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import trio

from ._failures import Failure

C = TypeVar("C")


class _Slot(Generic[C]):
    def __init__(self) -> None:
        self.client: C | None = None
        self.opening = trio.Lock()


class ClientPerLoop(Generic[C]):
    """The clients of one model."""

    def __init__(self) -> None:
        self._slots = weakref.WeakKeyDictionary[trio.lowlevel.TrioToken, _Slot[C]]()

    async def get(self, make: Callable[[], C]) -> C:
        """Return this loop's client, which `make` makes if there is none, or raise `Failure`."""
        token = trio.lowlevel.current_trio_token()
        if (slot := self._slots.get(token)) is None:
            slot = self._slots[token] = _Slot()
        if slot.client is not None:
            return slot.client
        async with slot.opening:
            if slot.client is None:
                # Importing a library and loading certificates would stall every other task, so they
                # are done in a thread. A client that a cancel abandons there holds no socket.
                slot.client = await trio.to_thread.run_sync(_made_by, make, abandon_on_cancel=True)
            return slot.client

    def take(self) -> C | None:
        """Remove this loop's client, if there is one, and return it for the caller to close."""
        if (slot := self._slots.get(trio.lowlevel.current_trio_token())) is None:
            return None
        client, slot.client = slot.client, None
        return client


def _made_by(make: Callable[[], C]) -> C:
    try:
        return make()
    except Exception as error:
        # The text of any other kind of error can hold a proxy's password.
        detail = str(error) if isinstance(error, OSError | ImportError) else ""
        raise Failure(
            "cannot be reached with this environment",
            "check SSL_CERT_FILE, HTTP_PROXY, HTTPS_PROXY and ALL_PROXY",
            detail or type(error).__name__,
        ) from None
