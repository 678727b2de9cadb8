"""Checking the promises on what a store holds. It shares no logic with the runtime."""

import os
from collections.abc import Iterator, Sequence

import attrs

from .. import (
    Abort,
    Event,
    MemoryStore,
    ModelMessage,
    RunEnded,
    Runner,
    RunRecord,
    SQLiteStore,
    StoreError,
    ToolReport,
    ToolResult,
)

OVER = ("completed", "aborted", "rolled_back")
SEALED = ("stopping", "aborted", "rolled_back")

_PROMISES = (
    "No dangling call",
    "Finished work is kept",
    "Nothing starts",
    "Abort is final",
    "Detach is invisible",
    "One reason for the whole tree",
    "Cleanup runs once",
    "One writer",
    "Stored before seen",
    "Receipts are true",
)
# The receipts that can stand beside each kind of outcome.
_UNFINISHED = ("not_started", "cancelled", "pending", "unknown")
_RECEIPTS = {
    None: ("completed",),
    "TOOL_ERROR": ("completed",),
    "UNKNOWN_TOOL": ("not_started",),
    "INVALID_ARGUMENTS": ("not_started",),
    "CALL_INTERRUPTED": _UNFINISHED[1:],
}


@attrs.frozen
class Violation:
    """A broken promise, by its number from 1 to 10."""

    promise: int
    run_id: str
    text: str

    def __str__(self) -> str:
        return f"promise {self.promise} ({_PROMISES[self.promise - 1]}) is broken: {self.text}"


async def audit(store: MemoryStore | SQLiteStore | str | os.PathLike[str]) -> list[Violation]:
    """Return the broken promises that show in a store's runs. It writes nothing.

    Workers may be using the store: a run that changes while it is read is left out.
    """
    violations: list[Violation] = []
    runner = Runner(None, store=store)
    if isinstance(runner.store, SQLiteStore) and not runner.store.path.exists():
        raise StoreError(f"there is no store at {runner.store.path}: check the path")
    async with runner:
        for record in await runner.runs(limit=None):
            events = [event async for event in runner.events(record.id, follow=False)]
            children = await runner.runs(parent=record.id, limit=None)
            if await runner.get(record.id) == record:
                violations += audit_run(record, events, children)
    return violations


def audit_run(
    record: RunRecord, events: Sequence[Event], children: Sequence[RunRecord]
) -> list[Violation]:
    found = [*_check_order(record, events), *_check_calls(record, events, children)]
    return [Violation(promise, record.id, text) for promise, text in found]


def _check_order(record: RunRecord, events: Sequence[Event]) -> Iterator[tuple[int, str]]:
    if [event.seq for event in events] != list(range(1, len(events) + 1)):
        yield 9, "its events have a gap or a repeat in their numbers"
    ended = None
    for event in events:
        status = event.status if isinstance(event, RunEnded) else None
        if ended is not None and (status != "rolled_back" or ended == "rolled_back"):
            yield (
                (8 if ended == "completed" else 4),
                f"it was {ended}, and event {event.seq} follows",
            )
        ended = status if status in OVER else ended
    if (record.status if record.status in OVER else None) != ended:
        yield 4, f"its status is {record.status}, and its events say {ended or 'unfinished'}"
    spoken = [event for event in events if isinstance(event, ModelMessage)]
    if record.status == "completed" and (not spoken or spoken[-1].interrupted):
        yield 5, "it is completed, and the model never gave a whole answer"
    if isinstance(record.reason, Abort) != (record.status in SEALED):
        yield 4, f"it is {record.status} with the reason {record.reason}"


def _check_calls(
    record: RunRecord, events: Sequence[Event], children: Sequence[RunRecord]
) -> Iterator[tuple[int, str]]:
    unanswered: set[str] = set()
    background: set[str] = set()
    outcomes: dict[str, ToolResult | ToolReport | None] = {}
    for event in events:
        if isinstance(event, ModelMessage):
            if unanswered:
                yield 1, f"the model spoke in event {event.seq} with calls unanswered"
            for call in event.calls:
                unanswered.add(call.id)
                outcomes[call.id] = None
                if call.kind == "background":
                    background.add(call.id)
        elif isinstance(event, ToolResult):
            if event.call_id not in unanswered:
                yield 1, f"event {event.seq} is a second result of {event.name}, or has no call"
            unanswered.discard(event.call_id)
            if event.call_id not in background:
                outcomes[event.call_id] = event
        elif isinstance(event, ToolReport) and event.status != "running":
            if outcomes.get(event.call_id, event) is not None:
                yield 1, f"event {event.seq} is a second end of {event.name}, or has no call"
            outcomes[event.call_id] = event
    if record.status in OVER and (unanswered or None in outcomes.values()):
        yield 1, f"it is {record.status} with a call that has not ended"

    if [receipt.call_id for receipt in record.receipts] != list(outcomes):
        yield 10, "its receipts are not those of its calls"
    for receipt in record.receipts:
        if (outcome := outcomes.get(receipt.call_id)) is not None:
            allowed = _RECEIPTS.get(outcome.error_code, _UNFINISHED)
            told = outcome.error_code or "a real result"
        else:
            live = record.status in ("running", "stopping")
            allowed, told = (*_UNFINISHED, "running") if live else _UNFINISHED, "no result"
        if receipt.status not in allowed:
            yield 10, f"{receipt.tool} has {told} and the receipt {receipt.status}"
        if (receipt.attempts == 0) != (receipt.status == "not_started"):
            yield 10, f"{receipt.tool} is {receipt.status} after {receipt.attempts} attempts"

    for child in children:
        if outcomes.get(child.parent_call_id or "") and child.status not in (*OVER, "stopping"):
            yield 6, f"its child {child.agent} is {child.status}, though the call has ended"
