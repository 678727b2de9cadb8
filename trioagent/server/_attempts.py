"""This module refuses an answer that was given to an earlier asking of its question.

A question keeps its id when it is asked again, because a deploy has changed a tool's defaults or
a tool wants more input. A yes that comes late, or twice, would then count for what nobody has read.
"""

from collections.abc import Mapping

from .. import BadAnswer, RunRecord
from ._service import Service


async def check_attempts(service: Service, root: RunRecord, attempts: Mapping[str, int]) -> None:
    """Raise `BadAnswer` unless each question that `attempts` names is open at that `attempt`."""
    if not attempts:
        return
    # A nested run's question comes up to its root only once that run rests.
    async with service.whole_reads:
        records = [record for record, _ in await service.runner.tree(root.id)]
    asked = {each.id: each.attempt for record in records for each in record.questions}
    for key, attempt in attempts.items():
        if asked.get(key) != attempt:
            raise BadAnswer(
                f"attempt {attempt} of the question {key[:100]!r} is not open: "
                "read the run's questions again",
                run_id=root.id,
            )
