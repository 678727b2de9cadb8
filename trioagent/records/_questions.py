"""The questions of a run: which are open, what they were answered with, and what may answer them.

A question belongs to a call. It is the call's own, or it has come up from a run that is nested
under the call, and then `under` names the call. `Questions` is the one rule for when a question is
open: the history keeps one, and the list in the run's row is made with one.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from ._errors import BadAnswer
from ._events import Answer, Event, Question, ToolReport, ToolResult
from ._values import to_json_value


class AnsweredQuestion(NamedTuple):
    """A question, with the value that it was given."""

    question: Question
    value: Any


@attrs.define(eq=False)
class Questions:
    """The fold of a run's questions and answers. Its keys are the `call_id`s of the questions."""

    open: dict[str, Question] = attrs.Factory(dict)
    # The latest question of each call, once it has its answer.
    answered: dict[str, AnsweredQuestion] = attrs.Factory(dict)
    # The calls that have had a yes. It still holds when they ask something else.
    confirmed: set[str] = attrs.Factory(set)
    # The calls of this run that cannot go on. One answer is enough to try a call again, even if
    # its nested runs have more questions, because the answer has to be passed down.
    waiting_calls: set[str] = attrs.Factory(set)
    # For each call of this run, the questions that have come up from under it.
    _nested: dict[str, list[str]] = attrs.Factory(dict)

    def add(self, event: Event) -> None:
        """Take in the next stored event."""
        match event:
            case Question(call_id=call_id, under=under):
                self.open.pop(call_id, None)  # A question that is asked again goes to the end.
                self.open[call_id] = event
                self.answered.pop(call_id, None)
                self.waiting_calls.add(under or call_id)
                if under is not None:
                    self._nested.setdefault(under, []).append(call_id)
            case Answer(call_id=call_id) if question := self.open.get(call_id):
                self.answered[call_id] = AnsweredQuestion(question, event.value)
                if question.kind == "confirm" and event.value:
                    self.confirmed.add(call_id)
                self.waiting_calls.discard(question.under or call_id)
                self._close(call_id)
            case ToolReport(status="running"):
                pass
            case ToolResult(call_id=call_id) | ToolReport(call_id=call_id):
                self.waiting_calls.discard(call_id)
                self._close(call_id)

    def _close(self, call_id: str) -> None:
        for each in (call_id, *self._nested.pop(call_id, ())):
            self.open.pop(each, None)


def still_open(before: Sequence[Question], events: Sequence[Event]) -> tuple[Question, ...]:
    """Return the open questions once `events` are stored, given those that were open `before`."""
    questions = Questions()
    for event in (*before, *events):
        questions.add(event)
    return tuple(questions.open.values())


def to_answers(
    run_id: str,
    open_questions: Sequence[Question],
    given: Mapping[str, Any],
    confirmed: Collection[str],
) -> list[Answer]:
    """Check what a caller has answered, all of it before any is stored."""
    questions = {question.call_id: question for question in open_questions}
    answers = []
    for call_id, value in given.items():
        if (question := questions.get(call_id)) is None:
            still = f"the open ones are {', '.join(questions)}" if questions else "none is open"
            raise BadAnswer(
                f"run {run_id} has no open question {call_id!r:.600}: it is unknown or already "
                f"answered, and {still}",
                run_id=run_id,
            )
        if question.kind == "confirm" and not isinstance(value, bool):
            raise BadAnswer(
                f"{question.tool} waits to be confirmed: answer {call_id} with True or False, "
                f"not a {type(value).__name__}",
                run_id=run_id,
            )
        if question.kind == "result" and value is True and call_id in confirmed:
            raise BadAnswer(
                f"{question.tool} is already answered with a yes, and now waits for its result: "
                f"if that really is True, answer {call_id} with the likes of {{'ok': True}}",
                run_id=run_id,
            )
        try:
            answers.append(_answer(question, to_json_value(value, f"the answer to {call_id}")))
        except (TypeError, ValueError) as error:
            raise BadAnswer(str(error), run_id=run_id) from None
    return answers


def passed_down(questions: Sequence[Question], parent: Questions) -> list[Answer]:
    """Return the answers that a nested run's parent has been given for it."""
    return [
        _answer(question, answer.value)
        for question in questions
        if (answer := parent.answered.get(question.call_id))
        and answer.question.attempt == question.attempt
    ]


def _answer(question: Question, value: Any) -> Answer:
    return Answer(
        run_id=question.run_id,
        author="user",
        branch=question.branch,
        call_id=question.call_id,
        attempt=question.attempt,
        value=value,
    )
