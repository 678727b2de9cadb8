"""This module reads the events of one run as a turn of a conversation. It does no I/O.

A turn is a list of steps, and a step is a list of items. Only the last step ever changes: a new one
begins with a reply of the run's main branch, and only once all before it is settled. So parallel
branches share a step, and a client that can redraw one step can follow anything.

Text can be taken back. A reply is dropped if its owner died before storing it, or if the model is
asked for it again, as after a handover, a failure or a correction.

A nested run, or another framework's work inside a tool, shows as the call that it runs in, and by
the questions that it asks.
"""

import collections
import hashlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import attrs

from ... import (
    AgentEnded,
    Answer,
    ArgumentsDelta,
    Correction,
    Event,
    ModelMessage,
    Question,
    ReasoningDelta,
    RunEnded,
    Text,
    TextDelta,
    TimeUp,
    ToolReport,
    ToolResult,
    ToolUpdate,
    UserMessage,
    Withdrawn,
)
from .._records import FINAL


@attrs.define(eq=False)
class Call:
    """A call of a tool. It has only the text of its `arguments` until its reply is stored."""

    id: str
    name: str
    arguments: str = ""
    args: Mapping[str, Any] | None = None
    update: ToolUpdate | None = None
    result: ToolResult | None = None
    # Its latest question of any kind, and the latest that asks whether it may be made.
    asked: "Asked | None" = None
    confirmation: "Asked | None" = None


@attrs.define(eq=False)
class Reply:
    """What a model says. It is a draft until it has its `message`."""

    id: str
    author: str
    branch: str
    reasoning: str = ""
    text: str = ""
    calls: dict[str, Call] = attrs.Factory(dict)
    message: ModelMessage | None = None


@attrs.define(eq=False)
class Asked:
    """A question. `call` is the call that it is about, if the turn shows that one."""

    question: Question
    call: Call | None
    is_open: bool = True
    answer: Answer | None = None

    @property
    def key(self) -> str:
        return key_of(self.question)

    @property
    def is_for_result(self) -> bool:
        """Whether its answer becomes the result of a call that the turn shows."""
        return self.call is not None and self.question.kind == "result"

    @property
    def is_declined(self) -> bool:
        if self.answer is None:
            return False
        is_no = self.question.kind == "confirm" and not self.answer.value
        return is_no or self.answer.declined is not None


@attrs.frozen
class Dropped:
    """Something was taken out of the last step, which has to be drawn again."""


# A `UserMessage` among the items is one that was sent to steer the live run.
Item: TypeAlias = Reply | Asked | ToolReport | UserMessage
Change: TypeAlias = Item | Call | Dropped


def key_of(question: Question) -> str:
    """Return what a client answers a question by.

    A question that is asked again keeps its id, and a client sends its old answers again. So the
    key has the attempt too, or a yes to other arguments would count.
    """
    return f"{question.id}~{question.attempt}" if question.attempt else question.id


def digest(text: str, length: int = 32) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]


_HELD: weakref.WeakValueDictionary[object, Event] = weakref.WeakValueDictionary()


def _one_copy(event: Event) -> Event:
    """Return the equal event that another reader holds, so that all streams share one copy."""
    if event.seq is None:
        return event
    held = _HELD.setdefault((event.run_id, event.seq, event.timestamp), event)
    return held if held == event else event


class Turn:
    """The fold of one run's events, deltas included."""

    def __init__(self, run_id: str, events: Iterable[Event] = ()) -> None:
        self.run_id = run_id
        self.seq = 0
        self.opening: UserMessage | None = None
        self.steps: list[list[Item]] = []
        self.questions: dict[str, Asked] = {}  # By key.
        self._calls: dict[str, Call] = {}
        self._open_calls: set[str] = set()
        self._open_questions: dict[str, Asked] = {}  # By id.
        self._replies: dict[str, list[Reply]] = collections.defaultdict(list)  # By branch.
        self._drafts: dict[str, Reply] = {}  # By branch.
        # Replies that were cut short. They stand unless a model is asked again.
        self._interrupted: dict[str, Reply] = {}
        self._has_rested = False
        for event in events:
            self.take(event)

    def items(self) -> Iterator[Item]:
        return (item for step in self.steps for item in step)

    def replies(self) -> list[Reply]:
        return [item for item in self.items() if isinstance(item, Reply)]

    def take(self, event: Event) -> list[Change]:
        """Take in the next event, and return what it has changed.

        A `Dropped` stands for all other changes, since the whole step is then drawn again.
        """
        self.seq = event.seq or self.seq
        changes = list(self._take(_one_copy(event)))
        return [Dropped()] if Dropped() in changes else changes

    def _take(self, event: Event) -> Iterator[Change]:
        match event:
            case Question():
                yield from self._ask(event)
            case Answer() | TimeUp() | Withdrawn():
                yield from self._close(event.id, event if isinstance(event, Answer) else None)
            case _ if event.host in self._calls:
                pass
            case UserMessage() if event.seq == 1:
                self.opening = event
            # A message with another author is what a workflow has told one of its steps.
            case UserMessage(author="user") | ToolReport():
                yield self._add(event)
            case TextDelta() | ReasoningDelta() | ArgumentsDelta():
                yield from self._begin_reply(event)
                yield self._add_delta(self._drafts[event.branch], event)
            case ModelMessage():
                yield from self._settle(event)
            case ToolUpdate() if event.call_id in self._open_calls:
                self._calls[event.call_id].update = event
                yield self._calls[event.call_id]
            case ToolResult() if event.call_id in self._open_calls:
                yield from self._end_call(event)
            case Correction():
                for reply in self._replies[event.branch][-1:]:
                    if not reply.calls and reply in self.steps[-1]:
                        yield self._drop(reply)
            case AgentEnded() if "." not in event.path and self._is_news(event.text):
                place: dict[str, Any] = {"run_id": event.run_id, "author": event.author}
                yield from self._settle(ModelMessage(parts=(Text(event.text),), **place))
            case RunEnded():
                self._has_rested = True
                yield from map(self._drop, list(self._drafts.values()))
                # Progress is not stored, and a call that has come to rest makes none.
                for call in self._calls.values():
                    if call.update is not None:
                        call.update = None
                        yield call
                if event.status in FINAL:
                    for question_id in list(self._open_questions):
                        yield from self._close(question_id)

    def _add(self, item: Item) -> Item:
        if not self.steps:
            self.steps.append([])
        self.steps[-1].append(item)
        return item

    # Replies.

    def _begin_reply(self, event: Event) -> Iterator[Change]:
        """Make sure that the event's branch has a draft."""
        if event.branch in self._drafts:
            return
        for branch, reply in list(self._interrupted.items()):
            # After a rest every branch asks again, and a guest's lanes may then have other names.
            if self._has_rested or branch == event.branch:
                yield self._drop(reply)
        self._has_rested = False
        unsettled = self._drafts or self._interrupted or self._open_calls or self._open_questions
        if not (event.branch or unsettled) and self._last_step_has_reply():
            self.steps.append([])
        # A reply has the same id however often it is asked for, and for every reader.
        earlier = self._replies[event.branch]
        lane = f"-{digest(event.branch, 12)}" if event.branch else ""
        reply = Reply(f"{self.run_id}{lane}-{len(earlier) + 1}", event.author, event.branch)
        earlier.append(reply)
        self._drafts[event.branch] = reply
        self._add(reply)

    def _last_step_has_reply(self) -> bool:
        return any(isinstance(item, Reply) for step in self.steps[-1:] for item in step)

    def _add_delta(self, draft: Reply, delta: TextDelta | ReasoningDelta | ArgumentsDelta) -> Reply:
        if isinstance(delta, ArgumentsDelta):
            call = draft.calls.setdefault(delta.call_id, Call(delta.call_id, delta.name))
            call.arguments += delta.text
        elif isinstance(delta, TextDelta):
            draft.text += delta.text
        else:
            draft.reasoning += delta.text
        return draft

    def _settle(self, message: ModelMessage) -> Iterator[Change]:
        if (draft := self._drafts.get(message.branch)) and not _leads_to(draft, message):
            yield self._drop(draft)
        if message.interrupted and not message.parts:
            if draft := self._drafts.get(message.branch):
                yield self._drop(draft)
            return
        yield from self._begin_reply(message)
        reply = self._drafts.pop(message.branch)
        reply.message, reply.text, reply.reasoning = message, message.text, message.reasoning
        for made in message.calls:
            call = reply.calls.setdefault(made.id, Call(made.id, made.name))
            call.args = made.args
            self._calls[call.id] = call
            self._open_calls.add(call.id)
        if message.interrupted:
            self._interrupted[message.branch] = reply
        yield reply

    def _drop(self, reply: Reply) -> Dropped:
        self.steps[-1].remove(reply)
        self._replies[reply.branch].remove(reply)
        self._open_calls -= reply.calls.keys()
        for unsettled in (self._drafts, self._interrupted):
            if unsettled.get(reply.branch) is reply:
                del unsettled[reply.branch]
        return Dropped()

    def _is_news(self, answer: str) -> bool:
        """Return whether a run's answer says more than its replies have, as a workflow's may."""
        for text in sorted((reply.text for reply in self.replies()), key=len, reverse=True):
            answer = answer.replace(text, "")
        return bool(answer.strip())

    # Calls and questions.

    def _end_call(self, result: ToolResult) -> Iterator[Change]:
        for question in [asked.question for asked in self._open_questions.values()]:
            if result.call_id in (question.call_id, question.under, question.host):
                yield from self._close(question.id)
        self._open_calls.remove(result.call_id)
        call = self._calls[result.call_id]
        call.result, call.update = result, None
        yield call

    def _ask(self, question: Question) -> Iterator[Change]:
        # A nested run's question is stored again each time that the call above it comes to rest.
        known = self.questions.get(key_of(question))
        if known is not None and known.is_open:
            return
        yield from self._close(question.id)
        if known is not None and known in self.steps[-1]:
            self.steps[-1].remove(known)
            yield Dropped()
        call = self._calls[question.call_id] if question.call_id in self._open_calls else None
        asked = Asked(question, call)
        if call is not None:
            call.asked, call.update = asked, None
            if question.kind == "confirm":
                call.confirmation = asked
        self.questions[asked.key] = self._open_questions[question.id] = asked
        yield self._add(asked)

    def _close(self, question_id: str, answer: Answer | None = None) -> Iterator[Change]:
        if asked := self._open_questions.pop(question_id, None):
            asked.is_open, asked.answer = False, answer
            yield asked


def _leads_to(draft: Reply, message: ModelMessage) -> bool:
    """Return whether all that was shown of a draft is in its message."""
    names = {call.id: call.name for call in message.calls}
    return (
        message.text.startswith(draft.text)
        and message.reasoning.startswith(draft.reasoning)
        and all(names.get(call.id) == call.name for call in draft.calls.values())
    )
