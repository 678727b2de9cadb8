"""Replaying a run's stored events, and following it wherever it runs."""

import collections
from collections.abc import AsyncIterator

import trio

from ..records._events import Event
from ..stores._store import Transaction
from ._link import Link
from ._rows import existing, is_owned

_PAGE = 256


class Follower(AsyncIterator[Event]):
    def __init__(self, link: Link, run_id: str, after: int, follow: bool) -> None:
        self._follow = follow
        self._link = link
        self._run_id = run_id
        self._after = after
        self._page: collections.deque[Event] = collections.deque()

    @trio.lowlevel.enable_ki_protection
    async def __anext__(self) -> Event:
        await trio.lowlevel.checkpoint()
        while not self._page:
            bell = self._link.bell(self._run_id)
            events, owned = await self._link.read(self._read_page)
            self._page.extend(events)
            self._after += len(events)
            if not events:
                if not (owned and self._follow):
                    raise StopAsyncIteration
                await self._link.wait(bell)
        return self._page.popleft()

    def _read_page(self, tx: Transaction) -> tuple[list[Event], bool]:
        owned = is_owned(tx, existing(tx, self._run_id))
        return tx.events(self._run_id, self._after, _PAGE), owned
