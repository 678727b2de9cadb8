"""The fold of one line of conversation: what its model is shown, its open calls, and its state.

A session has one conversation, and each live branch of a `Parallel` has another. One agent at a
time speaks in each. This is the only place in a live run that knows which calls are unfinished.

The fold must give the same result however the run's tasks were scheduled, or a resumed run would
differ from one that was never stopped. Two rules see to that.

- The results of one model message are held back until all have come. They then join the messages
  and the state in the order of the calls.
- Reports and steering messages can come at any time. They wait in an inbox, and take their place
  before the first model message that was asked for after they were stored.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import attrs

from ._background import OUTCOMES_KEY, BackgroundCalls
from ._events import (
    AgentEnded,
    AgentStarted,
    Correction,
    EffectNotice,
    Event,
    ModelMessage,
    Note,
    RunEnded,
    Seen,
    StateEvent,
    Summary,
    ToolReport,
    ToolResult,
    Trim,
    UserMessage,
    change_of,
    private_copy,
)
from ._makers import is_within
from ._parts import Reasoning, ToolCall
from ._stand_ins import Key, StandIn, StandIns, key_of, trimmed
from ._state import NO_ACTIONS, Actions, is_sessions_own

# How many branches keep their filtered messages for the next time that they are forked.
_MOST_BRANCH_VIEWS = 32


class Messages(Sequence[Seen]):
    """A conversation's messages at one moment, as a model, a hook or a tool is given them.

    Making one costs the same for any length, because the list behind it is only ever appended to.
    Each message is copied when it is first read, so whoever has this object can change its
    messages, and nobody else sees the change.
    """

    __slots__ = (
        "_copies",
        "_inbox",
        "_length",
        "_memo",
        "_note_count",
        "_notes",
        "_placed",
        "_stand_ins",
    )

    def __init__(
        self,
        placed: list[Seen],
        inbox: tuple[Seen, ...],
        notes: list[Event],
        stand_ins: Mapping[Key, StandIn] | None = None,
        memo: dict[Any, Any] | None = None,
    ) -> None:
        self._placed, self._length, self._inbox = placed, len(placed), inbox
        self._notes, self._note_count = notes, len(notes)
        self._stand_ins, self._memo = stand_ins, memo
        self._copies: dict[int, Seen] = {}

    def __len__(self) -> int:
        return self._length + len(self._inbox)

    @overload
    def __getitem__(self, index: int) -> Seen: ...
    @overload
    def __getitem__(self, index: slice) -> list[Seen]: ...
    def __getitem__(self, index: int | slice) -> Seen | list[Seen]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        if (index := range(len(self))[index]) not in self._copies:
            self._copies[index] = private_copy(self._uncopied(index))
        return self._copies[index]

    def _uncopied(self, index: int) -> Seen:
        beyond = index - self._length
        return self._shown(self._placed[index] if beyond < 0 else self._inbox[beyond])

    def _is_changed(self) -> bool:
        return not all(_is_same(copy, self._uncopied(i)) for i, copy in self._copies.items())

    def _shown(self, original: Seen) -> Seen:
        stand_in = self._stand_ins.get(key_of(original)) if self._stand_ins else None
        return original if stand_in is None else stand_in.message

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


def uncopied(messages: Sequence[Seen]) -> Iterable[Seen]:
    """Return the messages without copying them, for the clients that come with trioagent.

    Those read all the messages in each round, and change none. If a hook has changed its copy of a
    message, that copy is returned in the message's place.
    """
    if not isinstance(messages, Messages):
        return messages
    originals = [*messages._placed[: messages._length], *messages._inbox]
    shown = map(messages._shown, originals) if messages._stand_ins else originals
    return map(messages._copies.get, itertools.count(), shown) if messages._is_changed() else shown


def memo_of(messages: Sequence[Seen]) -> dict[Any, Any]:
    """Return where a model may keep its work on `uncopied(messages)` for the run's next request.

    Messages that the user's code has made or changed may change again, so theirs is not kept.
    """
    if not isinstance(messages, Messages) or messages._memo is None or messages._is_changed():
        return {}
    return messages._memo


def _is_same(copy: Any, original: Any) -> bool:
    """Return whether a `private_copy` is unchanged.

    A new copy shares every text and number with its original, so comparing identities is enough.
    """
    if copy is original:
        return True
    if isinstance(original, dict) and type(copy) is dict:
        return _is_same([*copy, *copy.values()], [*original, *original.values()])
    if isinstance(original, (list, tuple)) and type(copy) in (list, tuple):
        return len(copy) == len(original) and all(map(_is_same, copy, original))
    if isinstance(original, (Event, ToolCall, Reasoning)) and type(copy) is type(original):
        names = (field.name for field in original.__attrs_attrs__)
        return all(_is_same(getattr(copy, name), getattr(original, name)) for name in names)
    return False


def latest_first(messages: Messages) -> Iterable[Seen]:
    """Yield the messages from the newest back, uncopied. Only those that are read cost time."""
    placed = map(messages._placed.__getitem__, reversed(range(messages._length)))
    return map(messages._shown, itertools.chain(reversed(messages._inbox), placed))


def notes_of(messages: Sequence[Seen]) -> list[Event]:
    """Return the guests' notes that go with some messages, unless a hook has replaced those."""
    return messages._notes[: messages._note_count] if isinstance(messages, Messages) else []


def _has_a_hooks_change(end: AgentEnded) -> bool:
    """Return whether an agent's step has set more in the state than its answer.

    An answer that is stored under an `output_key` does not count. If it did, `Conversation.notes`
    would grow by an event in each turn of a plain agent.
    """
    values = [*end.state_delta.values()]
    return bool(values) and end.author != "user" and values not in ([end.text], [end.output])


@attrs.define(eq=False)
class StepProgress:
    """What the agent that is speaking has done since its step began."""

    actions: Actions = NO_ACTIONS
    # Its latest message, unless that makes a call or a `Correction` has rejected it.
    answer: ModelMessage | None = None
    has_called: bool = False
    corrections: int = 0
    # Whether its model has given an empty reply since its latest message, and was asked again.
    has_had_empty_reply: bool = False
    # The outcome of the call that ended the step with `end_turn`, if one did.
    ended_by: ToolResult | ToolReport | None = None

    @property
    def cut_short(self) -> bool:
        """Whether the user's code has said that the model is to be asked no more."""
        return self.actions.ends_turn or self.actions.transfer is not None


class OpenRound:
    """The calls of one model message, for as long as any of them has no result."""

    __slots__ = ("calls", "last_to_change", "positions", "reports", "results")

    def __init__(self, calls: tuple[ToolCall, ...]) -> None:
        self.calls = calls
        self.positions = {call.id: position for position, call in enumerate(calls)}
        self.results: dict[str, ToolResult] = {}
        # The reports that have come meanwhile. Their state changes wait for the results.
        self.reports: list[ToolReport] = []
        # For each key, the position of the last call whose result changes it.
        self.last_to_change: dict[str, int] = {}

    def held_back(self) -> list[ToolResult | ToolReport]:
        """Return what has come so far, in the order in which it is to take effect."""
        results = self.results
        return [*[results[call.id] for call in self.calls if call.id in results], *self.reports]


@attrs.define(eq=False, repr=False)
class Conversation:
    """One line of conversation, kept up by `add` as events are stored."""

    # The messages whose place is fixed. Only this class changes the list.
    placed: list[Seen] = attrs.Factory(list)
    # The earlier events that guests need besides the messages. These are the guests' own notes of
    # history, and each start or end of a step that has changed the state or noted an artifact. For
    # an aborted run or a failed step, they also include the results of its inner calls, and its
    # end. Like `placed`, the list is only ever appended to or replaced.
    notes: list[Event] = attrs.Factory(list)
    # The session's own keys. While a round is open, they are as of its model message.
    state: dict[str, Any] = attrs.Factory(dict)
    round: OpenRound | None = None
    background: BackgroundCalls = attrs.Factory(BackgroundCalls)
    progress: StepProgress = attrs.Factory(StepProgress)
    # The author of the latest model message, and so of the unfinished calls.
    speaker: str = ""
    # The size of the conversation, as that message's usage gave it.
    tokens: int | None = None
    stand_ins: StandIns = attrs.Factory(StandIns)

    _inbox: tuple[UserMessage | ToolReport, ...] = ()
    # A reply that was cut off. It is shown only if the run ends before the model is asked again.
    _partial: ModelMessage | None = None
    # For each agent, how many whole messages it has given since the user's last.
    _replies: dict[str, int] = attrs.Factory(dict)
    # In a branch: the messages that it has added and the keys that it has changed, for `join`.
    _added: list[Seen] | None = None
    _notes_at_fork: int = 0
    _changed_keys: dict[str, None] = attrs.Factory(dict)
    # For the latest branches: how many messages were looked at, and those that the branch may see.
    _branch_views: dict[str, tuple[int, list[Seen]]] = attrs.Factory(dict)
    # The messages as models have encoded them, kept for their next requests in this run.
    _memo: dict[Any, Any] = attrs.Factory(dict)

    def add(self, event: Event) -> None:
        """Take in the next stored event of this conversation."""
        match event:
            case ToolResult():
                self._add_result(event)
            case ModelMessage(interrupted=True):
                if event.parts or event._trim:
                    self._partial = event
                self.progress.has_had_empty_reply |= event.finish == "stop"
            case ModelMessage():
                self._add_message(event)
            case UserMessage(seq=1):  # A new run begins.
                self._append(event)
                self.background, self.progress = BackgroundCalls(), StepProgress()
                self._replies = {}
                self._apply(event)
            case UserMessage():
                self._inbox += (event,)
            case ToolReport():
                self._add_report(event)
            case Correction():
                self._append(event)
                self.progress.answer = None
                self.progress.corrections += 1
                if self.progress.ended_by is None:  # A hook's `end_turn` goes with its answer.
                    self.progress.actions = attrs.evolve(self.progress.actions, ends_turn=False)
            case EffectNotice(of_earlier_runs=True):  # It is stored before the model is asked.
                self.placed = [*self.placed[:-1], event, *self.placed[-1:]]
            case EffectNotice():
                self._append(event)
            case Summary():
                self.placed = [event, *self.placed[event.replaces :]]
                self.tokens, self._branch_views = None, {}
                if self._added is None:
                    self.stand_ins.keep_only([*self.placed, *self._inbox])
                    runs = {each.run_id for each in self.placed}
                    self.notes = [note for note in self.notes if note.run_id in runs]
            case AgentStarted():
                self.progress = StepProgress()
                self._apply(event)
                if event.state_delta or event.actions.artifacts:
                    self.notes.append(event)
            case AgentEnded():
                self._apply(event)
                if event.actions.artifacts or _has_a_hooks_change(event):
                    self.notes.append(event)
            case RunEnded():
                self._memo.clear()
                if event.status == "failed":
                    self.progress.corrections = 0  # A resume has all of its tries again.
                elif event.status in ("aborted", "completed"):
                    self._close()
                    self._apply(event)

    def add_inner(self, event: Event, *, is_shown: bool) -> None:
        """Take in an event of a guest.

        `is_shown` is true if its host is a step. Other agents then see what the guest says.
        """
        if isinstance(event, Note):
            self._change_state(event)
            if event.is_history and is_shown:
                self.notes.append(event)
        elif is_shown and (
            isinstance(event, UserMessage)
            or (isinstance(event, ModelMessage) and not (event.calls or event.interrupted))
        ):
            self._empty_inbox()
            self._append(event)

    # What the engine asks.

    @property
    def messages(self) -> Messages:
        """The messages so far, each of them whole."""
        return Messages(self.placed, self._inbox, self.notes)

    def shown_to(self, agent: str, trim: Trim | None = None) -> Messages:
        """Return what an agent's model is shown if it is asked now, with `trim` if one is given."""
        stand_ins = self.stand_ins.of(agent) if self.stand_ins.by_agent else None
        if trim is not None:
            stand_ins = trimmed(stand_ins or {}, [*self.placed, *self._inbox], trim)
        return Messages(self.placed, self._inbox, self.notes, stand_ins, self._memo)

    def replies_of(self, agent: str) -> int:
        """Return how many whole messages an agent has given since the user's last."""
        steered = self._inbox and any(isinstance(event, UserMessage) for event in self._inbox)
        return 0 if steered else self._replies.get(agent, 0)

    @property
    def answered(self) -> bool:
        """Whether the agent has had its last word, so that its model is not to be asked again."""
        if self.round is not None:
            return False
        return self.progress.cut_short or (self.progress.answer is not None and not self._inbox)

    @property
    def is_settled(self) -> bool:
        """Whether every message has its place, and every state change has taken effect."""
        return self.round is None and self._partial is None and not self._inbox

    def is_open(self, call_id: str) -> bool:
        """Return whether a call of the latest model message has no result."""
        round = self.round
        return round is not None and call_id in round.positions and call_id not in round.results

    @property
    def unfinished_calls(self) -> list[ToolCall]:
        """The background calls that have not ended, and then the calls that have no result."""
        calls = [each.call for each in self.background.live.values()]
        if (round := self.round) is not None:
            calls += [call for call in round.calls if call.id not in round.results]
        return calls

    def apply_latest(self, state: dict[str, Any]) -> None:
        """Apply to `state` the changes of this branch, and those that its open round holds back."""
        for key in self._changed_keys:
            if key in self.state:
                state[key] = self.state[key]
            else:
                state.pop(key, None)
        for event in self.round.held_back() if self.round else ():
            change_of(event).only(is_sessions_own).apply_to(state)
            self.background.note_in_state(event, state)

    # Branches.

    def fork(self, branch: str) -> "Conversation":
        """Return the conversation of a new branch, without what its siblings have said before.

        A `Parallel` in a `Loop` forks the same branches again and again, so only the messages
        that are new since the last time are looked at.
        """
        self._empty_inbox()
        siblings, views = branch[: branch.rindex("/") + 1], self._branch_views
        looked_at, seen = views.pop(branch, (0, []))

        def is_seen(event: Event) -> bool:
            return not event.branch.startswith(siblings) or is_within(event.branch, branch)

        seen += filter(is_seen, self.placed[looked_at:])
        notes = list(filter(is_seen, self.notes))
        views[branch] = len(self.placed), seen
        if len(views) > _MOST_BRANCH_VIEWS:
            del views[next(iter(views))]
        return Conversation(
            seen.copy(),
            notes,
            dict(self.state),
            tokens=self.tokens,
            stand_ins=self.stand_ins.copy(),
            replies=dict(self._replies),
            added=[],
            notes_at_fork=len(notes),
        )

    def join(self, branch: "Conversation") -> None:
        """Take in the messages and the state changes of a branch that has ended."""
        self._empty_inbox()
        branch._close()
        branch._memo.clear()
        for event in branch._added or ():
            # A steering message has no branch, and has come here too.
            if event.branch or not isinstance(event, UserMessage):
                self._append(event)
        self.notes += branch.notes[branch._notes_at_fork :]
        self.stand_ins.join(branch.stand_ins)
        branch.apply_latest(self.state)
        self._note_changed(branch._changed_keys)
        for agent, count in branch._replies.items():
            self._replies[agent] = max(count, self._replies.get(agent, 0))

    # The moves of the fold.

    def _add_message(self, message: ModelMessage) -> None:
        self._show(message)
        self._apply(message)
        calls = message.calls
        self.round = OpenRound(calls) if calls else None
        self._partial, self.speaker = None, message.author
        for call in calls:
            if call.kind != "plain":
                self.background.add_call(call, self.state)
        self._replies[message.author] = self._replies.get(message.author, 0) + 1
        self.progress.answer = None if calls else message
        self.progress.has_called |= bool(calls)
        self.progress.has_had_empty_reply = False
        if message.usage.input_tokens is not None:
            self.tokens = message.usage.tokens

    def _add_result(self, result: ToolResult) -> None:
        if (round := self.round) is None:
            raise ValueError(f"the result of {result.call_id} follows no call")
        round.results[result.call_id] = result
        if result._max_chars:
            self.stand_ins.cap(result)
        if len(round.results) < len(round.calls):
            position, last = round.positions[result.call_id], round.last_to_change
            for key in (*result.state_delta, *result.removed_keys):
                last[key] = max(position, last.get(key, -1))
            return
        for held in round.held_back():
            self._apply(held)
            if isinstance(held, ToolResult):
                self._append(held)
        self.round = None

    def _add_report(self, report: ToolReport) -> None:
        if self.background.add_report(report):
            self._inbox += (report,)
            if report._max_chars:
                self.stand_ins.cap(report)
        if self.round is not None:
            self.round.reports.append(report)
        else:
            self._apply(report)

    def _close(self) -> None:
        """Place the cut-off reply and the inbox, because the model will give no further message."""
        if self._partial is not None:
            self._show(self._partial)
        self._partial = None
        self._empty_inbox()

    def _show(self, message: ModelMessage) -> None:
        """Append a model's message, after those messages of the inbox that it had seen."""
        if self._inbox:
            self._empty_inbox(through=message.reply_to)
        if message._trim is not None:
            self.stand_ins.trim(message.author, self.placed, message._trim)
        if message.parts or not message.interrupted:
            self._append(message)

    def _empty_inbox(self, through: float = math.inf) -> None:
        while self._inbox and (self._inbox[0].seq or 0) <= through:
            if isinstance(self._inbox[0], UserMessage):
                self._replies = {}
            self._append(self._inbox[0])
            self._inbox = self._inbox[1:]

    def _append(self, event: Seen) -> None:
        self.placed.append(event)
        if self._added is not None:
            self._added.append(event)

    def _note_changed(self, keys: Iterable[str]) -> None:
        if self._added is not None:
            self._changed_keys.update(dict.fromkeys(keys))

    def _change_state(self, event: StateEvent) -> None:
        change = change_of(event).only(is_sessions_own)
        change.apply_to(self.state)
        self._note_changed((*change.delta, *change.removed))

    def _apply(self, event: StateEvent) -> None:
        """Let an event's state change and its actions take effect."""
        if event.state_delta or event.removed_keys:
            self._change_state(event)
        background, progress = self.background, self.progress
        if background.stop_requests and background.note_in_state(event, self.state):
            self._note_changed([OUTCOMES_KEY])
        if event.actions is not NO_ACTIONS:
            progress.actions = progress.actions._then(event.actions)
            if event.actions.ends_turn and isinstance(event, ToolResult | ToolReport):
                progress.ended_by = event
        if background.live and progress.cut_short:
            background.halt_all()
