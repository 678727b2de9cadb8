"""Bringing what is never stored from a run's owner to its followers, in any process.

A follower in the owner's process reads the owner's own view. One in another process keeps a mirror
(`_mirror.py`), which all the readers there share. While any of them reads, it asks the owner for
datagrams again and again, and the owner sends them from a task of their own until the asking ends.

So nothing is sent while nobody follows, a follower that vanishes needs no goodbye, and a run never
waits for a datagram. What is written while one is on its way goes into the next.
"""

import functools
import json
import logging
import weakref
from collections.abc import Awaitable, Callable

import attrs
import trio
from trio.lowlevel import ParkingLot

from ..stores._datagrams import Transport
from ..stores._store import Store, address_of
from ._mirror import Feed, Json, Mirror, OwnView

logger = logging.getLogger("trioagent")

# In seconds: how often at most a follower asks, for how long an owner sends after it was asked,
# and the least time between two datagrams of one feed.
_ASK_EVERY = 0.75
_SEND_FOR = 5.0
_PAUSE = 0.02
# Each kind of datagram has a version in its name, since two releases may share a store.
_ASK, _CHANGES = "ask 1", "changes 1"


@attrs.define(eq=False)
class _Subscription:
    """One mirror in another process, as the owner knows it."""

    feed: Feed
    gaps: int
    address: str = ""
    until: float = 0.0
    # Whether a request is yet to be answered. Each gets a datagram, even an empty one, because its
    # number shows the mirror whether the one before was lost.
    is_asked: bool = False


class Relay:
    """The views of one process on one open store: those that it owns, and those that it mirrors."""

    def __init__(
        self, store: Store, start_soon: Callable[[Callable[[], Awaitable[object]]], bool]
    ) -> None:
        self._store, self._start_soon = store, start_soon
        # The views of the runs that are live in this process, by claim.
        self.owned: dict[str, OwnView] = {}
        # By run, the tasks that wait for a change of it or of a run under it.
        self.waiting: dict[str, ParkingLot] = {}
        # Each mirror is here by its id, and by what it mirrors, for as long as a reader has it.
        self._mirrors = weakref.WeakValueDictionary[object, Mirror]()
        self._subscriptions: dict[str, _Subscription] = {}

    async def wait(self, run_id: str) -> None:
        """Wait until a run may have stored or shown more."""
        if (lot := self.waiting.get(run_id)) is None:
            lot = self.waiting[run_id] = ParkingLot()
        try:
            await lot.park()
        finally:
            if not lot and self.waiting.get(run_id) is lot:
                del self.waiting[run_id]

    def wake(self, run_id: str) -> None:
        if (lot := self.waiting.pop(run_id, None)) is not None:
            lot.unpark_all()

    def poll(self) -> None:
        """Look for followers, if their datagrams do not come by themselves."""
        if (transport := self._store._transport) is not None:
            transport.poll()

    def sweep(self) -> None:
        """Have the text removed that was on its way between processes as both of them died."""
        if (transport := self._store._transport) is not None:
            transport.sweep()

    def receive(self, sender: str, text: str) -> None:
        """Take a datagram from another process."""
        try:
            kind, mirror_id, gaps, datagram = json.loads(text)
            if kind == _ASK:
                self._subscribe(sender, mirror_id, gaps, datagram)
            elif (
                kind == _CHANGES
                and (mirror := self._mirrors.get(mirror_id))
                and mirror.gaps == gaps
            ):
                if mirror.take(datagram):
                    self.wake(mirror.run_id)
                else:
                    self._ask(mirror)
        except Exception:  # This is called from Trio's own tasks, which an error would end.
            logger.warning("a datagram from another process could not be read", exc_info=True)

    # The follower's side.

    def follow(self, run_id: str, claim: str, *, nested: bool) -> Mirror:
        """Return the mirror of a run that is owned elsewhere.

        The owner sends changes only for a while after each call, so a reader has to call again.
        """
        if (mirror := self._mirrors.get((claim, nested))) is None:
            mirror = Mirror(run_id, claim, nested)
            self._mirrors[claim, nested] = self._mirrors[mirror.id] = mirror
        if trio.current_time() >= mirror.asked_at + _ASK_EVERY:
            self._ask(mirror)
        return mirror

    def _ask(self, mirror: Mirror) -> None:
        mirror.asked_at = trio.current_time()
        if (transport := self._store._transport) is not None and (
            owner := address_of(mirror.claim)
        ):
            text = json.dumps([_ASK, mirror.id, mirror.gaps, mirror.request()])
            self._start_soon(functools.partial(_send_request, transport, owner, text))

    # The owner's side.

    def _subscribe(self, sender: str, mirror_id: str, gaps: int, request: Json) -> None:
        if (view := self.owned.get(request["claim"])) is None:
            return
        known = self._subscriptions.get(mirror_id)
        if known is None or known.gaps < gaps:
            feed = Feed(view, nested=request["nested"], progress=request["progress"])
            known = self._subscriptions[mirror_id] = _Subscription(feed, gaps)
            self._start_soon(functools.partial(self._send, mirror_id, known))
        known.address, known.until, known.is_asked = sender, trio.current_time() + _SEND_FOR, True
        self.wake(view.run_id)

    async def _send(self, mirror_id: str, to: _Subscription) -> None:
        """Send a mirror its datagrams, until it asks no more or the run is let go."""
        feed, transport = to.feed, self._store._transport
        try:
            while transport and self._subscriptions.get(mirror_id) is to:
                if trio.current_time() >= to.until:
                    break
                datagram, to.is_asked = feed.next_datagram(even_if_empty=to.is_asked), False
                if datagram is not None:
                    text = json.dumps([_CHANGES, mirror_id, to.gaps, datagram])
                    await transport.send(to.address, text)
                    await trio.sleep(_PAUSE)
                elif feed.view.claim in self.owned:
                    with trio.move_on_at(to.until):
                        await self.wait(feed.view.run_id)
                else:
                    break
        except Exception as error:
            _report_unsent(error)
        if self._subscriptions.get(mirror_id) is to:
            del self._subscriptions[mirror_id]


async def _send_request(transport: Transport, to: str, text: str) -> None:
    try:
        await transport.send(to, text, wants_replies=True)
    except Exception as error:
        _report_unsent(error)


def _report_unsent(error: Exception) -> None:
    """Log an error of a sending task. Raising it would end the keeper, and so every live run."""
    logger.warning("a datagram to another process could not be sent", exc_info=error)
