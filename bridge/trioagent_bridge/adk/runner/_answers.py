"""This module matches ADK's function responses with the questions of a run. It does no I/O."""

from collections.abc import Iterator, Sequence
from typing import Any

from google.adk.events.event import Event
from google.genai import types

from trioagent import Event as StoredEvent
from trioagent import Note, Question, RunRecord

from ..context._notes import opened
from ..hosting._questions import CONFIRMATION, answer_in


def responses_in(message: types.Content | None) -> list[types.FunctionResponse]:
    parts = message.parts if message else None
    return [part.function_response for part in parts or () if part.function_response]


def answers_to(
    run: RunRecord, stored: Sequence[StoredEvent], message: types.Content | None
) -> dict[str, Any] | None:
    """Return the answers that a message has for a run, or None if it is not meant for that run.

    A response to a question that has its answer already is left out, so a client may send it again.
    """
    asked = {each.id: each.id for each in stored if isinstance(each, Question)}
    asked |= {call: question for question, call in _calls_of_questions(run, stored).items()}
    asked_here = {e.id for e in stored if isinstance(e, Question) and e.run_id == run.id}
    responses = [e for e in responses_in(message) if asked.get(str(e.id)) in asked_here]
    if message is None or not responses:
        return None
    if len(responses) < len(message.parts or ()):
        raise ValueError(
            f"this message answers the invocation {run.id}, and has other parts too: "
            "send the function responses to that invocation by themselves"
        )
    open_questions = {question.id: question for question in run.questions}
    return {
        key: answer_in(response, open_questions[key])
        for response in responses
        if (key := asked[str(response.id)]) in open_questions
    }


def calls_for_other_questions(run: RunRecord, stored: Sequence[StoredEvent]) -> Iterator[Event]:
    """Yield a long-running call for each open question that ADK has made no event for.

    Those are the questions of the runner's hooks, and of runs that are nested in a tool.
    """
    known = _calls_of_questions(run, stored)
    for question in run.questions:
        if question.id not in known:
            call = types.FunctionCall(id=question.id, name=question.tool, args={**question.args})
            if question.kind != "result":
                args = {
                    "originalFunctionCall": call.model_dump(exclude_none=True),
                    "toolConfirmation": {"hint": "", "confirmed": False},
                }
                call = types.FunctionCall(id=question.id, name=CONFIRMATION, args=args)
            yield Event(
                invocation_id=run.id,
                author=question.author,
                content=types.Content(role="model", parts=[types.Part(function_call=call)]),
                long_running_tool_ids={question.id},
            )


def _calls_of_questions(run: RunRecord, stored: Sequence[StoredEvent]) -> dict[str, str]:
    """Return the id of ADK's call for each question. For a confirmation the two differ."""
    notes = (each for each in stored if isinstance(each, Note) and each.run_id == run.id)
    ends = (opened(note) for note in notes if "ends" in (note.data or {}))
    return {question: call["id"] for end in ends for question, call in end["asked"].items()}
