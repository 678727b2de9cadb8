"""Waiting behind the other runs of a session.

`transactions/_turns.py` decides whose turn it is. A run that is refused is told which run blocks
it. It waits until that one has changed, and then asks again. It owns its row all the while, so it
can be stopped, handed over and resumed like any other run.
"""

import contextlib
from collections.abc import Callable
from typing import TypeAlias

from ..engine._abort_handler import stop_run
from ..engine._live_run import LiveRun
from ..records._errors import RunNotFound, StoreError
from ..records._rows import RunRow
from ..transactions._turns import BlockingRun, is_still_blocking

# A callback that asks the worker which is recovering a run to recover the run ahead of it too.
RecoverRun: TypeAlias = Callable[[RunRow], None]


async def wait_for_turn(run: LiveRun, recover_run: RecoverRun | None) -> None:
    """Return once the run is its session's latest and has its history, or is stopping."""
    journal, settings = run.journal, run.settings
    waited_for: tuple[str | None, ...] = ()
    while not (journal.row.turn or run.stopping):
        try:
            if (blocking := journal.blocked_by) is not None and blocking.awaits_owner:
                with contextlib.suppress(RunNotFound):
                    await journal.keeper.wait_for_silent_owner(blocking.row)
                waited_for += (blocking.row.owner,)
            elif blocking is not None:
                await _wait_behind(run, blocking, recover_run)
        except StoreError as error:
            journal.met_outage(error)
            return
        journal.batch.waited_for = waited_for
        journal.batch.ask_for_turn = settings.has_handler(settings.known)
        await journal.stored()
    if not run.stopping:
        await journal.take_in_past()


async def _wait_behind(run: LiveRun, blocking: BlockingRun, recover_run: RecoverRun | None) -> None:
    keeper, settings, row = run.journal.keeper, run.settings, blocking.row
    if row.status == "stopping" and row.owner is None:
        # It is sealed, and nobody else is going to try its undos and run its abort handler.
        assert row.reason is not None
        deps, own = None if settings.make_deps else run.deps, settings.known
        await stop_run(
            keeper, settings, run.undoer, row.id, row.reason, deps=deps, own_agents=own, insist=True
        )
        return
    if recover_run is not None and not blocking.owned:
        recover_run(row)  # This worker may be the only one, and it is busy waiting here.
    changed = keeper.change_event(row.id)
    while await keeper.read(lambda tx: is_still_blocking(tx, blocking, run.journal.row)):
        await keeper.wait_for_change(changed)
        changed = keeper.change_event(row.id)
