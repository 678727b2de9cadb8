"""This module supplies the events that a stream sends.

Stored events can be followed from any replica. Deltas are added on the replica where the run is
live.
"""

import contextlib
from collections.abc import AsyncGenerator, Mapping

import trio

from .. import Event, Handover, Run, RunEnded, Runner, RunRecord

_LIVE = ("queued", "running", "stopping")
_SECONDS_FOR_A_PICKUP = 5.0
_SECONDS_BETWEEN_LOOKS = 0.25


async def block_events(runner: Runner, run: Run) -> AsyncGenerator[Event, None]:
    """Give the events of one block, ending with a `RunEnded` even if it has run nothing."""
    last = None
    async for last in run:
        yield last
    if not isinstance(last, RunEnded):
        yield _ending(await runner.get(run.id))


async def follow(
    runner: Runner, live: Mapping[str, Run], run_id: str, after: int, *, handovers: bool
) -> AsyncGenerator[Event, None]:
    """Give a run's events after `after` until it rests, ending with a `RunEnded`.

    With `handovers`, a run that a replica is about to pick up does not count as resting.
    """
    last: Event | None = None
    give_up = trio.current_time() + _SECONDS_FOR_A_PICKUP
    while True:
        async with contextlib.aclosing(_until_unowned(runner, live, run_id, after)) as events:
            async for last in events:
                after = last.seq or after
                yield last
                give_up = trio.current_time() + _SECONDS_FOR_A_PICKUP
        if isinstance(last, RunEnded) and not (handovers and isinstance(last.reason, Handover)):
            return
        record = await runner.get(run_id)
        moving = record.status == "detached" and isinstance(record.reason, Handover)
        if not ((moving and handovers) or record.status in _LIVE) or trio.current_time() > give_up:
            break
        await trio.sleep(_SECONDS_BETWEEN_LOOKS)
    async for last in runner.events(run_id, after, follow=False):
        yield last
    if not isinstance(last, RunEnded):
        yield _ending(record)


async def _until_unowned(
    runner: Runner, live: Mapping[str, Run], run_id: str, after: int
) -> AsyncGenerator[Event, None]:
    """Give the events after `after` until the run's present owner lets go of it."""
    run, latest = live.get(run_id), None
    if run is not None:
        async for latest in runner.events(run_id, max(after - 1, 0), follow=False):
            if (latest.seq or 0) > after:
                yield latest
    if run is None or latest is None:
        async for event in runner.events(run_id, after):
            yield event
        return
    # A live run is iterated from the beginning of its block, which lies just after a `RunEnded`. So
    # the events that were replayed above must be skipped, and the deltas of their messages too.
    replayed = latest.seq or 0
    caught_up = isinstance(latest, RunEnded) and run.record.status in _LIVE
    async for event in run:
        if event.seq is not None:
            caught_up = event.seq >= replayed
        if caught_up and event.seq != replayed:
            yield event


def _ending(record: RunRecord) -> RunEnded:
    return RunEnded(
        run_id=record.id, author=record.agent, status=record.status, reason=record.reason
    )
