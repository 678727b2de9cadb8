"""This module supplies the events that a stream sends, on whichever replica their run is live."""

import time
from collections.abc import AsyncGenerator, AsyncIterator

import trio

from .. import Event, Handover, Run, RunEnded, Runner, RunRecord
from ._bookmarks import Bookmark
from ._records import LIVE

_SECONDS_BETWEEN_LOOKS = 0.25
_LOOKS_FOR_A_PICKUP = 20


class Parcel:
    """A box for one event, out of which a stream takes the event as it sends it.

    A generator keeps what it has yielded until it is asked for more. If it yielded bare events,
    each stalled reader would keep a copy of one in memory, however large. An empty box costs
    nothing.
    """

    def __init__(self, event: Event, id: str | None = None, *, is_nested: bool = False) -> None:
        # A client sends this id back to go on after the event. Only a stored event has one.
        self.id = id
        self.seq = None if is_nested else event.seq
        self.ending = event if isinstance(event, RunEnded) and not is_nested else None
        self._contents = [event]

    def take(self) -> Event:
        return self._contents.pop()


class _Parcels(AsyncIterator[Parcel]):
    """An iterator over those of `events` that a client may see, and does not have yet.

    With a `user`, the nested runs of other users are left out, and so is all that is nested in
    those. This is a class because a generator would keep its latest event in memory.
    """

    def __init__(self, runner: Runner, run_id: str, after: int | str, user: str | None) -> None:
        self.events: AsyncIterator[Event]
        self.bookmark = Bookmark(str(after))
        self._runner, self._run_id, self._user = runner, run_id, user
        # For each nested run, this has the call of the stream's own run that it is under. It has
        # None for a run that the client may not see.
        self._calls: dict[str, str | None] = {}

    async def __anext__(self) -> Parcel:
        while (event := await anext(self.events)).run_id != self._run_id:
            call_id = await self._call_above(event.run_id)
            if call_id is not None and self.bookmark.pass_nested(event, call_id):
                return Parcel(event, self._id_of(event), is_nested=True)
        self.bookmark.pass_own(event)
        return Parcel(event, self._id_of(event))

    def _id_of(self, event: Event) -> str | None:
        return None if event.seq is None else str(self.bookmark)

    async def _call_above(self, run_id: str) -> str | None:
        if run_id not in self._calls:
            record = await self._runner.get(run_id)
            is_child = record.parent_id == self._run_id
            call_id = record.parent_call_id if is_child else self._calls[record.parent_id or ""]
            self._calls[run_id] = call_id if self._user in (None, record.user) else None
        return self._calls[run_id]


async def block_events(runner: Runner, run: Run) -> AsyncGenerator[Event, None]:
    """Give the events of one block, ending with a `RunEnded` even if it has run nothing."""
    async for parcel in block_parcels(runner, run):
        yield parcel.take()


async def block_parcels(
    runner: Runner,
    run: Run,
    *,
    nested: bool = False,
    arguments: bool = False,
    user: str | None = None,
) -> AsyncGenerator[Parcel, None]:
    """Give the events of `block_events` in parcels, with nested runs and arguments if asked."""
    parcels, last = _Parcels(runner, run.id, 0, user), None
    parcels.events = run.events(nested=nested, arguments=arguments)
    async for last in parcels:
        yield last
    if not (last and last.ending):
        yield Parcel(_ending(await runner.get(run.id)))


async def replay(
    runner: Runner,
    run_id: str,
    after: int | str,
    *,
    nested: bool = False,
    arguments: bool = False,
    user: str | None = None,
) -> AsyncGenerator[Parcel, None]:
    """Give the events that a run has stored so far, after a `seq` or a parcel's `id`."""
    parcels = _Parcels(runner, run_id, after, user)
    parcels.events = runner.events(
        run_id, parcels.bookmark.seq, follow=False, nested=nested, arguments=arguments
    )
    async for parcel in parcels:
        yield parcel


async def follow(
    runner: Runner,
    run_id: str,
    after: int | str,
    *,
    handovers: bool,
    nested: bool = False,
    arguments: bool = False,
    user: str | None = None,
) -> AsyncGenerator[Parcel, None]:
    """Give a run's events after a `seq` or a parcel's `id`, ending with a `RunEnded` once it rests.

    With `handovers`, it waits a few seconds for a run that a replica is about to pick up or to
    wake, and then goes on with it.
    """
    parcels, last = _Parcels(runner, run_id, after, user), None
    if not (nested or arguments):
        # A plain stream gives the messages that are stored already with no deltas before them.
        parcels.events = runner.events(run_id, parcels.bookmark.seq, follow=False)
        async for last in parcels:
            yield last
    # This iterator ends whenever the run has no owner. If it is read again, it goes on from there.
    parcels.events = runner.events(
        run_id, parcels.bookmark.seq, deltas=True, nested=nested, arguments=arguments
    )
    looks_left, ending = _LOOKS_FOR_A_PICKUP, None
    while True:
        async for last in parcels:
            yield last
            looks_left, ending = _LOOKS_FOR_A_PICKUP, None
        if last and last.ending and (ending or not (handovers and _may_be_picked_up(last.ending))):
            return
        if ending is not None:
            yield Parcel(ending)
            return
        record = await runner.get(run_id)
        is_moving = record.status in LIVE or (handovers and _is_about_to_be_picked_up(record))
        if is_moving and looks_left:
            looks_left -= 1
            await trio.sleep(_SECONDS_BETWEEN_LOOKS)
        else:  # The events are read once more, as the run may have stored some before it rested.
            ending = _ending(record)


def _may_be_picked_up(ending: RunEnded) -> bool:
    return ending.status == "waiting" or isinstance(ending.reason, Handover)


def _is_about_to_be_picked_up(record: RunRecord) -> bool:
    if record.status != "waiting":
        return record.status == "detached" and isinstance(record.reason, Handover)
    if record.wakes_at is not None:
        return record.wakes_at.timestamp() <= time.time()
    return not record.questions  # All of them have been answered.


def _ending(record: RunRecord) -> RunEnded:
    return RunEnded(
        run_id=record.id, author=record.agent, status=record.status, reason=record.reason
    )
