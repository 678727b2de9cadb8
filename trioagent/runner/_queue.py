"""Waiting behind the other runs of a session."""

import functools
from typing import TYPE_CHECKING

from ._aborts import stop_run
from ._turns import Ahead, is_still_ahead

if TYPE_CHECKING:
    from ._supervisor import Supervisor


async def wait_for_turn(run: "Supervisor") -> None:
    """Return once the run is its session's latest, or is stopping."""
    log, settings = run.log, run.worker.settings
    while not (log.row.turn or run.stage.stopping):
        if log.ahead is not None:
            await _outwait(run, log.ahead)
        log.ask_for_turn(settings.handles(settings.known))
        await run.stage.stored()


async def _outwait(run: "Supervisor", ahead: Ahead) -> None:
    link, settings, row = run.link, run.worker.settings, ahead.row
    if row.handler == "due" and row.owner is None:
        assert row.reason is not None
        deps, own = None if settings.make_deps else run.stage.deps, settings.known
        await stop_run(link, settings, row.id, row.reason, deps=deps, own=own, insist=True)
        return
    if run.take_up is not None and not ahead.owned:
        run.take_up(row.id)  # This worker may be the only one, and is busy waiting here.
    bell = link.bell(row.id)
    while await link.read(functools.partial(is_still_ahead, ahead=ahead, of=run.log.row)):
        await link.wait(bell)
        bell = link.bell(row.id)
