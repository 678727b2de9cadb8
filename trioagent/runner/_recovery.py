"""Picking up the runs that other workers have left.

Any number of workers may look at once. Each only tries to resume what it has found, and the
claim lets exactly one of them have a run. One run that cannot be taken, or that fails, never
holds up the others.
"""

import functools
import logging

import trio
from trio.lowlevel import enable_ki_protection

from ..agents._agent import BaseAgent
from ..engine._lease_keeper import LeaseKeeper
from ..records._errors import RunBusy, RunnerClosed, StoreError
from ..records._record import RunRecord
from ..records._values import describe_error
from ..stopping._exits import leaves, raise_together
from ..transactions._reads import left_behind
from ._admission import Request
from ._run import RunBlock
from ._worker import Worker

logger = logging.getLogger("trioagent")


async def recover(
    worker: Worker, keeper: LeaseKeeper, agent: BaseAgent, app: str, limit: int
) -> list[RunRecord]:
    """Resume up to `limit` of an app's runs side by side, and return their records."""
    # Nested runs are here only to have their Aborts finished, which takes their code.
    found = await keeper.read(functools.partial(left_behind, app=app))
    rows = [row for row in found if row.parent_id is None or row.agent in worker.settings.known]
    worker.unrecovered = {r.id: why for r in rows if (why := worker.unrecovered.get(r.id))}
    waiting = iter(rows)
    records: list[RunRecord] = []
    store_errors: list[StoreError] = []

    def recover_run(run_id: str) -> None:
        nursery.start_soon(take, run_id, False)

    @enable_ki_protection
    async def take(run_id: str, aborted: bool) -> bool:
        """Resume a run or finish its Abort, and return whether that counts towards the limit."""
        run = None
        try:
            request = Request(
                agent=agent, run_id=run_id, recover_run=None if aborted else recover_run
            )
            async with RunBlock(lambda: worker, request) as run:
                await run.wait()
        except StoreError as error:
            store_errors.append(error)
            return True
        except Exception as error:
            why = describe_error(error)
            known = (
                isinstance(error, RunBusy | RunnerClosed) or worker.unrecovered.get(run_id) == why
            )
            if run is not None or not known:
                worker.unrecovered[run_id] = why
                logger.warning("could not recover run %s: %s", run_id, why)
        if run is None or run.record.parent_id is not None:
            return False
        records.append(run.record)
        return True

    async def take_one() -> None:
        # A run that cannot be taken does not count, or such runs could use up every limit.
        for row in waiting:
            # A server looks again while earlier looks are still at work.
            if row.id not in worker.recovering:
                worker.recovering.add(row.id)
                try:
                    if await take(row.id, row.status == "stopping"):
                        return
                finally:
                    worker.recovering.discard(row.id)

    try:
        async with trio.open_nursery() as nursery:
            for _ in rows[:limit]:
                nursery.start_soon(take_one)
    except BaseExceptionGroup as group:
        raise_together(leaves(group))
    if store_errors:
        raise store_errors[0]
    return sorted(records, key=lambda record: record.created_at)
