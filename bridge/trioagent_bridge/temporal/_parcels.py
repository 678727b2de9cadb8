"""This module gets a value of any size from a workflow to its activity.

A value that fitted Temporal's payload limit on its way into the workflow may not fit on its way
out. Several answers are joined, an id is added to a request, and JSON that is encoded again can
triple in size.

So the workflow keeps a large value, and gives the activity a `Parcel` that names it. The activity
reads the value in pages with a query, which adds nothing to the history. A replay makes the same
parcels again, so any worker can answer that query, even for an execution that has closed.
"""

import dataclasses
import hashlib
import json
import zlib
from typing import Any, TypeVar, cast

from temporalio import activity, workflow
from temporalio.converter import value_to_type
from temporalio.service import RPCError, RPCStatusCode

from ._answers import OpenQuestions
from ._failures import logger
from ._payloads import (
    MAX_INLINE_SIZE,
    READ_PARCEL,
    Backlog,
    Delivery,
    Parcel,
    Reply,
    RunTarget,
    Work,
    decoded,
    to_json,
)

T = TypeVar("T")

_PAGE_SIZE = 512 * 1024
_BLOCK_SIZE = 64 * 1024


class Parcels:
    """The large values that one execution of a workflow holds."""

    def __init__(self) -> None:
        self._held: dict[str, bytes] = {}

    def wrap(self, run_id: str, value: T) -> T | Parcel:
        """Return `value` if it is small, and otherwise a parcel of it."""
        data = to_json(value).encode()
        if len(data) <= MAX_INLINE_SIZE:
            return cast(T, decoded(value))
        digest = hashlib.sha256(data).hexdigest()
        self._held[digest] = data
        # The id is cut so that the parcel stays small. The activity finds the whole id in the
        # value, and refuses it if it is too long.
        return Parcel(run_id[:1024], workflow.info().run_id, digest, len(data))

    def read(self, digest: str, start: int) -> bytes:
        """Return one page. It is compressed, because a query may cost a whole replay."""
        data, compressor, page = self._held[digest], zlib.compressobj(level=1), b""
        while start < len(data) and len(page) < _PAGE_SIZE:
            page += compressor.compress(data[start : start + _BLOCK_SIZE])
            start += _BLOCK_SIZE
        return page + compressor.flush()


def run_id_of(work: Work) -> str:
    if isinstance(work, Parcel):
        return work.run
    return work.target.run_id if isinstance(work, Delivery) else work.run_id


async def to_target(work: Work) -> RunTarget:
    """Return an activity's argument as a plain `RunTarget`, fetching each parcel that is in it."""
    if isinstance(work, Parcel):
        work = await _open(work, RunTarget | Delivery) or RunTarget(work.run)
    if not isinstance(work, Delivery):
        return work
    questions = OpenQuestions(work.rest.questions)
    replies: list[Reply] = []
    for parcel in work.backlogs:
        if backlog := await _open(parcel, Backlog):
            replies += backlog.replies
            for answers in backlog.early:
                replies += questions.accept(answers, logger)
    seen = work.rest.updated_at if replies else work.target.seen
    return dataclasses.replace(work.target, replies=replies + work.target.replies, seen=seen)


async def _open(parcel: Parcel, kind: Any) -> Any:
    """Return the value that `parcel` stands for, or None if Temporal no longer has it."""
    workflow_id = activity.info().workflow_id
    assert workflow_id is not None
    holder = activity.client().get_workflow_handle(workflow_id, run_id=parcel.execution)
    data = bytearray()
    try:
        while len(data) < parcel.size:
            page = await holder.query(READ_PARCEL, args=[parcel.digest, len(data)])
            data += zlib.decompress(page)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        logger.warning(
            "Temporal has deleted execution %s, which held input for run %s: send it again",
            parcel.execution,
            parcel.run,
        )
        return None
    return value_to_type(kind, json.loads(data))
