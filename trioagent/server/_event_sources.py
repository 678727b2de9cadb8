"""This module supplies the events that a stream sends.

Stored events can be followed from any replica. Deltas are added on the replica where the run is
live.
"""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping

import trio

from .. import Event, Handover, Run, RunEnded, Runner, RunRecord

_LIVE = ("queued", "running", "stopping")
_SECONDS_FOR_A_PICKUP = 5.0
_SECONDS_BETWEEN_LOOKS = 0.25


class Parcel:
    """An event on its way to one of a run's many readers, who takes it out.

    A generator keeps what it has yielded until it is asked for more. With bare events, each stalled
    reader would keep a copy of its own in memory, however large.
    """

    def __init__(self, event: Event) -> None:
        self.seq = event.seq
        self.ending = event if isinstance(event, RunEnded) else None
        self._contents = [event]

    def take(self) -> Event:
        return self._contents.pop()


class _Parcels(AsyncIterator[Parcel]):
    """Each event as a parcel. This is no generator, since that would keep the event."""

    def __init__(self, events: AsyncIterable[Event]) -> None:
        self._events = aiter(events)

    async def __anext__(self) -> Parcel:
        return Parcel(await anext(self._events))


async def block_events(runner: Runner, run: Run) -> AsyncGenerator[Event, None]:
    """Give the events of one block, ending with a `RunEnded` even if it has run nothing."""
    last = None
    async for last in run:
        yield last
    if not isinstance(last, RunEnded):
        yield _ending(await runner.get(run.id))


async def replay(runner: Runner, run_id: str, after: int) -> AsyncGenerator[Parcel, None]:
    """Give the events after `after` that a run has stored so far."""
    async for parcel in _Parcels(runner.events(run_id, after, follow=False)):
        yield parcel


async def follow(
    runner: Runner, live: Mapping[str, Run], run_id: str, after: int, *, handovers: bool
) -> AsyncGenerator[Parcel, None]:
    """Give a run's events after `after` until it rests, ending with a `RunEnded`.

    With `handovers`, a run that a replica is about to pick up or to wake does not count as resting.
    """
    last: Parcel | None = None
    give_up = trio.current_time() + _SECONDS_FOR_A_PICKUP
    while True:
        async with contextlib.aclosing(_until_unowned(runner, live, run_id, after)) as parcels:
            async for last in parcels:
                after = last.seq or after
                yield last
                give_up = trio.current_time() + _SECONDS_FOR_A_PICKUP
        if last and last.ending and not (handovers and _may_be_picked_up(last.ending)):
            return
        ending = _ending(record := await runner.get(run_id))
        moving = handovers and _is_about_to_be_picked_up(record)
        if not (moving or ending.status in _LIVE) or trio.current_time() > give_up:
            break
        await trio.sleep(_SECONDS_BETWEEN_LOOKS)
    async for last in _Parcels(runner.events(run_id, after, follow=False)):
        yield last
    if not (last and last.ending):
        yield Parcel(ending)


async def _until_unowned(
    runner: Runner, live: Mapping[str, Run], run_id: str, after: int
) -> AsyncGenerator[Parcel, None]:
    """Give the events after `after` until the run's present owner lets go of it."""
    run, latest = live.get(run_id), None
    if run is not None:
        async for latest in _Parcels(runner.events(run_id, max(after - 1, 0), follow=False)):
            if (latest.seq or 0) > after:
                yield latest
            else:
                latest.take()
    if run is None or latest is None:
        async for parcel in _Parcels(runner.events(run_id, after)):
            yield parcel
        return
    # A live run is iterated from the beginning of its block, which lies just after a `RunEnded`. So
    # the events that were replayed above must be skipped, and the deltas of their messages too.
    replayed = latest.seq or 0
    caught_up = latest.ending is not None and run.record.status in _LIVE
    async for parcel in _Parcels(run):
        if parcel.seq is not None:
            caught_up = parcel.seq >= replayed
        if caught_up and parcel.seq != replayed:
            yield parcel
        else:
            parcel.take()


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
