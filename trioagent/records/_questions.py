"""Which questions of a run are open, and what may answer them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ._errors import BadAnswer
from ._events import Answer, Event, Question, ToolReport, ToolResult
from ._record import RunRow
from ._values import to_json_value


def still_open(questions: tuple[Question, ...], event: Event) -> tuple[Question, ...]:
    """Return the open questions once `event` is stored."""
    if isinstance(event, Question):
        return (*(asked for asked in questions if asked.call_id != event.call_id), event)
    if not questions or (isinstance(event, ToolReport) and event.status == "running"):
        return questions
    if isinstance(event, Answer | ToolResult | ToolReport):
        return tuple(q for q in questions if event.call_id not in (q.call_id, q.under))
    return questions


def to_answers(row: RunRow, given: Mapping[str, Any], confirmed: Collection[str]) -> list[Answer]:
    """Check what a caller has answered, all of it before any is stored."""
    questions = {question.call_id: question for question in row.questions}
    answers = []
    for call_id, value in given.items():
        if (question := questions.get(call_id)) is None:
            still = f"the open ones are {', '.join(questions)}" if questions else "none is open"
            raise BadAnswer(
                f"run {row.id} has no open question {call_id!r}: it is unknown or already "
                f"answered, and {still}",
                run_id=row.id,
            )
        if question.kind == "confirm" and not isinstance(value, bool):
            raise BadAnswer(
                f"{question.tool} waits to be confirmed: answer {call_id} with True or False, "
                f"not a {type(value).__name__}",
                run_id=row.id,
            )
        if question.kind == "result" and value is True and call_id in confirmed:
            raise BadAnswer(
                f"{question.tool} is already answered with a yes, and now waits for its result: "
                f"if that really is True, answer {call_id} with the likes of {{'ok': True}}",
                run_id=row.id,
            )
        try:
            answers.append(_answer(question, to_json_value(value, f"the answer to {call_id}")))
        except (TypeError, ValueError) as error:
            raise BadAnswer(str(error), run_id=row.id) from None
    return answers


def passed_down(questions: Sequence[Question], parents: Mapping[str, Answer]) -> list[Answer]:
    """Return the answers that a nested run's parent has been given for it."""
    return [
        _answer(question, answer.value)
        for question in questions
        if (answer := parents.get(question.call_id)) and answer.attempt == question.attempt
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
