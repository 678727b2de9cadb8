"""Picking up the runs that other workers have left."""

import functools
import logging

from trio.lowlevel import enable_ki_protection

from ..agents._agent import Agent
from ..records._errors import RunBusy, RunnerClosed, StoreError
from ..records._record import RunRecord
from ..records._values import describe_error
from ._admission import Request
from ._exits import side_by_side
from ._link import Link
from ._reads import left_behind
from ._run import RunBlock
from ._worker import Worker

logger = logging.getLogger("trioagent")


async def recover(
    worker: Worker, link: Link, agent: Agent, app: str, limit: int
) -> list[RunRecord]:
    # Nested runs are here only to have their Aborts finished, which takes their code.
    found = await link.read(functools.partial(left_behind, app=app))
    rows = [row for row in found if row.parent_id is None or row.agent in worker.settings.known]
    waiting = iter(rows)
    records: dict[str, RunRecord] = {}
    store_errors: list[StoreError] = []

    @enable_ki_protection
    async def take_one() -> None:
        # A run that cannot be taken does not count, or such runs could use up every limit.
        for row in waiting:
            run = None
            try:
                request = Request(agent=agent, run_id=row.id, recovering=row.status != "stopping")
                async with RunBlock(lambda: worker, request) as run:
                    await run.wait()
            except Exception as error:
                if run is None and isinstance(error, RunBusy | RunnerClosed):
                    continue
                if isinstance(error, StoreError):
                    store_errors.append(error)
                    return
                logger.warning("could not recover run %s: %s", row.id, describe_error(error))
            if run is not None and row.parent_id is None:
                records[row.id] = run.record
                return

    await side_by_side(*[take_one] * min(limit, len(rows)))
    if store_errors:
        raise store_errors[0]
    return [records[row.id] for row in rows if row.id in records]
