"""The fold of a session's events: its lanes, and how far the latest run's steps have got.

A step is one turn of one agent. Its `path` is "0" for the root, with ".N" added for the Nth step
under another, and "+N" for the Nth transfer. So the same code finds the same steps on a resume.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ._events import (
    AgentEnded,
    AgentStarted,
    Answer,
    Event,
    ModelMessage,
    Question,
    RunEnded,
    StateEvent,
    ToolResult,
    UserMessage,
    change_of,
)
from ._lane import Lane, Seen
from ._state import Change, is_shared

ROOT_PATH = "0"


class Step(NamedTuple):
    author: str
    started: AgentStarted | None = None
    ended: AgentEnded | None = None
    # For a step of a `Workflow`: the session's own keys that its code chose the step by.
    state_before: Mapping[str, Any] = {}
    messages_before: Sequence[Seen] = ()


def branch_of(outer: str, parallel: str, agent: str) -> str:
    names = (name.replace("%", "%25").replace("/", "%2F") for name in (parallel, agent))
    return "/".join([outer, *names])


class History:
    """Folded once, then kept up as events are stored, at a cost that does not grow.

    A branch begins with a copy of its outer lane. Branches go back into that lane in the order
    in which they are listed, so the order in which they ran leaves no trace.
    """

    __slots__ = ("_places", "answers", "confirmed", "holder", "lanes", "main", "replies", "steps")

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.main = Lane()
        self.lanes = {"": self.main}
        self._places: dict[str, int] = {}
        # The agent that the conversation was last transferred to.
        self.holder: str | None = None
        # Of the latest run: whole model messages, steps by path, and answers by call.
        self.replies = 0
        self.steps: dict[str, Step] = {}
        self.answers: dict[str, Answer] = {}
        self.confirmed: set[str] = set()
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        match event:
            case ToolResult():
                pass
            case ModelMessage():
                self.replies += not event.interrupted
                if self._places:
                    self._join_into(event.branch)
            case UserMessage(seq=1):
                self.replies, self.steps, self.answers, self.confirmed = 0, {}, {}, set()
            case UserMessage() | RunEnded(status="failed"):
                for branch in self._places:
                    self.lanes[branch].add(event)
            case Question():
                self.answers.pop(event.call_id, None)
            case Answer():
                self.answers[event.call_id] = event
                asked = self.lanes[event.branch].questions[event.call_id]
                if asked.kind == "confirm" and event.value:
                    self.confirmed.add(event.call_id)
            case AgentStarted():
                self._start(event)
            case AgentEnded():
                step = self.steps.get(event.path) or Step(event.author)
                self.steps[event.path] = step._replace(ended=event)
                self._join_into(event.branch)
            case RunEnded(status="aborted"):
                self._join_into("")
        self.lanes[event.branch].add(event)

    def latest_state(self, outer: str = "") -> dict[str, Any]:
        """Return the session's own keys, with the changes of open rounds and live branches."""
        state = dict(self.lanes[outer].state)
        for branch in self._under(outer):
            self.lanes[branch].apply_latest(state)
        return state

    def shared_changes(self, events: Sequence[Event]) -> list[Change]:
        """Return what storing `events` next must write to the `app:` and `user:` keys."""
        changes = []
        # By branch and key, the place of the last call among `events` to change it.
        last: dict[tuple[str, str], int] = {}
        for event in events:
            if not (isinstance(event, StateEvent) and (event.state_delta or event.removed_keys)):
                continue
            change = change_of(event).only(is_shared)
            if change and isinstance(event, ToolResult):
                change = self._not_overruled(event, change, last)
            if change and not isinstance(event, Question):
                changes.append(change)
        return changes

    def moves_on(self, events: Sequence[Event]) -> bool:
        """Whether what follows `events` must see the shared keys as they then are."""
        results = 0
        for event in events:
            if event.branch or isinstance(event, ModelMessage):
                return True
            results += isinstance(event, ToolResult)
        return bool(events) and results == self.main.open_count

    def _not_overruled(
        self, result: ToolResult, change: Change, last: dict[tuple[str, str], int]
    ) -> Change:
        """Leave out the keys that a later call of the same message has changed already."""
        lane, branch = self.lanes[result.branch], result.branch
        place = lane.place_of(result.call_id)
        for key in (*change.delta, *change.removed):
            last[branch, key] = max(place, last.get((branch, key), -1), lane.last_to_change(key))
        return change.only(lambda key: last[branch, key] == place)

    def _start(self, event: AgentStarted) -> None:
        if event.branch not in self.lanes:
            self.lanes[event.branch] = self.lanes[outer_branch(event.branch)].fork(event.branch)
            self._places[event.branch] = int(event.path.rpartition(".")[2])
        lane = self.lanes[event.branch]
        state = {} if event._shared is None else dict(lane.state)
        self.steps[event.path] = Step(event.author, event, None, state, lane.messages)
        if "." not in event.path:
            self.holder = event.author

    def _inner(self, outer: str) -> list[str]:
        found = [branch for branch in self._places if outer_branch(branch) == outer]
        return sorted(found, key=self._places.__getitem__)

    def _under(self, outer: str) -> list[str]:
        return [outer, *(branch for inner in self._inner(outer) for branch in self._under(inner))]

    def _join_into(self, outer: str) -> None:
        for branch in self._inner(outer):
            self._join_into(branch)
            self.lanes[outer].join(self.lanes.pop(branch))
            del self._places[branch]


def outer_branch(branch: str) -> str:
    return branch.rsplit("/", 2)[0]
