"""A run's row in the store, and what an ordinary write makes of it.

The row has all that another process must know about a run without reading its events: who owns it,
its status, and a summary of its events. Every transaction that adds events passes the row through
`with_events`, so the summary never falls behind. Changes of status are in `_lifecycle.py`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeGuard

import attrs

from ..stopping._reasons import StopReason
from ._events import (
    NO_USAGE,
    AgentEnded,
    Answer,
    EffectNotice,
    Event,
    ModelMessage,
    Note,
    Outcome,
    Question,
    Sleep,
    Status,
    Summary,
    ToolReport,
    ToolResult,
    Usage,
    Wait,
    is_top_level,
    is_under,
    maker_of,
    stamp,
)
from ._linger import Linger
from ._questions import still_open

HandlerStatus: TypeAlias = Literal["due", "completed", "failed", "skipped"]
Busy: TypeAlias = Literal["reject", "queue", "interrupt", "rollback"]

# How often an owner renews its leases, so that losing one renewal costs it nothing.
RENEWALS_PER_LEASE = 3

_WAITS = frozenset({Question, Sleep})


class SessionKey(NamedTuple):
    """The three names that together identify a session."""

    app: str
    user: str
    id: str


class Ownership(NamedTuple):
    """The few fields of a run's row that tell whether it has an owner."""

    id: str
    owner: str | None = None
    lease: float = 0.0
    seen_at: float = 0.0


class RunRow(NamedTuple):
    """A run as it is stored. It is a tuple, because every commit copies it.

    The names and defaults of its fields are part of the store format.
    """

    id: str
    app: str
    user: str
    session_id: str
    agent: str
    created_at: float
    updated_at: float
    # When it was last started or resumed.
    started_at: float = 0.0
    parent_id: str | None = None
    parent_call_id: str | None = None
    depth: int = 0
    # This equals `started_at` for as long as the run has no child. A flag would not do, because an
    # older release starts children without clearing it. That release's claim does change
    # `started_at`, so the two then differ, as they should.
    childless_at: float | None = None
    # Its turn in its session, from 1. It is 0 while the run waits for one.
    turn: int = 0
    # When it was last resumed without a turn, on the store's clock.
    waits_since: float = 0.0
    # What it does if its session is busy.
    busy: Busy = "reject"
    # The older runs of its session that could still get a turn when it got its own. Every later
    # turn belongs to one of these or to a newer run, so a search for later turns can end here. It
    # is None if that was not noted, as an older release does not.
    overtaken: tuple[str, ...] | None = None
    # A checkpoint of its session's history before its turn, if one was worth making.
    # `_checkpoint.py` describes it.
    checkpoint: Mapping[str, Any] | None = None
    # The latest earlier run of its session that has a checkpoint.
    checkpoint_in: str | None = None

    status: Status = "running"
    # While the run has an owner, this is a stop that someone has asked for.
    reason: StopReason | None = None
    error: str | None = None
    # The latest model message, or once the last step has ended, the run's answer.
    text: str = ""
    reasoning: str = ""
    output: Any = None
    typed_by: str | None = None
    # The open questions and sleeps. They are kept here too, so that a listing need not read events.
    questions: tuple[Wait, ...] = ()
    # Answers that were accepted, and that the run's present or next owner is to store as events.
    answers: tuple[Answer, ...] = ()
    # What the run may be billed for. It counts failed and cut-off requests, which no event shows.
    usage: Usage = NO_USAGE
    # By id, the usage of those runs of its tree that are in another store, as of its owner's last
    # write.
    usage_elsewhere: Mapping[str, Usage] = {}
    # For how long it has run, over all its owners.
    seconds: float = 0.0
    last_seq: int = 0
    # The `app:` and `user:` keys as the run's open calls must see them, also after a resume.
    shared: Mapping[str, Any] = {}
    # The same for each branch of a `Parallel`, because their rounds overlap.
    pinned: Mapping[str, Mapping[str, Any]] = {}

    # How many effects it and the runs nested in it have begun. While this is 0, nobody needs to
    # read their effects.
    effects_in_tree: int = 0
    # How many undos of its own effects are due, and when a worker may try the first.
    undos_due: int = 0
    undo_at: float | None = None
    # In a root: the claim, the lease and the last sign of life of whoever runs the tree's undos.
    undoer: tuple[str, float, float] | None = None
    # The outcomes of failed calls and steps, which are stored once their undos have had one try.
    held_back: tuple[Outcome, ...] = ()
    # For each unfinished call or workflow, how many points of no return it has passed. A point that
    # has a key is counted apart, under the maker, a line break and that key.
    keeps: Mapping[str, int] = {}
    # Whether a new message has caused its Abort, which then spares the effects of finished calls.
    is_interrupted: bool = False
    # The text of an `EffectNotice` that is yet to be stored, by this run or else by the session's
    # next.
    notice: str = ""

    # Whether the run's code has an abort handler.
    has_handler: bool = False
    # Whether the stored Abort is of a class that says not to run that handler.
    spare_handler: bool = False
    handler: HandlerStatus | None = None

    # The fence: the one claim whose writes are accepted.
    owner: str | None = None
    lease: float = 0.0
    # When an owner was last heard from, on the store's clock.
    seen_at: float = 0.0

    # How many whole model messages, results and done effects the run has stored.
    progress: int = 0
    # The `progress` of the run's whole tree when it was last recovered. In spite of its name it is
    # a count, and not a time.
    recovered_at: int = -1
    # How many of its workers have died in a row while that count stood still.
    recoveries: int = 0
    # How often it was claimed for its abort handler. Only a death makes a second claim necessary.
    handler_claims: int = 0

    # When to stop it if nobody follows it, and a counter that followers in other processes add to.
    linger: Linger | None = None
    follows: int = 0

    # Fields that a later release has stored. They are written back as they came.
    unknown: Mapping[str, Any] = {}

    @property
    def session(self) -> SessionKey:
        return SessionKey(self.app, self.user, self.session_id)

    @property
    def may_have_children(self) -> bool:
        return self.childless_at != self.started_at

    def held(self, maker: str) -> Outcome | None:
        """Return the outcome that is held back for a call or a step, if one is."""
        return next((each for each in self.held_back if maker_of(each) == maker), None)


_PLACES = {name: place for place, name in enumerate(RunRow._fields)}


def _replace(row: RunRow, /, **fields: Any) -> RunRow:
    values = list(row)
    for name in fields:
        values[_PLACES[name]] = fields[name]
    return tuple.__new__(RunRow, values)


# A row has over fifty fields, and a named tuple's own `_replace` looks each of them up by name.
# With this one a scripted round in memory takes 3% less CPU (165 µs, and not 170).
RunRow._replace = _replace  # type: ignore[assignment, method-assign]


def with_events(row: RunRow, events: Sequence[Event], now: float, *, requests: int = 0) -> RunRow:
    """Number `events`, which are about to be stored, and return the row that they lead to.

    `requests` is how often a model was asked since the last write.
    """
    seq, progress, usage = row.last_seq, row.progress, row.usage
    taken_back: set[str] = set()
    changes: dict[str, Any] = {}
    for event in events:
        seq += 1
        stamp(event, seq, now)
        if isinstance(event, ToolResult):
            # A call that was cut off for good cancels the progress of the reply that made it.
            # Otherwise a run would seem to progress while its model makes the same call again and
            # again, and that call kills the worker each time.
            if event.error_code != "CALL_INTERRUPTED":
                progress += 1
            elif event.branch not in taken_back:
                taken_back.add(event.branch)
                progress -= 1
        elif isinstance(event, ModelMessage):
            progress += not event.interrupted
            usage, requests = _add(usage, event.usage, requests), 0
            is_said = event.parts or not event.interrupted
            if is_said and not (event.branch and event.host and event.calls):
                changes["text"], changes["reasoning"] = event.text, event.reasoning
        elif isinstance(event, Note):
            # A note of history is no progress, because a guest that kills its worker may first say
            # something new each time.
            progress += not event.is_history
            usage = _add(usage, event.usage or NO_USAGE, 0)
        elif isinstance(event, Summary):
            usage = _add(usage, event.usage, 0)
        elif isinstance(event, AgentEnded) and is_top_level(event.path):
            changes.update(text=event.text, output=event.output, typed_by=event._typed_by)
        elif isinstance(event, EffectNotice):
            changes["notice"] = ""
    if requests:
        usage = _add(usage, NO_USAGE, requests)
    if row.questions or not _WAITS.isdisjoint(map(type, events)):
        waits = changes["questions"] = still_open(row.questions, events)
        asked = {(wait.id, wait.attempt) for wait in waits} if row.answers else ()
        changes["answers"] = tuple(each for each in row.answers if (each.id, each.attempt) in asked)
    if row.keeps:
        over = {maker_of(e) for e in events if isinstance(e, AgentEnded) or _is_final(e)}
        changes["keeps"] = {
            point: count for point, count in row.keeps.items() if point.split("\n")[0] not in over
        }
    if row.held_back:
        ended = [maker_of(event) for event in events if _is_final(event)]
        changes["held_back"] = tuple(
            held for held in row.held_back if not any(is_under(maker_of(held), e) for e in ended)
        )
    return row._replace(last_seq=seq, progress=progress, usage=usage, updated_at=now, **changes)


def _is_final(event: Event) -> TypeGuard[Outcome]:
    """Return whether an event can take the place of an outcome that was held back."""
    if isinstance(event, ToolReport):
        return event.status != "running"
    return isinstance(event, ToolResult) or (isinstance(event, AgentEnded) and bool(event.error))


def with_shared(row: RunRow, events: Sequence[Event], shared: Mapping[str, Any]) -> RunRow:
    """Return the row with the `app:` and `user:` keys as they now are.

    Other runs can change those keys at any time. The row keeps a copy, so that a call sees the
    same values on every attempt. A branch's copy is pinned when its model message is stored.
    """
    pinned = row.pinned
    for event in events:
        if event.branch and isinstance(event, ModelMessage) and event.host is None:
            pinned = {branch: keys for branch, keys in pinned.items() if branch != event.branch}
            pinned |= {event.branch: shared} if event.calls else {}
    if shared or row.shared or pinned is not row.pinned:
        return row._replace(shared=shared, pinned=pinned)
    return row


def in_order(rows: Iterable[RunRow]) -> list[RunRow]:
    """Return those of a session's runs whose events belong to it, in the order of their turns."""
    belonging = [row for row in rows if row.turn and row.status != "rolled_back"]
    return sorted(belonging, key=lambda row: row.turn)


def _add(total: Usage, more: Usage, requests: int) -> Usage:
    if more is not NO_USAGE:
        total += attrs.evolve(more, model_calls=0) if more.model_calls else more
    return attrs.evolve(total, model_calls=total.model_calls + requests) if requests else total
