"""This module says what a store is: transactions over runs, events, calls, effects and state.

The rules run inside those transactions as plain functions, so that they are written once for
every store, and a change to a whole tree of runs is atomic.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from ..records._calls import CallRow
from ..records._effects import EffectRow
from ..records._events import Event
from ..records._rows import Ownership, RunRow
from ..records._state import Change
from ._datagrams import OnDatagram, Transport
from ._disruptions import Disruptions

T = TypeVar("T")


class Query(NamedTuple):
    """A filter on runs. None matches anything. `records/_marks.py` says what a mark is."""

    app: str | None = None
    user: str | None = None
    session_id: str | None = None
    parent_id: str | None = None
    statuses: Sequence[str] | None = None
    marks: Sequence[str] | None = None
    newest_first: bool = False
    # Only the runs that follow this one in the order asked for. A string is a run's id, and nothing
    # matches if there is no such run. A number is the `position` of a run that may since have gone.
    after: str | int | None = None
    # Whether the run that `after` names comes too.
    inclusive: bool = False
    # At most one of these three is given. They may be of any size.
    ids: Collection[str] | None = None
    parent_ids: Collection[str] | None = None
    parent_call_ids: Collection[str] | None = None
    # Only the runs that are nested in no other.
    roots: bool = False
    # Only the newest run of each session, or with `roots` its newest root.
    newest_of_session: bool = False
    limit: int | None = None
    # The lowest and the highest mark to match. A `limit` then takes the runs with the lowest.
    marks_between: tuple[str, str] | None = None


class CommitNotice(NamedTuple):
    """A notice that another process has committed something."""

    # The runs that it changed, or None if any may have.
    run_ids: Sequence[str] | None
    # Whether a run that is owned here may have been asked to stop, or given an answer.
    stop: bool


class Transaction(Protocol):
    """A consistent view of a store. If the function that holds it raises, nothing is written.

    Each call that reads may be a round trip to a database, and none is more than one. So a rule
    that concerns many runs reads them as a set, and never in a loop.
    """

    def now(self) -> float:
        """Return the time on the clock that leases go by."""

    def is_alive(self, owner: str) -> bool:
        """Return False if the holder of this claim is known to be gone."""

    def is_own(self, owner: str) -> bool:
        """Return whether this store object holds the claim, which then never counts as lapsed."""

    def steady_for(self, at_least: float) -> float:
        """Return the seconds since an outage or a clock step of `at_least` seconds was seen."""

    def run(self, run_id: str) -> RunRow | None: ...

    def runs(self, query: Query) -> Iterator[RunRow]:
        """Yield rows in the order of their creation. Do not write until done with them."""

    def runs_of_each(self, queries: Iterable[Query]) -> list[list[RunRow]]: ...

    def ownerships(self, query: Query) -> list[Ownership]:
        """Return who owns each run, at a fraction of the cost of its row.

        The owner is None if it cannot be read this cheaply, so the caller must then read the row.
        """

    def position(self, run_id: str) -> int:
        """Return a run's number in the order of creation. The run must exist."""

    def put_run(self, row: RunRow) -> None: ...

    def delete_runs(self, run_ids: Collection[str]) -> None:
        """Remove runs that exist, with their events, calls and effects. Their children stay."""

    def events(self, run_id: str, after: int = 0, limit: int | None = None) -> list[Event]: ...

    def events_of(self, wanted: Mapping[str, Collection[int] | None]) -> dict[str, list[Event]]:
        """Return each run's events with the given `seq` numbers, in order. None means all."""

    def small_first_events(self, run_ids: Collection[str], max_size: int) -> dict[str, Event]:
        """Return each run's first event, unless it is larger than about `max_size` bytes."""

    def add_events(self, run_id: str, events: Sequence[Event]) -> None: ...

    def calls(self, run_id: str) -> list[CallRow]:
        """Return a run's calls in the order in which they were first put."""

    def calls_of(self, run_ids: Collection[str]) -> dict[str, list[CallRow]]: ...

    def put_calls(self, run_id: str, calls: Iterable[CallRow]) -> None: ...

    def effect(self, run_id: str, key: str) -> EffectRow | None: ...

    def effects_of(self, run_ids: Collection[str]) -> dict[str, list[EffectRow]]:
        """Return those of each run's effects that may have been entered, oldest first."""

    def put_effects(self, effects: Iterable[EffectRow]) -> None: ...

    def shared(self, app: str, user: str) -> dict[str, Any]:
        """Return the app's `app:` keys and the user's `user:` keys."""

    def change_shared(self, app: str, user: str, change: Change) -> None: ...


class Store(ABC):
    """The base of the stores, for annotations. How to subclass it is not public.

    One object serves one `trio.run` at a time, and can be reopened.
    """

    # How often to look for what other processes have written, and the longest that a
    # transaction can take, in seconds.
    _poll_interval: float
    _transaction_timeout: float
    # For how many seconds a transaction waits for a database that is locked or away.
    _timeout: float
    # Whether other processes can reach it, and so can take a run from its owner here.
    _is_shared: bool

    def __init__(self, steady_clock: Callable[[], float]) -> None:
        # The steady clock never steps. The wall clock goes on while the machine is suspended.
        self._steady_clock, self._wall_clock = steady_clock, time.time
        self._disruptions = Disruptions(steady_clock)
        self._holder = ""
        self._claims: set[str] = set()
        self._watcher: Callable[[Sequence[RunRow]], None] = lambda rows: None
        # The keeper sets this and `_on_datagram` before it opens the store. Both are called in
        # Trio's thread. Only a store that hears of other processes' commits calls the listener.
        self._listener: Callable[[CommitNotice], None] = lambda notice: None
        # A store has a transport only while it is open, and only if it can reach other processes.
        self._transport: Transport | None = None
        self._on_datagram: OnDatagram = lambda sender, text: None

    async def _open(self, watcher: Callable[[Sequence[RunRow]], None]) -> None:
        """Get ready. `watcher` then hears of the rows that this object commits, in order."""
        self._holder = secrets.token_hex(8)
        self._disruptions = Disruptions(self._steady_clock)
        self._watcher = watcher

    @abstractmethod
    async def _close(self) -> None:
        """Finish the writes that were asked for, and let go. A cancel does not cut this short."""

    @abstractmethod
    async def _transact(self, job: Callable[[Transaction], T], *, write: bool) -> T:
        """Run `job`, perhaps in another thread, and return once its writes are durable.

        A cancel does not interrupt a write, so the caller always learns what was committed. A
        write need not let other tasks run, either. A read that has to wait can be cancelled, by
        Ctrl-C too, so a caller that must have its answer shields it.

        `job` may be run more than once, so it must have no effect outside the transaction.
        """

    @abstractmethod
    def _write_blocking(self, job: Callable[[Transaction], T], seconds: float) -> T:
        """Run `job` as a write, and block Trio's thread until it is durable, so no task runs.

        After `seconds` it raises `StoreError`, and the write may yet be stored.
        """

    def _new_claim(self) -> str:
        """Return a new id under which to own a run. It is alive until it is dropped."""
        claim = f"{self._holder}.{secrets.token_hex(6)}"
        if self._transport is not None:
            claim += f".{self._transport.address()}"
        self._claims.add(claim)
        return claim

    def _drop_claim(self, claim: str) -> None:
        self._claims.discard(claim)


def holder_of(claim: str) -> str:
    """Return the id of the open store object that made a claim."""
    return claim.partition(".")[0]


def address_of(claim: str) -> str:
    """Return where datagrams reach the maker of a claim, or "" if it has no transport."""
    return "".join(claim.split(".")[2:3])


def owner_of_key(key: str, user: str) -> str:
    """Return the user under whom a shared key is kept: nobody, for an `app:` key."""
    return "" if key.startswith("app:") else user
