"""The fold of one line of conversation: what a model sees, which calls are open, and the state."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from ._events import (
    AgentEnded,
    AgentStarted,
    Answer,
    Correction,
    Event,
    ModelMessage,
    Question,
    RunEnded,
    StateEvent,
    Summary,
    ToolReport,
    ToolResult,
    UserMessage,
    change_of,
)
from ._jobs import OUTCOMES_KEY, Jobs
from ._parts import ToolCall
from ._prefix import Prefix
from ._state import NO_ACTIONS, is_sessions_own

Seen: TypeAlias = UserMessage | ModelMessage | ToolResult | ToolReport | Correction | Summary

_MOST_VIEWS = 32


class Turn:
    """What the agent that now has a lane has done since it got it."""

    __slots__ = ("actions", "answer", "called", "corrections", "ended_by")

    def __init__(self) -> None:
        self.actions = NO_ACTIONS
        self.answer: ModelMessage | None = None
        self.called = False
        self.corrections = 0
        self.ended_by: ToolResult | ToolReport | None = None

    @property
    def cut_short(self) -> bool:
        return self.actions.ends_turn or self.actions.transfer is not None


class Lane:
    """One agent at a time speaks in a lane. A session has one, and each live branch another.

    The results of one model message are held back until all have come. They then join the
    messages and the state in call order, so the order in which they came leaves no trace.
    Reports and steering messages come at any time. They wait in an inbox, and take their place
    before the first model message that was asked for after them.
    """

    __slots__ = (
        "_calls",
        "_changers",
        "_deferred",
        "_inbox",
        "_messages",
        "_new",
        "_partial",
        "_places",
        "_results",
        "_steps",
        "_touched",
        "_views",
        "blocked",
        "jobs",
        "questions",
        "speaker",
        "state",
        "tokens",
        "turn",
    )

    def __init__(self) -> None:
        self._messages: list[Seen] = []
        self._inbox: tuple[UserMessage | ToolReport, ...] = ()
        self._calls: tuple[ToolCall, ...] = ()
        self._results: dict[str, ToolResult] = {}
        # Made when first needed, for `place_of` and `last_to_change`.
        self._places: dict[str, int] | None = None
        self._changers: dict[str, int] | None = None
        # Reports whose state changes wait for the open calls.
        self._deferred: tuple[ToolReport, ...] = ()
        self._partial: ModelMessage | None = None
        # By agent, the whole model messages since the last user message.
        self._steps: dict[str, int] = {}
        # In a branch: the messages and the keys that it has to give back.
        self._new: list[Seen] | None = None
        self._touched: dict[str, None] | None = None
        # For the latest branches: how many of the messages were sifted, and those that it may see.
        self._views: dict[str, tuple[int, list[Seen]]] | None = None
        self.jobs = Jobs()
        self.turn = Turn()
        # The author of the latest model message, and so of the unfinished calls.
        self.speaker = ""
        # The size of the conversation, as that message's usage gave it.
        self.tokens: int | None = None
        # The session's own keys, as of the latest model message while any call of it is open.
        self.state: dict[str, Any] = {}
        # The latest question of each call, and the calls that cannot go on without an answer.
        self.questions: dict[str, Question] = {}
        self.blocked: set[str] = set()

    def add(self, event: Event) -> None:
        match event:
            case ToolResult():
                self._add_result(event)
            case ModelMessage(interrupted=True):
                self._partial = event
            case ModelMessage():
                self._add_message(event)
            case UserMessage(seq=1):
                self._push(event)
                self.jobs, self.turn, self._steps, self.questions = Jobs(), Turn(), {}, {}
                self._apply(event)
            case UserMessage():
                self._inbox += (event,)
            case ToolReport():
                self._add_report(event)
            case Question():
                self.questions[event.call_id] = event
                self.blocked.add(event.under or event.call_id)
            case Answer():
                self.blocked.discard(self.questions[event.call_id].under or event.call_id)
            case Correction():
                self._push(event)
                self.turn.answer = None
                self.turn.corrections += 1
            case Summary():
                self._messages, self.tokens = [event, *self._messages[event.replaces :]], None
                self._views = None
            case AgentStarted():
                self.turn = Turn()
                self._apply(event)
            case AgentEnded():
                self._apply(event)
            case RunEnded(status="failed"):
                self.turn.corrections = 0
            case RunEnded(status="aborted" | "completed"):
                self.close()
                self._apply(event)

    @property
    def messages(self) -> Sequence[Seen]:
        return Prefix(self._messages, self._inbox)

    @property
    def settled(self) -> Sequence[Seen]:
        """The messages whose place is fixed."""
        return Prefix(self._messages, ())

    def step(self, agent: str) -> int:
        steered = self._inbox and any(isinstance(event, UserMessage) for event in self._inbox)
        return 0 if steered else self._steps.get(agent, 0)

    @property
    def answered(self) -> bool:
        """Whether the agent has had its last word."""
        if self._calls:
            return False
        return self.turn.cut_short or (self.turn.answer is not None and not self._inbox)

    @property
    def open_count(self) -> int:
        return len(self._calls) - len(self._results)

    @property
    def busy(self) -> bool:
        """Whether a call is open that needs no answer."""
        waiting = len(self.blocked - self.jobs.live.keys()) if self.blocked else 0
        return len(self._calls) - len(self._results) > waiting

    @property
    def unfinished_calls(self) -> list[ToolCall]:
        """The background calls that have not ended, then the calls that have no result."""
        calls = [job.call for job in self.jobs.live.values()]
        return calls + [call for call in self._calls if call.id not in self._results]

    def apply_latest(self, state: dict[str, Any]) -> None:
        """Make in `state` this branch's changes, and those that are held back."""
        for key in self._touched or ():
            if key in self.state:
                state[key] = self.state[key]
            else:
                state.pop(key, None)
        for event in self._held_back():
            change_of(event).only(is_sessions_own).apply_to(state)
            self.jobs.note_in_state(event, state)

    def place_of(self, call_id: str) -> int:
        """Return where an open call stands in its message."""
        if self._places is None:
            self._places = {call.id: place for place, call in enumerate(self._calls)}
        return self._places.get(call_id, -1)

    def last_to_change(self, key: str) -> int:
        """Return the place of the last call whose held-back result changes `key`, or -1."""
        return self._changers.get(key, -1) if self._changers else -1

    # Branches.

    def fork(self, branch: str) -> "Lane":
        """Return the lane of a branch, without what its siblings have said before."""
        self._empty_inbox()
        siblings, lane = branch[: branch.rindex("/") + 1], Lane()
        views = self._views = self._views or {}
        sifted, seen = views.pop(branch, (0, []))
        seen += [
            event
            for event in self._messages[sifted:]
            if not event.branch.startswith(siblings) or f"{event.branch}/".startswith(f"{branch}/")
        ]
        views[branch], lane._messages = (len(self._messages), seen), seen.copy()
        if len(views) > _MOST_VIEWS:
            del views[next(iter(views))]
        lane._steps, lane.state, lane.tokens = dict(self._steps), dict(self.state), self.tokens
        lane._new, lane._touched = [], {}
        return lane

    def join(self, lane: "Lane") -> None:
        self._empty_inbox()
        lane.close()
        for event in lane._new or ():
            if not isinstance(event, UserMessage):  # Steering has come to this lane too.
                self._push(event)
        lane.apply_latest(self.state)
        if self._touched is not None:
            self._touched.update(lane._touched or {})
        for agent, count in lane._steps.items():
            self._steps[agent] = max(count, self._steps.get(agent, 0))

    def close(self) -> None:
        if self._partial is not None:
            self._show(self._partial)
        self._partial = None
        self._empty_inbox()

    def _add_message(self, message: ModelMessage) -> None:
        self._show(message)
        self._apply(message)
        self._calls, self._partial, self.speaker = message.calls, None, message.author
        self._places = None
        for call in self._calls:
            if call.kind != "plain":
                self.jobs.add_call(call, self.state)
        self._steps[message.author] = self._steps.get(message.author, 0) + 1
        self.turn.answer = None if self._calls else message
        self.turn.called |= bool(self._calls)
        if message.usage.input_tokens is not None:
            self.tokens = message.usage.input_tokens + (message.usage.output_tokens or 0)

    def _add_result(self, result: ToolResult) -> None:
        self._results[result.call_id] = result
        self.blocked.discard(result.call_id)
        if len(self._results) < len(self._calls):
            for key in (*result.state_delta, *result.removed_keys):
                self._changers = self._changers or {}
                self._changers[key] = max(self.last_to_change(key), self.place_of(result.call_id))
            return
        for held in self._held_back():
            self._apply(held)
            if isinstance(held, ToolResult):
                self._push(held)
        self._calls, self._results, self._deferred = (), {}, ()
        self._places = self._changers = None

    def _add_report(self, report: ToolReport) -> None:
        self.blocked.discard(report.call_id)
        if self.jobs.add_report(report):
            self._inbox += (report,)
        if self._calls:
            self._deferred += (report,)
        else:
            self._apply(report)

    def _held_back(self) -> list[ToolResult | ToolReport]:
        results = self._results
        return [*(results[call.id] for call in self._calls if call.id in results), *self._deferred]

    def _push(self, event: Seen) -> None:
        self._messages.append(event)
        if self._new is not None:
            self._new.append(event)

    def _empty_inbox(self, through: float = float("inf")) -> None:
        while self._inbox and (self._inbox[0].seq or 0) <= through:
            if isinstance(self._inbox[0], UserMessage):
                self._steps = {}
            self._push(self._inbox[0])
            self._inbox = self._inbox[1:]

    def _show(self, message: ModelMessage) -> None:
        if self._inbox:
            self._empty_inbox(message.reply_to)
        self._push(message)

    def _apply(self, event: StateEvent) -> None:
        if event.state_delta or event.removed_keys:
            change = change_of(event).only(is_sessions_own)
            change.apply_to(self.state)
            if self._touched is not None:
                self._touched.update(dict.fromkeys((*change.delta, *change.removed)))
        if self.jobs.note_in_state(event, self.state) and self._touched is not None:
            self._touched[OUTCOMES_KEY] = None
        if event.actions is not NO_ACTIONS:
            self.turn.actions = self.turn.actions._then(event.actions)
            if event.actions.ends_turn and isinstance(event, ToolResult | ToolReport):
                self.turn.ended_by = event
        if self.jobs.live and self.turn.cut_short:
            self.jobs.halt_all()
