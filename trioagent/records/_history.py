"""The fold of a session's events: its conversations, and how far its latest run has got.

The engine takes every decision from a `History`, and a `History` depends on nothing but the stored
events. That is why a fresh run and a resumed one are the same code.

A step is one agent's part in a run. Its path is "0" for the root, with ".N" added for the Nth step
under another, and "+N" for the Nth transfer. So the same code finds the same steps on a resume.
Paths and the names of branches are stored, and must keep their spelling.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ._conversation import Conversation
from ._events import (
    AgentEnded,
    AgentStarted,
    Event,
    ModelMessage,
    Note,
    Question,
    Resting,
    RunEnded,
    Seen,
    Sleep,
    StateEvent,
    ToolResult,
    UserMessage,
    Withdrawn,
    change_of,
    is_top_level,
    is_under,
)
from ._guests import Guests
from ._questions import Questions
from ._state import Change, is_shared

ROOT_PATH = "0"


class StoredStep(NamedTuple):
    """What the events say about one step. A run of one plain agent stores no start."""

    author: str
    started: AgentStarted | None = None
    ended: AgentEnded | None = None
    # For a step of a `Workflow`: the session's own keys that its code chose the step by.
    state_before: Mapping[str, Any] = {}
    messages_before: Sequence[Seen] = ()


def branch_of(outer: str, parallel: str, agent: str) -> str:
    """Return the name of the branch in which a `Parallel` runs one of its agents."""
    names = (name.replace("%", "%25").replace("/", "%2F") for name in (parallel, agent))
    return "/".join([outer, *names])


def outer_branch(branch: str) -> str:
    """Return the name of the branch that `branch` was forked from."""
    return branch.rsplit("/", 2)[0]


class History:
    """A session's events, folded once and then kept up at a cost that does not grow.

    A branch begins with a copy of the conversation around it. Branches go back into that
    conversation in the order in which they are listed, so the order in which they ran leaves no
    trace.
    """

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.main = Conversation()
        # By the name of their branch.
        self.conversations = {"": self.main}
        # The agent that the conversation was last transferred to.
        self.current_agent: str | None = None
        # For each live branch, its position in the list of its `Parallel`.
        self._positions: dict[str, int] = {}
        self._begin_run()
        for event in events:
            self.add(event)

    def _begin_run(self) -> None:
        """Reset what is known of the latest run alone."""
        self.steps: dict[str, StoredStep] = {}
        self.questions = Questions()
        self._guests: Guests | None = None
        # The count that `max_model_calls` limits: the whole replies of models.
        self.model_calls = 0
        # The messages that hooks and workflows have given in a model's place.
        self.other_replies = 0

    @property
    def guests(self) -> Guests:
        """What the latest run's guests have stored. It is made on first use, as most have none."""
        if self._guests is None:
            self._guests = Guests()
        return self._guests

    @property
    def has_notes(self) -> bool:
        """Whether a guest of the latest run has stored a note."""
        return self._guests is not None and bool(self._guests.notes)

    @property
    def has_replies(self) -> bool:
        """Whether the latest run has got as far as a first reply, from a model or not."""
        return bool(self.model_calls or self.other_replies)

    @property
    def has_calls_to_finish(self) -> bool:
        """Whether any branch has an open call that does not wait for an answer."""
        return any(
            each.is_open(call.id) and call.id not in self.questions.waiting
            for each in self.conversations.values()
            for call in each.unfinished_calls
        )

    def add(self, event: Event) -> None:
        """Take in the next stored event."""
        if self.questions.open or isinstance(event, (Question, Sleep, Withdrawn, Resting)):
            self.questions.add(event)
        if event.branch and (host := event.host) is not None:
            self._add_inner(host, event)
            return
        match event:
            case ToolResult():
                pass  # It is the commonest event, and need not be tried against the rest.
            case ModelMessage():
                if not event.interrupted:
                    self.model_calls += event.asked_at is not None
                    self.other_replies += event.asked_at is None
                if self._positions:
                    self._join_into(event.branch)
            case UserMessage(seq=1):
                self._begin_run()
            case UserMessage(branch="") | RunEnded(status="failed"):  # These concern every branch.
                for branch in self._positions:
                    self.conversations[branch].add(event)
            case AgentStarted():
                self._start(event)
            case AgentEnded():
                step = self.steps.get(event.path) or StoredStep(event.author)
                self.steps[event.path] = step._replace(ended=event)
                self._join_into(event.branch)
                if event.error and any(is_under(host, event.path) for host in self.guests.notes):
                    results = self.guests.results.values()
                    ours = (each for each in results if is_under(each.host or "", event.path))
                    self.conversations[event.branch].notes += [*ours, event]
            case RunEnded(status="aborted"):
                self._join_into("")
                if self.has_notes:  # A guest has to learn how its calls have come out.
                    self.main.notes += [*self.guests.results.values(), event]
        self.conversations[event.branch].add(event)
        if isinstance(event, UserMessage) and event.author != "user" and self.steps:
            # A workflow stores its message right after the start of the step that it is for.
            path, messages = next(reversed(self.steps)), self.conversations[event.branch].messages
            self.steps[path] = self.steps[path]._replace(messages_before=messages)

    def _add_inner(self, host: str, event: Event) -> None:
        self.guests.add(host, event)
        self.model_calls += isinstance(event, Note) and event.usage is not None
        # The seals of an Abort, and late answers, may come after their branch has been joined.
        if conversation := self.conversations.get(outer_branch(event.branch)):
            conversation.add_inner(event, is_shown=host in self.steps)

    def latest_state(self, outer: str = "") -> dict[str, Any]:
        """Return the session's own keys, with the changes of open rounds and live branches."""
        state = dict(self.conversations[outer].state)
        for branch in self._with_all_under(outer):
            self.conversations[branch].apply_latest(state)
        return state

    # What a write has to do about the `app:` and `user:` keys.

    def shared_changes(self, events: Sequence[Event]) -> list[Change]:
        """Return the changes to the shared keys that go with storing `events` next.

        Other sessions see those keys, so a change to one is written at once, and cannot be held
        back until its round is over. The last call of a message must still win, whichever call ends
        first. So a result leaves out any key that a later call of its message has already changed.
        """
        changes = []
        # By branch and key, the position of the last call so far to change the key.
        last: dict[tuple[str, str], int] = {}
        for event in events:
            if not (isinstance(event, StateEvent) and (event.state_delta or event.removed_keys)):
                continue
            change = change_of(event).only(is_shared)
            if change and isinstance(event, ToolResult):
                change = self._not_overruled(event, change, last)
            if change and not isinstance(event, Question):  # A question's comes with its result.
                changes.append(change)
        return changes

    def needs_shared_refresh(self, events: Sequence[Event]) -> bool:
        """Return whether the code that runs after `events` must see the shared keys afresh.

        The keys are not read again in the middle of a round, because a call that is resumed has to
        see what it saw the first time.
        """
        results = inner = 0
        for event in events:
            if event.branch and event.host is not None:
                if isinstance(event, Note) and change_of(event).only(is_shared):
                    return True
                inner += 1
            elif event.branch or isinstance(event, ModelMessage):
                return True
            else:
                results += isinstance(event, ToolResult)
        round = self.main.round
        missing_results = len(round.calls) - len(round.results) if round else 0
        return len(events) > inner and results == missing_results

    def _not_overruled(
        self, result: ToolResult, change: Change, last: dict[tuple[str, str], int]
    ) -> Change:
        branch, round = result.branch, self.conversations[result.branch].round
        assert round is not None
        position = round.positions[result.call_id]
        for key in (*change.delta, *change.removed):
            stored = round.last_to_change.get(key, -1)
            last[branch, key] = max(position, last.get((branch, key), -1), stored)
        return change.only(lambda key: last[branch, key] == position)

    # Steps and branches.

    def _start(self, event: AgentStarted) -> None:
        if event.branch not in self.conversations:
            outer = self.conversations[outer_branch(event.branch)]
            self.conversations[event.branch] = outer.fork(event.branch)
            self._positions[event.branch] = int(event.path.rpartition(".")[2])
        conversation = self.conversations[event.branch]
        state = {} if event._shared is None else dict(conversation.state)
        self.steps[event.path] = StoredStep(event.author, event, None, state, conversation.messages)
        if is_top_level(event.path):
            self.current_agent = event.author

    def _directly_under(self, outer: str) -> list[str]:
        found = [branch for branch in self._positions if outer_branch(branch) == outer]
        return sorted(found, key=self._positions.__getitem__)

    def _with_all_under(self, outer: str) -> Iterator[str]:
        yield outer
        for branch in self._directly_under(outer):
            yield from self._with_all_under(branch)

    def _join_into(self, outer: str) -> None:
        for branch in self._directly_under(outer):
            self._join_into(branch)
            self.conversations[outer].join(self.conversations.pop(branch))
            del self._positions[branch]
