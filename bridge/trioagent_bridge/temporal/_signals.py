"""This module spreads a flood of large answers over several of a workflow's tasks.

Temporal hands all the signals that were sent while no worker was running to a single task, and
fails any task that takes two seconds. Each retry would get the same signals, so a dozen large ones
could block the workflow for ever.

So before a task begins, `put_off_excess` renames the answers that it has no time to decode. They
reach the workflow still encoded, and its `UnreadSignals` decodes them after timers, a task's worth
at a time. To the rest of the workflow they have simply arrived a little later.
"""

import asyncio
import collections
from collections.abc import Callable, Iterable
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.bridge.proto.workflow_activation import WorkflowActivation

from ._answers import collector_paused

# The names that those signals are given. They exist only inside a worker, and never in a history.
ANSWER_LATER = "trioagent.answer_later"
DECLINE_LATER = "trioagent.decline_later"
_RENAMED = {"answer": ANSWER_LATER, "decline": DECLINE_LATER}

# This many values take about a tenth of a second. A replay must put off the same signals as the
# first execution did, so a change of this number needs `workflow.patched`.
_VALUES_A_TASK = 2**19


def put_off_excess(activation: WorkflowActivation) -> None:
    """Rename the signals of answers that are too many for one task."""
    signals = [job.signal_workflow for job in activation.jobs]
    signals = [each for each in signals if each.signal_name in _RENAMED and each.input]
    for signal in signals[_how_many_fit(each.input[0] for each in signals) :]:
        signal.signal_name = _RENAMED[signal.signal_name]
        del signal.input[1:]  # The handlers ignore any further arguments.


def _how_many_fit(payloads: Iterable[Payload]) -> int:
    """Return how many of the first payloads one task may decode, which is never fewer than one."""
    count = values = 0
    for payload in payloads:
        # Punctuation inside strings is counted too, which at worst costs a timer.
        values += sum(map(payload.data.count, b",[{"))
        if count and values > _VALUES_A_TASK:
            break
        count += 1
    return count


class UnreadSignals:
    """The signals that were put off, each with the handler that it was sent to."""

    def __init__(self) -> None:
        self._queue: collections.deque[tuple[Callable[[Any], None], Payload]] = collections.deque()

    def add(self, handler: Callable[[Any], None], payload: Payload) -> None:
        # A history that an earlier version wrote has no timers here. Temporal remembers its answer
        # for each patch id, so each task has an id of its own.
        if not workflow.patched(f"read-later-{workflow.info().get_current_history_length()}"):
            _deliver(handler, payload)
            return
        if not self._queue:
            self._reader = asyncio.create_task(self._read_all())
        self._queue.append((handler, payload))

    async def wait_until_read(self) -> None:
        if self._queue:
            await workflow.wait_condition(lambda: not self._queue)

    async def _read_all(self) -> None:
        while self._queue:
            await workflow.sleep(0.001)  # The timer ends this task, and begins another.
            with collector_paused():
                for _ in range(_how_many_fit(payload for _, payload in self._queue)):
                    _deliver(*self._queue.popleft())


def _deliver(handler: Callable[[Any], None], payload: Payload) -> None:
    try:
        value = workflow.payload_converter().from_payload(payload)
    except Exception as error:  # Temporal's SDK also drops a signal that it cannot decode.
        workflow.logger.warning("an answer was dropped: %s", type(error).__name__)
    else:
        handler(value)
