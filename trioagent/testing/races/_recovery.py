"""Plays the worker that is there when a run is to wake, or when an undo is due.

It takes the way of a real worker, `runner.recover`, so that the store's index is put to the test.
It also looks before the time has come, as a real one does, and must then find nothing to end early.
"""

import math

from ... import Runner
from ._facts import ROOT, Facts
from ._promises import OVER
from ._store import ProcessStore

# An undo whose failures the scenario tolerates is left due after so many tries.
MAX_UNDO_TRIES = 8


def due_time(facts: Facts) -> float | None:
    """Return when the root run is to wake or, once it is over, when an undo is to be tried.

    That is infinity while it waits for an answer alone, and None if a worker has nothing to await.
    """
    row = facts.rows.get(ROOT)
    if row is not None and row.status == "waiting":
        deadlines = (wait.deadline for wait in row.questions if wait.deadline is not None)
        return -math.inf if row.answers else min(deadlines, default=math.inf)
    if row is None or row.status not in OVER or facts.own_failures:
        return None
    times = (
        effect.undo_at or -math.inf
        for effect in facts.effect_rows.values()
        if effect.status == "undo_due" and facts.in_tree(effect.run_id)
        if effect.undo_tries < MAX_UNDO_TRIES
    )
    return min(times, default=None)


async def recover_when_due(runner: Runner, process: ProcessStore, facts: Facts) -> None:
    """Look for work until there has been some, or another process has done it."""
    status = facts.rows[ROOT].status
    while (due := due_time(facts)) is not None and facts.rows[ROOT].status == status:
        was_due, commits = due <= facts.store_time(), facts.commits
        had_undoer = _has_other_undoer(process, facts)
        await runner.recover()
        if process.has_written or process.impaired:
            return
        if facts.commits != commits:
            continue
        if had_undoer and status in OVER:
            await _wait_for_undoer(process, facts)
            continue
        if was_due and due <= facts.store_time():
            if status == "waiting":
                facts.broken(13, ROOT, "a wait has ended, and `recover` does not wake the run")
            else:
                facts.broken(12, ROOT, "an undo is due, and `recover` does not try it")
            return
        if due > facts.store_time():
            await facts.wait_for_change(until=due + facts.waking_lag)
            if due_time(facts) == math.inf:  # An answer was lost, and the next worker brings it.
                return


def _has_other_undoer(process: ProcessStore, facts: Facts) -> bool:
    """Return whether another living process has the lease of the undos."""
    undoer = facts.rows[ROOT].undoer
    others = (each for each in facts.processes if each is not process)
    return undoer is not None and any(each.keeps_alive(undoer[0]) for each in others)


async def _wait_for_undoer(process: ProcessStore, facts: Facts) -> None:
    # An undoer whose store fails lets go without a commit, so this has to look now and then. The
    # pauses grow, or a long undo would use up the play's steps.
    pause = facts.poll_seconds
    while _has_other_undoer(process, facts):
        await facts.wait_for_change(until=facts.store_time() + pause)
        pause *= 2
