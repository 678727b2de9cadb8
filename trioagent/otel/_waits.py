"""This module reports the sleeps and questions that one block of a run has begun or ended.

A wait may begin in one process and end days later in another, so it cannot be a span. Its beginning
and its end are events of the run's spans, with the wait's id in common.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from opentelemetry import trace

from ..records._events import Answer, Event, Question, Sleep, TimeUp, Wait, Withdrawn
from ..records._questions import Questions
from ..records._record import RunRecord
from ..records._values import dumps
from ._metrics import Metrics, printable


def report_waits(
    record: RunRecord,
    events: Sequence[Event],
    questions: Questions,
    metrics: Metrics,
    *,
    content: bool,
) -> None:
    """Add the waits among a block's `events` to the current span, and count those that ended."""
    waits = {key: ended.wait for key, ended in questions.ended.items()} | questions.open
    for event in events:
        if not isinstance(event, Question | Sleep | Answer | TimeUp | Withdrawn):
            continue
        if isinstance(event, Question | Sleep):
            waits[event.id] = event
        # A wait that has come up from a nested run is reported by that run.
        if (wait := waits.get(event.id)) is None or wait.under is not None:
            continue
        kind = wait.kind if isinstance(wait, Question) else "sleep"
        attributes: dict[str, Any] = {"id": wait.id, "kind": kind}
        if wait.deadline is not None:
            attributes["deadline"] = datetime.fromtimestamp(wait.deadline, UTC).isoformat()
        if isinstance(event, Answer | TimeUp | Withdrawn):
            attributes["outcome"] = outcome = _outcome(wait, event)
            metrics.wait_ended(record, kind, outcome, _lateness(wait, event))
        if content and isinstance(event, Question) and event.details is not None:
            attributes["details"] = dumps(event.details)
        elif content and isinstance(event, Answer):
            attributes["answer"] = dumps(event.declined or event.value)
        trace.get_current_span().add_event(
            "trioagent.wait.began" if event is wait else "trioagent.wait.ended",
            {f"trioagent.wait.{name}": printable(value) for name, value in attributes.items()},
            None if event.timestamp is None else int(event.timestamp * 1e9),
        )


def _outcome(wait: Wait, end: Answer | TimeUp | Withdrawn) -> str:
    if isinstance(end, Withdrawn):
        return "withdrawn"
    if isinstance(wait, Sleep):
        return "woken"
    if isinstance(end, TimeUp):
        return "expired"
    is_no = end.declined is not None or (wait.kind == "confirm" and not end.value)
    return "declined" if is_no else "answered"


def _lateness(wait: Wait, end: Event) -> float | None:
    if not isinstance(end, TimeUp) or end.timestamp is None or wait.deadline is None:
        return None
    # The deadline is on the store's clock, which may be ahead of this machine's.
    return max(0.0, end.timestamp - wait.deadline)
