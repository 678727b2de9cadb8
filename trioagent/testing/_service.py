"""A stand-in for a service outside, such as a bank, that shows a test what happened out there.

A request takes effect when it lands, whatever has become of its caller. The service has no task
for that. It keeps the requests that are on their way, and lands those whose time has come whenever
anybody looks. So it needs no nursery.
"""

import math
import zlib
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar, get_args

import attrs
import trio

E = TypeVar("E", bound=Exception)
Operation = Literal["create", "find", "cancel"]

NETWORK_FAULTS = ("lose_request", "lose_reply", "delay_request")


class Network(Protocol):
    """What lies between the services and their callers while the race kit plays a schedule."""

    def now(self) -> float:
        """Return the time outside, which goes on while a worker is frozen."""

    def next_fault(self) -> str | None:
        """Return which of the `NETWORK_FAULTS` strikes the request that is being sent, if any."""

    def note(self, text: str) -> None: ...


network = trio.lowlevel.RunVar[Network | None]("trioagent.testing.network", default=None)


def planned(error: E) -> E:
    """Mark an error as one that a test has asked for, so that the race kit blames nobody for it."""
    vars(error)["_is_planned"] = True
    return error


def is_planned(error: BaseException) -> bool:
    return "_is_planned" in vars(error)


@attrs.define(eq=False)
class _Thing:
    value: Any
    key: str | None
    reference: str
    stands: bool = True


@attrs.define(eq=False)
class _Request:
    lands_at: float
    apply: Callable[[], Any]
    reply: Any = None


class FakeService:
    """Creates, finds and cancels things for its callers, over a network that can fail.

    Its async methods are for Trio code. A request whose caller is cancelled still lands. Under
    `explore`, the faults "lose_request", "lose_reply" and "delay_request" strike each request.

    Args:
        name: What its references begin with, and what timelines call it.
        latency: Seconds that a request takes to land, and its reply to come back.
        slowest: Seconds after which a request that is delayed lands.
        honours_keys: Whether it creates only once for each key, and not after the key is cancelled.
    """

    def __init__(
        self,
        name: str = "service",
        *,
        latency: float = 0.1,
        slowest: float = 5.0,
        honours_keys: bool = False,
    ) -> None:
        self.name, self._honours_keys = name, honours_keys
        self._latency, self._slowest = _seconds(latency, "latency"), _seconds(slowest, "slowest")
        self._things: list[_Thing] = []
        self._cancelled_keys: set[str] = set()
        self._on_their_way: list[_Request] = []
        # The Trio run that those were sent in. Their times mean nothing in another.
        self._sent_in: trio.lowlevel.TrioToken | None = None
        # What was asked for by hand: each fault, the operation that it waits for, and its delay.
        self._faults: list[tuple[str, Operation | None, float]] = []

    def __repr__(self) -> str:
        return f"FakeService({self.name!r})"

    # What the code under test calls.

    async def create(self, value: Any, *, key: str | None = None) -> str:
        """Create a thing, such as a booking or a charge, and return its reference."""
        reference = await self._send("create", lambda: self._create(value, key))
        if reference is None:
            raise ValueError(f"{self.name} refuses the key {key!r}, because it was cancelled")
        return str(reference)

    async def find(self, key: str) -> str | None:
        """Return the reference of a thing that stands under this key, or None."""
        _check_name(key, "find")
        found = await self._send("find", lambda: self._standing_under(key))
        return found[0].reference if found else None

    async def cancel(self, key: str) -> None:
        """Cancel all that stands under this key or reference. It is no error if nothing does."""
        _check_name(key, "cancel")
        await self._send("cancel", lambda: self._cancel(key))

    # What the test sees. Once the Trio run is over, every request has landed.

    @property
    def standing(self) -> list[Any]:
        """The values of the things that are created and not cancelled, oldest first."""
        self._land_what_is_due()
        return [thing.value for thing in self._things if thing.stands]

    @property
    def created(self) -> list[Any]:
        """The values of all the things that were ever created, oldest first."""
        self._land_what_is_due()
        return [thing.value for thing in self._things]

    # The faults that a test can cause by hand.

    def lose_request(self, of: Operation | None = None) -> None:
        """Lose the next request, or the next one `of` an operation, before it lands.

        Its caller gets a `ConnectionError`.
        """
        self._plan("lose_request", of)

    def lose_reply(self, of: Operation | None = None) -> None:
        """Let the next request, or the next one `of` an operation, land, and lose its reply.

        Its caller gets a `ConnectionError`, just as if the request had been lost.
        """
        self._plan("lose_reply", of)

    def delay_request(self, of: Operation | None = None, *, seconds: float | None = None) -> None:
        """Delay the next request, or the next one `of` an operation.

        Its caller gets a `TimeoutError`. The request still lands after `seconds`, which defaults
        to `slowest`.
        """
        self._plan("delay_request", of, seconds)

    def _plan(self, fault: str, of: Operation | None, seconds: float | None = None) -> None:
        if of is not None and of not in get_args(Operation):
            raise ValueError(f"{of!r} is no request: choose from {', '.join(get_args(Operation))}")
        delay = self._slowest if seconds is None else _seconds(seconds, "seconds")
        self._faults.append((fault, of, delay))

    # The way there and back.

    async def _send(self, operation: Operation, apply: Callable[[], Any]) -> Any:
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError(f"{self!r} is for Trio code: await it in an async effect or tool")
        await trio.lowlevel.checkpoint_if_cancelled()
        self._land_what_is_due()
        self._sent_in = trio.lowlevel.current_trio_token()
        fault, delay = self._next_fault(operation)
        request = _Request(_now() + delay, apply)
        if fault != "lose_request":
            self._on_their_way.append(request)
        # A mock clock jumps over a sleep, so only this step lets a fault land before the request.
        await trio.lowlevel.checkpoint()
        await trio.sleep(2 * self._latency)
        if fault == "delay_request":
            raise planned(TimeoutError(f"{self.name} has not replied to {operation} in time"))
        if fault is not None:
            raise planned(ConnectionError(f"the connection to {self.name} broke in {operation}"))
        self._land_what_is_due()
        return request.reply

    def _next_fault(self, operation: Operation) -> tuple[str | None, float]:
        """Return what befalls a request, and after how many seconds it lands."""
        fault, delay = None, self._slowest
        if by_hand := [each for each in self._faults if each[1] in (None, operation)]:
            self._faults.remove(by_hand[0])
            fault, _, delay = by_hand[0]
        elif (between := network.get()) is not None:
            fault = between.next_fault()
        _note(f"{self.name} is sent {operation}" + (f", and {fault} strikes" if fault else ""))
        return fault, delay if fault == "delay_request" else self._latency

    def _land_what_is_due(self) -> None:
        in_same_run = trio.lowlevel.in_trio_run() and (
            trio.lowlevel.current_trio_token() is self._sent_in
        )
        now = _now() if in_same_run else math.inf
        due = [request for request in self._on_their_way if request.lands_at <= now]
        for request in sorted(due, key=lambda request: request.lands_at):
            self._on_their_way.remove(request)
            request.reply = request.apply()

    # The service's own books.

    def _create(self, value: Any, key: str | None) -> str | None:
        if self._honours_keys and key is not None:
            if key in self._cancelled_keys:
                return None
            if earlier := [thing for thing in self._things if thing.key == key]:
                return earlier[0].reference
        # A serial number would depend on the order of callers that run side by side.
        equals = sum(thing.value == value for thing in self._things)
        reference = f"{self.name}-{zlib.crc32(ascii((value, equals)).encode()):08x}"
        self._things.append(_Thing(value, key, reference))
        _note(f"{self.name} has created {value!r:.50}")
        return reference

    def _cancel(self, key: str) -> None:
        self._cancelled_keys.add(key)
        for thing in self._standing_under(key):
            thing.stands = False
            _note(f"{self.name} has cancelled {thing.value!r:.50}")

    def _standing_under(self, key: str) -> list[_Thing]:
        return [each for each in self._things if each.stands and key in (each.key, each.reference)]


def _now() -> float:
    return between.now() if (between := network.get()) else trio.current_time()


def _note(text: str) -> None:
    if trio.lowlevel.in_trio_run() and (between := network.get()) is not None:
        between.note(text)


def _seconds(seconds: float, name: str) -> float:
    if type(seconds) not in (int, float) or not 0 <= seconds < math.inf:
        raise ValueError(f"{name} must be a finite number of seconds, 0 or more, not {seconds!r}")
    return seconds


def _check_name(key: str, operation: Operation) -> None:
    if not isinstance(key, str):
        raise TypeError(
            f"{operation} takes a key or a reference, not {key!r}: pass ctx.key, which is there "
            "even when the effect has no result"
        )
