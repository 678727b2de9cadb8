"""Stopping a run that nobody follows, wherever its followers may be.

The owner counts the followers in its own process exactly. A follower in another process adds to a
counter in the run's row, a few times in each `Linger.seconds`, and the owner looks whether that has
moved. It is a counter and not a time, so that no clock of another machine can stop a run.
"""

import contextlib
import functools
from collections.abc import Iterator

import trio

from ..engine._lease_keeper import Audience, LeaseKeeper
from ..engine._live_run import LiveRun
from ..records._errors import StoreError
from ..records._lifecycle import FINAL, LIVE
from ..records._linger import Linger
from ..records._rows import RunRow
from ..stores._store import Transaction

# How often in each `Linger.seconds` a follower elsewhere says so, and the owner looks.
_SIGNS_PER_LINGER = 4
_SHORTEST_PAUSE = 0.02
# The pause while no `Linger` is known, and after an error of the store.
_PAUSE_WHILE_UNSURE = 0.5


@contextlib.contextmanager
def following(keeper: LeaseKeeper, run_id: str) -> Iterator[None]:
    """Count the caller as a follower of a run."""
    audience = keeper.audience_of(run_id)
    audience.count += 1
    if keeper.store._is_shared and not audience.is_telling:
        audience.is_telling = keeper.start_soon(functools.partial(_tell, keeper, run_id, audience))
    try:
        yield
    finally:
        audience.count -= 1
        audience.left_at = trio.current_time()


async def _tell(keeper: LeaseKeeper, run_id: str, audience: Audience) -> None:
    """Tell a run's owner that the run is followed, for as long as it is and once more after that.

    This also goes on while the run has no `Linger` or does not exist, because another process may
    yet start or resume it with one.
    """

    def add_sign(tx: Transaction) -> None:
        if (row := tx.run(run_id)) is not None:
            tx.put_run(row._replace(follows=row.follows + 1))

    row: RunRow | None = None
    while True:
        told_at, pause = trio.current_time(), _PAUSE_WHILE_UNSURE
        with contextlib.suppress(StoreError):
            # An owner in this process needs no telling. But a follower stays through a handover,
            # after which the run may be anywhere.
            if row is None or not keeper.owns(run_id):
                row = await keeper.read(lambda tx: tx.run(run_id))
            if row is not None and row.status in FINAL:
                break
            if row is not None and row.linger and row.status in LIVE and not keeper.owns(run_id):
                await keeper.write(add_sign)
            if not (audience.count or audience.left_at > told_at):
                break
            if row is not None and row.linger:
                pause = _pause(row.linger)
        await trio.sleep(pause)
    audience.is_telling = False


async def stop_when_unfollowed(run: LiveRun, linger: Linger) -> None:
    """Stop a live run once nobody has followed it for as long as `linger` says."""
    keeper = run.journal.keeper
    audience = keeper.audience_of(run.id)
    follows, heard_at = run.journal.row.follows, trio.current_time()

    def look(tx: Transaction) -> tuple[int, bool]:
        row = tx.run(run.id)
        # Followers could not say so while the store was away.
        return row.follows if row else follows, tx.steady_for(linger.seconds / 2) < linger.seconds

    def seconds_left() -> float:
        now = trio.current_time()
        return (now if audience.count else max(heard_at, audience.left_at)) + linger.seconds - now

    while seconds_left() > 0:
        await trio.sleep(max(0, min(seconds_left(), _pause(linger))))
        if not audience.count:
            before, unsure = follows, True
            with contextlib.suppress(StoreError):
                follows, unsure = await keeper.read(look)
            if unsure or follows != before:
                heard_at = trio.current_time()
    # A proxy that drops its connections in a deploy must not undo the handover.
    if not run.winding_down:
        run.scope.stop(linger.reason)


def _pause(linger: Linger) -> float:
    return max(linger.seconds / _SIGNS_PER_LINGER, _SHORTEST_PAUSE)
