"""The waits of a run: which are open, how they have ended, and what may answer a question.

A wait is a `Question` or a `Sleep`. Its holder is a call, or the step of a `Workflow`. The wait may
also have been copied up from a run that is nested under a call, and then `under` names that call.
The class `Questions` alone decides when a wait is open. The history keeps an instance of it, and
`still_open` uses another to update the list in the run's row.

A wait ends once, with the first `Answer` or `TimeUp` that is stored for it. An answer is accepted
only before the deadline, and a `TimeUp` is made only from the deadline on and if there is no
answer. Both are decided in transactions, by the store's clock.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from .._sealing import seal
from ._errors import BadAnswer
from ._events import (
    AgentEnded,
    Answer,
    Event,
    Question,
    Resting,
    RunEnded,
    Sleep,
    TimeUp,
    ToolReport,
    ToolResult,
    Wait,
    Withdrawn,
    is_under,
)
from ._limits import MAX_ERROR_LENGTH
from ._media import check_for_media
from ._values import to_json_value, to_text


@attrs.frozen
class Decline:
    """An answer that says no to any question, with a reason for the model.

    In an `if` it counts as false.
    """

    why: str = attrs.field(default="", validator=attrs.validators.instance_of(str))

    def __bool__(self) -> bool:
        return False


class EndedWait(NamedTuple):
    """A wait, with its answer, or with None if its time was up first."""

    wait: Wait
    answer: Answer | None
    # It is higher for a wait that has ended later.
    number: int


@attrs.define(eq=False)
class Questions:
    """The fold of a run's waits and of what has ended them. Its keys are the ids of the waits."""

    open: dict[str, Wait] = attrs.Factory(dict)
    # The latest wait with each id, once it has ended.
    ended: dict[str, EndedWait] = attrs.Factory(dict)
    # The waits and effects that their own code has cancelled, whether they had ended or not.
    withdrawn: set[str] = attrs.Factory(set)
    # For each call that has been confirmed, the question that got the yes. The yes still holds if
    # the call goes on to ask something else.
    confirmed: dict[str, Question] = attrs.Factory(dict)
    # The calls and workflows of this run that cannot go on. The end of one wait is enough to try
    # such a holder again, even if it has more.
    waiting: set[str] = attrs.Factory(set)
    # It grows whenever a holder that could not go on may have become able to.
    wakings: int = 0
    _by_holder: dict[str, list[str]] = attrs.Factory(dict)
    # Who rests on each wait. That is its holder, or the host of the inner call that holds it.
    _resting: dict[str, str] = attrs.Factory(dict)

    def add(self, event: Event) -> None:
        """Take in the next stored event."""
        match event:
            case Question() | Sleep():
                self._begin(event)
            case Resting(call_id=holder, waits=waits):
                if all(each in self.open for each in waits):
                    self.waiting.add(holder)
                    self._resting.update(dict.fromkeys(waits, holder))
                else:  # One of them has ended while the holder was unwinding.
                    self._wake(holder)
            case Answer() | TimeUp() if wait := self.open.pop(event.id, None):
                answer = event if isinstance(event, Answer) else None
                self.ended[wait.id] = EndedWait(wait, answer, self.wakings)
                if (
                    isinstance(wait, Question)
                    and wait.kind == "confirm"
                    and answer
                    and answer.value
                ):
                    self.confirmed[wait.id] = wait
                self._wake(holder_of_wait(wait))
                self.waiting.discard(self._resting.pop(wait.id, ""))
            case Withdrawn():
                self.open.pop(event.id, None)
                self.withdrawn.add(event.id)
            case ToolReport(status="running"):
                pass
            case ToolResult(call_id=call_id) | ToolReport(call_id=call_id):
                self._close([call_id])
            case AgentEnded(path=path):
                self._close([each for each in self._by_holder if is_under(each, path)])
            case RunEnded(status="aborted" | "rolled_back"):
                self._close(list(self._by_holder))

    def _begin(self, wait: Wait) -> None:
        self.open.pop(wait.id, None)  # A question that is asked again goes to the end.
        self.open[wait.id] = wait
        self.ended.pop(wait.id, None)
        self.withdrawn.discard(wait.id)
        if isinstance(wait, Question) and wait.kind == "confirm":
            self.confirmed.pop(wait.id, None)
        self._by_holder.setdefault(holder_of_wait(wait), []).append(wait.id)
        if not is_awaited(wait):
            self.waiting.add(holder_of_wait(wait))

    def _wake(self, holder: str) -> None:
        self.waiting.discard(holder)
        self.wakings += 1

    def _close(self, holders: Iterable[str]) -> None:
        for holder in holders:
            self.waiting.discard(holder)
            for each in self._by_holder.pop(holder, ()):
                self.open.pop(each, None)


def holder_of_wait(wait: Wait) -> str:
    """Return the call or the step that the wait holds up. For a guest's wait, that is its host."""
    return wait.under or (not is_awaited(wait) and wait.host) or wait.call_id


def is_awaited(wait: Wait) -> bool:
    """Return whether this is a wait of `ctx.ask` or `ctx.sleep`.

    The holder of such a wait runs on until a `Resting` is stored. Any other wait holds its call up
    from the start.
    """
    return wait.id != wait.call_id


def still_open(before: Sequence[Wait], events: Sequence[Event]) -> tuple[Wait, ...]:
    """Return the open waits once `events` are stored, given those that were open `before`."""
    # This runs at each write, and a run may have thousands of open waits. So only those waits are
    # folded whose calls the events name.
    named = before
    if not any(isinstance(event, (AgentEnded, RunEnded)) for event in events):
        calls = {getattr(event, "call_id", "") for event in events}
        named = [
            wait
            for wait in before
            if wait.call_id in calls
            or wait.under in calls
            or ("//" in wait.branch and wait.host in calls)  # The first test is the cheaper.
        ]
    questions = Questions()
    for event in (*named, *events):
        questions.add(event)
    old = {id(wait) for wait in named}
    ended = old - {id(wait) for wait in questions.open.values()}
    kept = [wait for wait in before if id(wait) not in ended] if ended else before
    return (*kept, *(wait for wait in questions.open.values() if id(wait) not in old))


def earliest_deadline(waits: Iterable[Wait]) -> float | None:
    return min((wait.deadline for wait in waits if wait.deadline is not None), default=None)


def unanswered(waits: Iterable[Wait], answers: Iterable[Answer]) -> list[Wait]:
    """Return those of some waits that none of `answers` is for."""
    answered = {(answer.id, answer.attempt) for answer in answers}
    return [wait for wait in waits if (wait.id, wait.attempt) not in answered]


def ends_of(waits: Iterable[Wait], answers: Iterable[Answer], now: float) -> list[Answer | TimeUp]:
    """Return the events that end some open waits: the first answer of each, or else its time.

    The answers come first, in the order in which they were given. The `TimeUp`s follow, in the
    order of their deadlines.
    """
    first = {(answer.id, answer.attempt): answer for answer in reversed(list(answers))}
    ends: list[Answer | TimeUp] = []
    may_end = waits if first else [wait for wait in waits if wait.deadline is not None]
    for wait in sorted(may_end, key=lambda wait: wait.deadline or 0.0):
        place: dict[str, Any] = {"run_id": wait.run_id, "branch": wait.branch}
        if answer := first.get((wait.id, wait.attempt)):
            ends.append(attrs.evolve(answer, seq=None, timestamp=None, **place))
        elif wait.deadline is not None and wait.deadline <= now:
            ends.append(TimeUp(author=wait.author, call_id=wait.call_id, id=wait.id, **place))
    order = {key: place for place, (key, _) in enumerate(reversed(first))}
    return sorted(ends, key=lambda end: order.get(end.id, len(order)))


def check_attempts(run_id: str, waits: Iterable[Wait], attempts: Mapping[str, int]) -> None:
    """Refuse an answer that was given to an earlier asking of its question.

    A question is asked again if a deploy has changed its tool's defaults, or if the tool wants more
    input. It keeps its id then. So without this check, a yes that comes late or twice would count
    for a question that nobody has read.
    """
    still_open = {(wait.id, wait.attempt) for wait in waits}
    for key, attempt in attempts.items():
        if (key, attempt) not in still_open:
            raise BadAnswer(
                f"attempt {attempt} of the question {key!r:.600} is not open: "
                "read the run's questions again",
                run_id=run_id,
            )


def to_answers(
    run_id: str,
    waits: Sequence[Wait],
    given: Mapping[str, Any],
    confirmed: Collection[str],
    now: float,
) -> list[Answer]:
    """Check what a caller has answered, all of it before any is stored."""
    questions = {wait.id: wait for wait in waits if isinstance(wait, Question)}
    answers = []
    for key, value in given.items():
        if (question := questions.get(key)) is None:
            still = f"the open ones are {', '.join(questions)}" if questions else "none is open"
            raise BadAnswer(
                f"run {run_id} has no open question {key!r:.600}: it is unknown or already "
                f"answered or expired, and {still}",
                run_id=run_id,
            )
        if question.deadline is not None and question.deadline <= now:
            raise BadAnswer(
                f"the question {key} of {question.tool} expired {now - question.deadline:.1f} s "
                "ago, so the run goes on without an answer: have it ask again",
                run_id=run_id,
            )
        if question.kind == "confirm" and not isinstance(value, bool | Decline):
            raise BadAnswer(
                f"{question.tool} waits to be confirmed: answer {key} with True or False, "
                f"not a {type(value).__name__}",
                run_id=run_id,
            )
        if question.kind == "result" and value is True and key in confirmed:
            raise BadAnswer(
                f"{question.tool} is already answered with a yes, and now waits for its result: "
                f"if that really is True, answer {key} with the likes of {{'ok': True}}",
                run_id=run_id,
            )
        try:
            answers.append(_answer(question, value))
        except (TypeError, ValueError) as error:
            raise BadAnswer(str(error), run_id=run_id) from None
    return answers


def passed_down(waits: Sequence[Wait], parent: Questions) -> list[Answer]:
    """Return the answers that a nested run's parent has been given for it."""
    ended = (parent.ended.get(wait.id) for wait in waits)
    return [each.answer for each in ended if each and each.answer]


def _answer(question: Question, value: Any) -> Answer:
    declined = to_text(value.why[:MAX_ERROR_LENGTH]) if isinstance(value, Decline) else None
    check_for_media(value, f"the answer to {question.id}")
    value = to_json_value(value, f"the answer to {question.id}") if declined is None else False
    return Answer(
        run_id=question.run_id,
        author="user",
        branch=question.branch,
        call_id=question.call_id,
        id=question._id,
        attempt=question.attempt,
        value=seal(value) if question._is_secret and declined is None else value,
        declined=declined,
    )
