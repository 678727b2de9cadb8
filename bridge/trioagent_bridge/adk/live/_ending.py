"""This module clears a live session that was cut off out of the way of the next invocation."""

import contextlib

from trioagent import Abort, RunBusy

from ...into_trio._runner import AsyncioRunner
from ..context._live_runs import is_live_run


async def end_if_cut_off(runner: AsyncioRunner, run_id: str) -> None:
    """End a run if it is that of a live session which was cut off.

    It is resumed with no caller, which completes it. It is not aborted, because that would undo its
    effects.
    """
    if not is_live_run(run_id) or (await runner.get(run_id)).status not in ("detached", "failed"):
        return
    with contextlib.suppress(RunBusy):  # A worker is doing the same, and the session waits for it.
        async with runner.resume(run_id) as resumed:
            await resumed.wait()
        if resumed.record.status == "detached":
            await runner.stop(run_id, Abort("it could not be ended, and its session has gone on"))
