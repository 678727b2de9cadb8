"""Reading any run from the store, with what its owner shows and never stores merged in.

The cursor takes a snapshot of where the run stands. With `nested`, the snapshot also covers the
runs under its open calls. The cursor gives the stored events up to the snapshot, a page at a time.
It then gives deltas from the owner's view (`engine/_relay.py`), until something new is stored, and
then it takes the next snapshot.

Only the store decides the order. A view may lag behind the store, or miss something. That only
delays the reader, because a stored message supplies whatever its deltas have lacked.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs
import trio

from ..engine._journal import Journal
from ..engine._lease_keeper import LeaseKeeper
from ..engine._mirror import Mirror, View
from ..records._codec import stored_size
from ..records._events import Event, ModelMessage, RunEnded, ToolReport, ToolResult, private_copy
from ..records._lifecycle import FINAL
from ..records._rows import RunRow
from ..stores._store import Query, Transaction
from ..transactions._lookups import existing, is_owned
from ._cursor import EventCursor
from ._deltas import DeltaTracker, Wanted

_PAGE = 256
# A reader that stalls keeps its page, so a page has at most this many bytes. The event that does
# not fit is read by itself, once it is asked for.
_PAGE_SIZE = 256 * 1024
_LARGE_READS = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("large reads")


class _RunSnapshot(NamedTuple):
    """Where a run stood when it was read. A reader keeps no row, as that holds the latest text."""

    run_id: str
    parent_id: str | None = None
    call_id: str | None = None
    last_seq: int = 0
    # The id of its owner's claim, if it has an owner.
    claim: str | None = None
    is_final: bool = False
    # Whether the run has more events than `last_seq`, which are not for this reader.
    has_more: bool = False


class _Page(NamedTuple):
    events: list[Event]
    next_is_large: bool = False


@attrs.define(eq=False, repr=False)
class _Position:
    """How far a reader has come in one run, and in those under its open calls."""

    snapshot: _RunSnapshot
    wanted: Wanted
    # The events up to `after` are not given. `seq` is that of the last one that was taken.
    after: int = 0
    seq: int = 0
    # The events that were read and not yet taken. They were decoded for this reader alone, so they
    # need no copy.
    page: collections.deque[Event] = attrs.Factory(collections.deque)
    events_to_read: int = _PAGE
    next_is_large: bool = False
    # A background call counts as open from its result, which only says that it has started.
    open_calls: set[str] = attrs.Factory(set)
    _starting: set[str] = attrs.Factory(set)
    children: dict[str, "_Position"] = attrs.Factory(dict)
    finished_children: set[str] = attrs.Factory(set)

    view: View | None = None
    _next_update: int = 0
    _trackers: dict[str, DeltaTracker] = attrs.Factory(dict)
    # The `seq` of each branch's latest message, of each call's end, and of the latest `RunEnded`.
    _message_at: dict[str, int] = attrs.Factory(dict)
    _closed_at: dict[str, int] = attrs.Factory(dict)
    _ended_at: int = 0

    def tree(self) -> Iterator["_Position"]:
        yield self
        for child in self.children.values():
            yield from child.tree()

    def add(self, page: _Page) -> None:
        self.page += page.events
        if page.next_is_large:
            # What did not fit is read again, so the next page is no longer than this one.
            self.events_to_read = len(page.events) or 1
        elif not page.events:  # There is no more, or it was deleted since the snapshot.
            self.snapshot = self.snapshot._replace(last_seq=min(self.snapshot.last_seq, self.seq))
        elif not self.next_is_large:
            self.events_to_read = min(2 * self.events_to_read, _PAGE)
        self.next_is_large = page.next_is_large

    def next_in_order(self, until: float = math.inf) -> "_Position | None":
        """Return the position whose stored event is next, or that must read a page to tell.

        Only an event that was stored by `until` counts.
        """
        if not self.page and self.seq < self.snapshot.last_seq:
            return self
        head = self.page[0] if self.page else None
        if head is None and self.snapshot.has_more:
            return None
        stored_at = (head.timestamp or 0.0) if head else math.inf
        for child in list(self.children.values()) if self.seq >= self.after else ():
            if child.snapshot.call_id in self.open_calls:
                # Clocks may step, so they never put a child's event after the end of its call.
                must_finish = head is not None and self._comes_after(head, child)
                if found := child.next_in_order(until if must_finish else min(until, stored_at)):
                    return found
                if child.snapshot.is_final and not child.page:
                    self.finished_children.add(child.snapshot.run_id)
                    del self.children[child.snapshot.run_id]
        return self if head is not None and stored_at <= until else None

    def _comes_after(self, head: Event, child: "_Position") -> bool:
        """Return whether all of a child's events belong before this event of its parent."""
        is_last = isinstance(head, RunEnded) and head.seq == self.snapshot.last_seq
        ends_its_call = self._call_closed_by(head) == child.snapshot.call_id
        return ends_its_call or (is_last and not self.snapshot.has_more)

    def _call_closed_by(self, event: Event) -> str | None:
        if isinstance(event, ToolResult):
            return None if event.call_id in self._starting else event.call_id
        return (
            event.call_id if isinstance(event, ToolReport) and event.status != "running" else None
        )

    def take_stored(self) -> list[Event]:
        """Move past the next stored event, and return it after the deltas that it still needs."""
        event = self.page.popleft()
        self.seq += 1
        before: list[Event] = []
        if isinstance(event, ModelMessage):
            self._message_at[event.branch] = self.seq
            for call in event.calls:
                (self._starting if call.kind == "background" else self.open_calls).add(call.id)
            if self.seq > self.after:
                before = self._trackers.pop(event.branch, DeltaTracker(self.wanted)).rest_of(event)
        elif isinstance(event, RunEnded):
            # Whoever takes a run from a dead owner stores one too, which voids that one's deltas.
            self._ended_at = self.seq
            self._trackers.clear()
        elif (call_id := self._call_closed_by(event)) is not None:
            self._closed_at[call_id] = self.seq
            self.open_calls.discard(call_id)
            children = self.children.items()
            self.children = {key: c for key, c in children if c.snapshot.call_id != call_id}
        elif isinstance(event, ToolResult):
            self._starting.remove(event.call_id)
            self.open_calls.add(event.call_id)
        return [*before, event] if self.seq > self.after else []

    def watch(self, view: View | None) -> None:
        """Take deltas and updates from this view from now on.

        For None the previous view is kept, because it may still have updates for this reader.
        """
        if view is not None and view is not self.view:
            self.view, self._next_update = view, 0

    def take_update(self) -> Event | None:
        """Return the next update that belongs before the next stored event."""
        updates = self.view.updates if self.view and self.wanted.text else None
        while (
            updates and self.seq >= self.after and (found := updates.first_from(self._next_update))
        ):
            number, shown = found
            if shown.seq > self.seq:
                break
            self._next_update = number + 1
            # One that has come too late would read as news of a call that is over.
            closed_at = max(
                self._closed_at.get(shown.update.call_id, 0), self._ended_at, self.after
            )
            if shown.seq >= closed_at:
                return private_copy(shown.update)
        return None

    def take_unstored(self) -> Iterator[Event]:
        """Yield what is new in the view, given that all stored events have been taken."""
        view = self.view
        # An older view may have a draft whose message is among the events that were left out.
        if view is not None and view.claim == self.snapshot.claim and view.last_seq >= self.after:
            for branch, draft in view.drafts.items():
                if max(self._message_at.get(branch, 0), self._ended_at) <= draft.since <= self.seq:
                    tracker = self._trackers.setdefault(branch, DeltaTracker(self.wanted))
                    yield from iter(functools.partial(tracker.more_of, draft), None)
        if (update := self.take_update()) is not None:
            yield update


class StoreCursor(EventCursor):
    """A run's events after `after`. With `follow`, it goes on while the run is owned."""

    def __init__(
        self, keeper: LeaseKeeper, run_id: str, after: int, wanted: Wanted, *, follow: bool
    ) -> None:
        self._keeper, self._run_id, self._wanted, self._follow = keeper, run_id, wanted, follow
        # Which calls were open at `after` can only be told from the events before it.
        self._root = _Position(_RunSnapshot(run_id), wanted, after, 0 if wanted.nested else after)
        self._ready: collections.deque[Event] = collections.deque()
        self._needs_a_page: _Position | None = None
        # The snapshot is out of date once this event is set, the owner's count of nested commits
        # has moved on from this one, or this time has come.
        self._changed: trio.Event | None = None
        self._nested_commits = 0
        self._look_at = math.inf
        self._mirror: Mirror | None = None
        # What has been done since the snapshot.
        self._has_given = self._has_looked_for_deltas = False
        self._found_the_end = False

    def _take(self) -> Event | None:
        while not self._ready and (position := self._root.next_in_order()) is not None:
            if not position.page:
                self._needs_a_page = position
                return None
            update = position.take_update()
            self._ready += position.take_stored() if update is None else [update]
            self._has_given = True
        if not self._ready and self._is_the_turn_of_deltas():
            self._has_looked_for_deltas = True
            self._watch_views()
            for position in self._root.tree():
                self._ready += position.take_unstored()
            self._has_given |= bool(self._ready)
        return self._ready.popleft() if self._ready else None

    def _is_the_turn_of_deltas(self) -> bool:
        """Deltas and stored events take turns, so that a flood of one cannot hold up the other."""
        if self._changed is None or not (self._wanted.text or self._wanted.arguments):
            return False
        return not (self._has_looked_for_deltas and self._is_out_of_date())

    def _at_end(self) -> bool:
        # The end is reported only once, so a reader who iterates again gets what was stored since.
        found, self._found_the_end = self._found_the_end, False
        if found:
            self._changed = None
        return found

    def _goes_on(self) -> bool:
        """Return whether to wait for more, once all that the snapshot had has been given."""
        return self._follow and self._root.snapshot.claim is not None

    def _limited(self, snapshot: _RunSnapshot) -> _RunSnapshot:
        """Return a snapshot of the root without the events that are not to be read."""
        return snapshot

    async def _wait(self) -> None:
        if self._needs_a_page is not None:
            await self._read_page(self._needs_a_page)
            self._needs_a_page = None
        elif self._changed is None or (self._has_given and not self._goes_on()):
            await self._take_snapshot()
        elif not self._goes_on():
            self._found_the_end = True
            await trio.lowlevel.cancel_shielded_checkpoint()
        elif self._is_out_of_date():
            await self._take_snapshot()
        else:
            with trio.move_on_at(self._look_at):
                await self._keeper.relay.wait(self._run_id)

    def _is_out_of_date(self) -> bool:
        if self._changed is None or self._changed.is_set() or trio.current_time() >= self._look_at:
            return True
        if (view := self._view_of(self._root.snapshot.claim)) is None:
            return False
        return view.last_seq > self._root.snapshot.last_seq or (
            self._wanted.nested and view.nested_commits != self._nested_commits
        )

    def _view_of(self, claim: str | None) -> View | None:
        views = self._keeper.relay.owned if self._mirror is None else self._mirror.views
        return views.get(claim or "")

    def _watch_views(self) -> None:
        for position in self._root.tree():
            position.watch(self._view_of(position.snapshot.claim))

    async def _take_snapshot(self) -> None:
        keeper, root, nested = self._keeper, self._root, self._wanted.nested
        changed, view = keeper.change_event(self._run_id), self._view_of(root.snapshot.claim)
        nested_commits = view.nested_commits if view else 0
        calls = {p.snapshot.run_id: list(p.open_calls) for p in root.tree()} if nested else {}
        after, count = root.seq, root.events_to_read

        def read(tx: Transaction) -> tuple[_RunSnapshot, _Page, list[_RunSnapshot]]:
            row = existing(tx, self._run_id)
            snapshot = self._limited(_snapshot_of(tx, row))
            page = _read_page(tx, row.id, after, min(count, snapshot.last_seq - after))
            if not nested:
                return snapshot, page, []
            return snapshot, page, _children(tx, calls | {row.id: calls[row.id] + _calls_in(page)})

        root.snapshot, page, children = await keeper.read(read)
        root.add(page)
        self._changed, self._nested_commits = changed, nested_commits
        self._has_given = self._has_looked_for_deltas = False

        claim, relay = root.snapshot.claim, keeper.relay
        is_here = claim in relay.owned
        # An owner in this process announces each change, even its letting go, so it needs no
        # polling.
        self._look_at = math.inf if is_here else trio.current_time() + keeper.seconds_between_looks
        if claim is not None and not is_here and self._follow and any(self._wanted):
            self._mirror = relay.follow(self._run_id, claim, nested=nested)
        else:
            self._mirror = None
        self._place(children)

    async def _read_page(self, position: _Position) -> None:
        run_id, after = position.snapshot.run_id, position.seq
        count = min(position.events_to_read, position.snapshot.last_seq - after)
        is_large = position.next_is_large

        def read(tx: Transaction) -> tuple[_Page, list[_RunSnapshot]]:
            page = _Page(tx.events(run_id, after, 1)) if is_large else None
            page = page or _read_page(tx, run_id, after, count)
            return page, _children(tx, {run_id: _calls_in(page)} if self._wanted.nested else {})

        if is_large:
            async with _large_reads():
                page, children = await self._keeper.read(read)
        else:
            page, children = await self._keeper.read(read)
        position.add(page)
        self._place(children)

    def _place(self, children: list[_RunSnapshot]) -> None:
        positions = {position.snapshot.run_id: position for position in self._root.tree()}
        for snapshot in children:
            parent = positions[snapshot.parent_id or ""]
            if (child := parent.children.get(snapshot.run_id)) is not None:
                child.snapshot = snapshot
            elif snapshot.run_id not in parent.finished_children:
                parent.children[snapshot.run_id] = _Position(snapshot, self._wanted)
        self._watch_views()


class BlockTreeCursor(StoreCursor):
    """The events of one block, as `BlockCursor` gives them, and those of the runs under it."""

    def __init__(self, journal: Journal, is_over: Callable[[], bool], wanted: Wanted) -> None:
        after = journal.last_seq - len(journal.events)
        super().__init__(journal.keeper, journal.run_id, after, wanted, follow=False)
        self._journal, self._is_over = journal, is_over
        self._root.watch(journal)

    def _limited(self, snapshot: _RunSnapshot) -> _RunSnapshot:
        last_seq = self._journal.last_seq  # Any later events may be another block's.
        has_more = snapshot.last_seq > last_seq
        return snapshot._replace(last_seq=last_seq, has_more=True) if has_more else snapshot

    def _goes_on(self) -> bool:
        return not self._is_over() or self._root.seq < self._journal.last_seq

    def _is_out_of_date(self) -> bool:
        return self._root.snapshot.last_seq < self._journal.last_seq or super()._is_out_of_date()


def _snapshot_of(tx: Transaction, row: RunRow) -> _RunSnapshot:
    claim = row.owner if is_owned(tx, row) else None
    return _RunSnapshot(
        row.id, row.parent_id, row.parent_call_id, row.last_seq, claim, row.status in FINAL
    )


def _read_page(tx: Transaction, run_id: str, after: int, count: int) -> _Page:
    events, size = tx.events(run_id, after, count) if count > 0 else [], 0
    for index, event in enumerate(events):
        if (size := size + stored_size(event)) > _PAGE_SIZE:
            return _Page(events[:index], next_is_large=True)
    return _Page(events)


def _calls_in(page: _Page) -> list[str]:
    messages = (event for event in page.events if isinstance(event, ModelMessage))
    return [call.id for message in messages for call in message.calls]


def _children(tx: Transaction, calls: dict[str, list[str]]) -> list[_RunSnapshot]:
    """Return where the runs stand that these calls, by run, have started."""
    queries = [
        Query(parent_id=run_id, parent_call_ids=set(ids)) for run_id, ids in calls.items() if ids
    ]
    return [_snapshot_of(tx, row) for rows in tx.runs_of_each(queries) for row in rows]


def _large_reads() -> trio.CapacityLimiter:
    """Return what keeps a crowd of readers from each having a large event in memory at once."""
    if (limiter := _LARGE_READS.get(None)) is None:
        _LARGE_READS.set(limiter := trio.CapacityLimiter(2))
    return limiter
