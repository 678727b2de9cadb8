"""Picking up the runs that other workers have left."""

import functools
import logging

from ..agents._agent import Agent
from ..records._errors import RunBusy, RunnerClosed, StoreError
from ..records._record import RunRecord
from ..records._values import describe_error
from ._admission import Request
from ._exits import side_by_side
from ._link import Link
from ._reads import recoverable
from ._run import RunBlock
from ._worker import Worker

logger = logging.getLogger("trioagent")


async def recover(
    worker: Worker, link: Link, agent: Agent, app: str, limit: int
) -> list[RunRecord]:
    run_ids = await link.read(functools.partial(recoverable, app=app))
    waiting = iter(run_ids)
    records: dict[str, RunRecord] = {}
    store_errors: list[StoreError] = []

    async def take_one() -> None:
        # A run that cannot be taken does not count, or such runs could use up every limit.
        for run_id in waiting:
            run = None
            try:
                request = Request(agent=agent, run_id=run_id, recovering=True)
                async with RunBlock(lambda: worker, request) as run:
                    await run.wait()
            except Exception as error:
                if run is None and isinstance(error, RunBusy | RunnerClosed):
                    continue
                if isinstance(error, StoreError):
                    store_errors.append(error)
                    return
                logger.warning("could not recover run %s: %s", run_id, describe_error(error))
            if run is not None:
                records[run_id] = run.record
                return

    await side_by_side(*[take_one] * min(limit, len(run_ids)))
    if store_errors:
        raise store_errors[0]
    return [records[run_id] for run_id in run_ids if run_id in records]
