"""Checks the promises that show in stored runs alone, with no view of tools or models.

Users call `audit` on a store of their own, and the kit calls `audit_run` at the end of each play.
"""

import os
from collections.abc import Iterator, Sequence

from .... import (
    Abort,
    AgentEnded,
    AgentStarted,
    Answer,
    Event,
    ModelMessage,
    PostgresStore,
    Question,
    Resting,
    RunEnded,
    Runner,
    RunRecord,
    Sleep,
    SQLiteStore,
    Store,
    StoreError,
    Summary,
    TimeUp,
    ToolReport,
    ToolResult,
    Withdrawn,
)
from .._promises import OVER, SEALED, Violation
from ._expected import are_parallel, is_inner, is_under

# The receipts that can stand beside each kind of outcome.
_UNFINISHED = ("not_started", "cancelled", "pending", "unknown")
_RECEIPTS = {
    None: ("completed",),
    "TOOL_ERROR": ("completed",),
    "UNKNOWN_TOOL": ("not_started",),
    "INVALID_ARGUMENTS": ("not_started",),
    "DECLINED": ("not_started", "deferred"),
    "REFUSED": ("completed",),
    "CALL_INTERRUPTED": _UNFINISHED[1:],
}


async def audit(
    store: Store | str | os.PathLike[str],
) -> list[Violation]:
    """Return the broken promises that show in a store's runs. It writes nothing.

    Workers may be using the store: a run that changes while it is read is left out.
    """
    violations: list[Violation] = []
    runner = Runner(None, store=store)
    if isinstance(store, str) and isinstance(runner.store, PostgresStore):
        runner = runner.with_store(PostgresStore(store, create=False))
    if isinstance(runner.store, SQLiteStore) and not runner.store.path.exists():
        raise StoreError(f"there is no store at {runner.store.path}: check the path")
    async with runner:
        records = await runner.runs(limit=None)
        with_effects = ids_with_effects(records)
        for record in records:
            events = [event async for event in runner.events(record.id, follow=False)]
            children = await runner.runs(parent=record.id, limit=None)
            if await runner.get(record.id) == record:
                violations += audit_run(record, events, children, record.id in with_effects)
    return violations


def ids_with_effects(records: Sequence[RunRecord]) -> set[str]:
    """Return the ids of those runs that have effects, or have runs under them that do."""
    parents = {record.id: record.parent_id for record in records}
    found: set[str] = set()
    for record in records:
        run_id = record.id if record.effects else None
        while run_id is not None and run_id not in found:
            found.add(run_id)
            run_id = parents.get(run_id)
    return found


def audit_run(
    record: RunRecord, events: Sequence[Event], children: Sequence[RunRecord], has_effects: bool
) -> list[Violation]:
    """Return the broken promises that show in one stored run."""
    found = [
        *_check_order(record, events),
        *_check_steps(record, events),
        *_check_calls(record, events, children, has_effects),
        *_check_effects(record, events),
        *_check_confirmations(record, events),
        *check_questions(record.status, record.questions, events, is_row=False),
    ]
    return [Violation(promise=promise, run_id=record.id, text=text) for promise, text in found]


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
    if isinstance(record.reason, Abort) != (record.status in SEALED):
        yield 4, f"it is {record.status} with the reason {record.reason}"


def _check_steps(record: RunRecord, events: Sequence[Event]) -> Iterator[tuple[int, str]]:
    live: dict[str, str] = {}
    finished: set[str] = set()
    answered = False
    for event in events:
        if isinstance(event, AgentStarted | AgentEnded):
            if event.path in finished or (isinstance(event, AgentStarted) and event.path in live):
                yield 2, f"event {event.seq} takes the step of {event.author} a second time"
            live[event.path] = event.author
            answered = isinstance(event, AgentEnded) and "." not in event.path
            if isinstance(event, AgentEnded):
                finished.add(event.path)
                del live[event.path]
                if event.error:  # The steps under it have failed with it.
                    live = {
                        path: who for path, who in live.items() if not is_under(path, event.path)
                    }
        elif isinstance(event, ModelMessage):
            answered = not event.interrupted
    if record.status == "completed":
        if not answered:
            yield 5, "it is completed, and the model never gave a whole answer"
        for path, agent in live.items():
            if path != "0":  # The end of the run may stand for that of its first step.
                yield 5, f"it is completed, and the step of {agent} is not"


def _check_calls(
    record: RunRecord, events: Sequence[Event], children: Sequence[RunRecord], has_effects: bool
) -> Iterator[tuple[int, str]]:
    # The branch of each call that has no result.
    unanswered: dict[str, str] = {}
    background: set[str] = set()
    outcomes: dict[str, ToolResult | ToolReport | None] = {}
    for event in events:
        if isinstance(event, ModelMessage | Summary | AgentEnded):
            # A guest works while its host is open, and one in the background while others speak.
            open_here = [] if event.host else [b for b in unanswered.values() if not is_inner(b)]
            open_here += [b for b in unanswered.values() if b.startswith(_lanes_of(event))]
            if not all(are_parallel(branch, event.branch) for branch in open_here):
                what = "a step ended" if isinstance(event, AgentEnded) else "the model spoke"
                yield 1, f"{what} in event {event.seq} with calls unanswered"
            for call in event.calls if isinstance(event, ModelMessage) else ():
                unanswered[call.id] = event.branch
                outcomes[call.id] = None
                if call.kind == "background":
                    background.add(call.id)
        elif isinstance(event, ToolResult):
            if unanswered.pop(event.call_id, None) != event.branch:
                yield 1, f"event {event.seq} is a second result of {event.name}, or has no call"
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
    deferred = {e.call_id for e in events if isinstance(e, Question) and e.kind != "confirm"}
    deferred |= {event.call_id for event in events if isinstance(event, Resting)}
    deferred |= {
        call.id for e in events if isinstance(e, ModelMessage) and e.host for call in e.calls
    }
    for receipt in record.receipts:
        unfinished = _UNFINISHED + ("deferred",) * (receipt.call_id in deferred)
        if (outcome := outcomes.get(receipt.call_id)) is not None:
            allowed = _RECEIPTS.get(outcome.error_code, unfinished)
            if outcome.from_hook:  # The hook may have kept the tool from being entered.
                allowed += unfinished
            told = outcome.error_code or "a real result"
        else:
            live = record.status in ("running", "stopping")
            allowed, told = (*unfinished, "running") if live else unfinished, "no result"
            if has_effects:  # Its error may be held back until its undos have been tried.
                allowed += ("completed",)
        if receipt.status not in allowed:
            yield 10, f"{receipt.tool} has {told} and the receipt {receipt.status}"
        if (receipt.attempts == 0) != (receipt.status == "not_started"):
            yield 10, f"{receipt.tool} is {receipt.status} after {receipt.attempts} attempts"

    for child in children:
        if outcomes.get(child.parent_call_id or "") and child.status not in (*OVER, "stopping"):
            yield 6, f"its child {child.agent} is {child.status}, though the call has ended"


def _lanes_of(event: Event) -> tuple[str, ...]:
    """Return how the branches of a step's guest begin, if the event ends that step."""
    return (f"{event.branch}//{event.path}#",) if isinstance(event, AgentEnded) else ()


def _check_effects(record: RunRecord, events: Sequence[Event]) -> Iterator[tuple[int, str]]:
    made = {call.id: call for e in events if isinstance(e, ModelMessage) for call in e.calls}
    ended = {
        event.call_id
        for event in events
        if (isinstance(event, ToolReport) and event.status != "running")
        or (isinstance(event, ToolResult) and event.call_id in made)
        if isinstance(event, ToolReport) or made[event.call_id].kind != "background"
    }
    names: set[tuple[str | None, ...]] = set()
    for effect in record.effects:
        if (name := (effect.call_id, effect.step, effect.name, effect.label)) in names:
            yield 11, f"its effect {effect.name} is stored under two keys"
        names.add(name)
        if effect.status == "running" and (record.status in OVER or effect.call_id in ended):
            yield 12, f"its effect {effect.name} is running, and nothing will go on with it"


def _check_confirmations(record: RunRecord, events: Sequence[Event]) -> Iterator[tuple[int, str]]:
    # What each call that asked to be confirmed was told, or None.
    told: dict[str, object] = {}
    declined: set[str] = set()
    refusals = 0
    for event in events:
        if isinstance(event, Question) and event.kind == "confirm":
            told[event.call_id] = None
        elif isinstance(event, Answer):
            refusals += event.value is not True
            if event.declined is not None:
                declined.add(event.id)
            if told.get(event.id, True) is None:
                told[event.id] = event.value
        elif isinstance(event, ToolResult):
            said_no = told.get(event.call_id) is False or event.call_id in declined
            said_no |= event.host is not None and refusals > 0  # A guest names its own questions.
            if event.error_code == "DECLINED" and not said_no:
                yield 10, f"{event.name} is declined, and nobody said no"
    for receipt in record.receipts:
        if told.get(receipt.call_id, True) is not True and receipt.status != "not_started":
            yield 3, f"{receipt.tool} is {receipt.status}, and has had no yes"


def check_questions(
    status: str, listed: Sequence[Question | Sleep], events: Sequence[Event], *, is_row: bool
) -> Iterator[tuple[int, str]]:
    """Check that the `listed` waits are exactly those that the events leave open.

    A record, unlike a row, lists no sleeps, and no question whose answer is yet to be an event.
    """
    waits: dict[str, Question | Sleep] = {}
    for event in events:
        if isinstance(event, Question | Sleep):
            waits[event.id] = event
        elif isinstance(event, Answer | TimeUp) and waits.pop(event.id, None) is None:
            if isinstance(event, Answer) and event.id == event.call_id:
                yield 1, f"event {event.seq} is a second answer, or has no question"
            else:
                yield 13, f"event {event.seq} ends a wait that is not open"
        elif isinstance(event, ToolResult) or (
            isinstance(event, ToolReport) and event.status != "running"
        ):
            waits = {i: w for i, w in waits.items() if event.call_id != _holder(w)}
        elif isinstance(event, Withdrawn):
            waits.pop(event.id, None)
        elif isinstance(event, AgentEnded):  # A workflow's waits go by the path of its step.
            waits = {
                i: w for i, w in waits.items() if w.under or not is_under(_holder(w), event.path)
            }
        elif isinstance(event, RunEnded) and event.status in SEALED:
            waits = {}
    ids = {wait.id for wait in listed}
    if ids != waits.keys() if is_row else not ids <= waits.keys():
        yield 1, "its record's questions are not those that its events leave open"
    if status == "waiting" and not waits:
        yield 1, "it is waiting, and asks nothing"


def _holder(wait: Question | Sleep) -> str:
    is_a_guests = wait.host is not None and wait.id == wait.call_id
    return wait.under or (wait.host if is_a_guests and wait.host else wait.call_id)
