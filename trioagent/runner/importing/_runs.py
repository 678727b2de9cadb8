"""From a conversation that took place elsewhere to finished runs, with no I/O.

A new run must be able to follow an import, so the events are passed through the same fold as
live ones, and whatever does not fit is refused before anything is stored. No imported run can be
resumed: one that was unfinished is sealed and stored as aborted.
"""

import copy
import hashlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from ...records._calls import CallRow, seal
from ...records._events import (
    AgentEnded,
    AgentStarted,
    Event,
    ModelMessage,
    Note,
    RunEnded,
    Session,
    StateEvent,
    Summary,
    ToolResult,
    UserMessage,
    is_top_level,
    is_under,
)
from ...records._history import ROOT_PATH, History
from ...records._lifecycle import RESUMABLE
from ...records._makers import is_within
from ...records._rows import RunRow, SessionKey, with_events
from ...records._state import Change, is_sessions_own, is_shared
from ...records._values import dumps, to_name
from ...stopping._reasons import Abort
from ...tools._context import to_imported_change
from ...transactions._sessions import ImportedSession, as_one_session
from ._events import checked_event
from ._receipts import ImportedCalls

_UNFINISHED = Abort("it was unfinished when it was imported")
_NO_MESSAGE = Abort("it only holds the state of an imported session")


def to_imported(session: Session, now: float) -> ImportedSession:
    """Raise `TypeError` or `ValueError`, which names the event, unless a run can follow."""
    if not isinstance(session, Session):
        raise TypeError(f"import_session takes a Session, not {type(session).__name__}")
    names = session.app, session.user, session.id
    key = SessionKey(*map(to_name, names, ("app", "user", "a session's id")))
    state = to_imported_change(session.state, "state")
    own = state.only(is_sessions_own)
    events = [_at(index, checked_event, event) for index, event in enumerate(session.events)]
    if own and not events:  # State is kept in events.
        run_id = "run_" + hashlib.sha256(dumps(key).encode()).hexdigest()[:20]
        events = [RunEnded(run_id=run_id, author=key.app, status="aborted", reason=_NO_MESSAGE)]

    history, call_ids, index = History(), set[str](), itertools.count()
    events = _with_first_state(events, own)
    groups = [list(group) for _, group in itertools.groupby(events, lambda event: event.run_id)]
    if len({group[0].run_id for group in groups}) < len(groups):
        raise ValueError("the events of a run are apart: put each run's events together")
    runs = []
    for turn, group in enumerate(groups, 1):
        began = now if group[0].timestamp is None else group[0].timestamp
        row = RunRow(group[0].run_id, *key, _agent_of(group) or key.app, began, began, turn=turn)
        run = _ImportedRun(row, history, ImportedCalls(call_ids))
        for event in group:
            _at(next(index), run.take, event)
        run.end(own if turn == len(groups) else None)
        runs.append((run.row, run.events, list(run.calls.rows.values())))
        now = run.row.updated_at
    return ImportedSession(key, as_one_session(runs), state.only(is_shared).delta)


def _at(index: int, function: Callable[[Event], Any], event: Event) -> Any:
    """Return `function(event)`, with the event's index in any error."""
    try:
        return function(event)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"events[{index}] cannot be imported: {error}") from None


def _agent_of(events: list[Event]) -> str | None:
    ends = [event for event in events if isinstance(event, RunEnded)]
    return next((e.author for e in ends or events if not isinstance(e, UserMessage)), None)


def _with_first_state(events: list[Event], own: Change) -> list[Event]:
    """Add to the first event the keys that no event sets, so that they survive any rollback."""
    if not (events and isinstance(first := events[0], StateEvent)):
        return events
    changed = {key for e in events if isinstance(e, StateEvent) for key in e.state_delta}
    delta = {**own.only(lambda key: key not in changed).delta, **first.state_delta}
    return [attrs.evolve(first, state_delta=delta), *events[1:]]


class _ImportedRun:
    """One run as it is put together."""

    def __init__(self, row: RunRow, history: History, calls: ImportedCalls) -> None:
        self.row = row
        self.events: list[Event] = []
        self.calls = calls
        self._history = history
        self._ending: RunEnded | None = None
        # The latest event of each step, by path.
        self._steps: dict[str, AgentStarted | AgentEnded] = {}
        # The new `seq` of each event that came with one.
        self._seqs: dict[int, int] = {}

    def take(self, event: Event) -> None:
        """Add the next event. Calls that it shows will never get a result are sealed first."""
        if self._ending is not None:
            raise ValueError("it follows the end of its run")
        if isinstance(event, RunEnded) and event.status not in RESUMABLE:
            if event.status not in ("completed", "aborted"):
                raise ValueError(f"no run of a session ends as {event.status!r}")
            self._ending = event
            return
        if isinstance(event, ModelMessage | Summary | AgentEnded) and event.host is None:
            self._seal(lambda call: call.phase == "open" and _in_line(call.branch, event.branch))
        if isinstance(event, Summary):
            self._check_summary(event)
        elif isinstance(event, AgentStarted | AgentEnded):
            # A step that has transferred ends once more, if the next one fails in its place.
            has_failed = isinstance(event, AgentEnded) and event.error is not None
            if (
                isinstance(self._steps.get(event.path), (AgentEnded, type(event)))
                and not has_failed
            ):
                raise ValueError(f"the step {event.path} is taken a second time")
            if has_failed:  # It ends the steps under it too.
                self._steps = {k: v for k, v in self._steps.items() if not is_under(k, event.path)}
            self._steps[event.path] = event
        if isinstance(event, ModelMessage):
            reply_to = self._seqs.get(event.reply_to, self.row.last_seq)
            self._add(attrs.evolve(event, reply_to=reply_to))
        else:
            self._add(event)
        if event.seq is not None:
            self._seqs[event.seq] = self.row.last_seq

    def end(self, state: Change | None) -> None:
        """Add the run's `RunEnded`.

        With `state`, that event changes the session's own keys to exactly those of `state`.
        """
        row = self.row
        ending = self._ending or RunEnded(run_id=row.id, author=row.agent, status="completed")
        if ending.status == "completed" and self._is_finished():
            ending = attrs.evolve(ending, reason=None)
            for path, step in self._steps.items():
                if isinstance(step, AgentStarted) and path != ROOT_PATH:
                    self._add(
                        AgentEnded(run_id=row.id, author=step.author, path=path, text=row.text)
                    )
        else:
            reason = ending.reason if type(ending.reason) is Abort else _UNFINISHED
            ending = attrs.evolve(ending, status="aborted", reason=reason)
            self._seal(lambda call: call.phase == "open")
            self._seal(lambda call: True)
        if state is not None:
            change = _needed(self._history.latest_state(), ending, state)
            ending = attrs.evolve(ending, **change.as_fields())
        self._add(ending)
        self.row = self.row._replace(status=ending.status, reason=ending.reason)

    def _is_finished(self) -> bool:
        """Return whether the events end as those of a run that got its answer."""
        if self.calls.unfinished or len(self._history.conversations) > 1:
            return False
        markers = ModelMessage | AgentStarted | AgentEnded | RunEnded
        match next((event for event in reversed(self.events) if isinstance(event, markers)), None):
            case AgentEnded(path=path):
                return is_top_level(path) and self._ending is not None
            case ModelMessage(interrupted=False):
                return self._ending is not None or self._history.main.answered
        return False

    def _add(self, event: Event) -> None:
        self.calls.add(event)
        when = self.row.updated_at if event.timestamp is None else event.timestamp
        is_reply = isinstance(event, ModelMessage) and event.host is None
        requests = int(is_reply or (isinstance(event, Note) and event.usage is not None))
        event = copy.copy(event)  # The caller's own must keep its number.
        row = with_events(self.row, [event], when, requests=requests)
        self.row = row._replace(updated_at=max(when, self.row.updated_at))
        try:
            self._history.add(event)
        except (LookupError, TypeError, ValueError):
            raise ValueError("it names a branch, step or question that is not there") from None
        self.events.append(event)

    def _seal(self, wanted: Callable[[CallRow], bool]) -> None:
        for call in list(filter(wanted, self.calls.unfinished.values())):
            self._add(seal(self.row.id, call))

    def _check_summary(self, summary: Summary) -> None:
        conversation = self._history.conversations.get(summary.branch)
        shown, cut = conversation.placed if conversation else (), summary.replaces
        if not 0 < cut <= len(shown):
            raise ValueError(f"it replaces {cut} messages, and there are {len(shown)}")
        if cut < len(shown) and isinstance(shown[cut], ToolResult):
            raise ValueError("it parts a call from its result")


def _in_line(one: str, other: str) -> bool:
    """Whether two branches are the same, or one is under the other."""
    return is_within(one, other) or is_within(other, one)


def _needed(now: Mapping[str, Any], ending: RunEnded, state: Change) -> Change:
    """Return the change that the ending must make to turn the keys in `now` into `state`."""
    differ = state.only(lambda key: key not in now or dumps(now[key]) != dumps(state.delta[key]))
    gone = tuple(key for key in now if key not in state.delta)
    return Change({**Change(ending.state_delta).only(is_shared).delta, **differ.delta}, gone)
