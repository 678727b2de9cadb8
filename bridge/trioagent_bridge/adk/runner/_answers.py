"""This module matches ADK's function responses with the questions of a run. It does no I/O."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from google.adk.events.event import Event
from google.genai import types

from trioagent import Decline, Note, Question, RunRecord
from trioagent import Event as StoredEvent

from .._content import unwrapped
from ..context._notes import opened, to_json
from ..hosting._questions import CONFIRMATION, INPUT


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
        key: _answer_in(response, open_questions[key])
        for response in responses
        if (key := asked[str(response.id)]) in open_questions
    }


def calls_for_other_questions(run: RunRecord, stored: Sequence[StoredEvent]) -> Iterator[Event]:
    """Yield a long-running call for each open question that ADK has made no event for.

    Those are the questions of the runner's hooks, and of runs that are nested in a tool. The calls
    and their responses have the same form as on the server's ADK routes.
    """
    known = _calls_of_questions(run, stored)
    for question in run.questions:
        if question.id not in known:
            call = _call_for(question)
            yield Event(
                invocation_id=run.id,
                author=question.author,
                content=types.Content(role="model", parts=[types.Part(function_call=call)]),
                long_running_tool_ids={question.id},
            )


def _call_for(question: Question) -> types.FunctionCall:
    if _is_from_ask(question):
        field = "message" if isinstance(question.details, str) else "payload"
        args = {"interruptId": question.id, field: question.details}
        return types.FunctionCall(id=question.id, name=INPUT, args=args)
    call = types.FunctionCall(id=question.id, name=question.tool, args={**question.args})
    if not _is_a_confirmation(question):
        return call
    if question.kind == "confirm":
        # A yes also holds for the tool's defaults, so the client is shown those too.
        call.args = {**(question.full_args or question.args)}
    wanted = question.details if question.kind == "input" else {"hint": ""}
    args = {
        "originalFunctionCall": call.model_dump(exclude_none=True),
        "toolConfirmation": {**wanted, "confirmed": False},
    }
    return types.FunctionCall(id=question.id, name=CONFIRMATION, args=args)


def _answer_in(response: types.FunctionResponse, question: Question) -> Any:
    """Return the answer that one of ADK's responses gives to a question."""
    given = to_json(response.response or {})
    if _is_a_confirmation(question):
        given = _confirmation_in(given)
        return given.get("confirmed") is True if question.kind == "confirm" else given
    is_a_refusal = given.keys() <= {"confirmed", "reason"} and given.get("confirmed") is False
    if is_a_refusal and _is_from_ask(question):
        return Decline(given.get("reason", ""))
    return unwrapped(given)


def _confirmation_in(response: dict[str, Any]) -> dict[str, Any]:
    """Return a confirmation without the wrapping in which ADK's web page sends one."""
    found = response["response"] if response.keys() == {"response"} else response
    with contextlib.suppress(ValueError):
        found = json.loads(found) if isinstance(found, str) else found
    if not isinstance(found, dict):
        raise ValueError(
            'the response to a confirmation is not a JSON object: send {"confirmed": true} or '
            '{"confirmed": false}'
        )
    return found


def _is_from_ask(question: Question) -> bool:
    """Return whether `ctx.ask` has asked a question. Any other question has its call's id."""
    return question.id != question.call_id


def _is_a_confirmation(question: Question) -> bool:
    """Return whether a question asks for a yes or a no, or comes from `request_confirmation`."""
    details = question.details
    has_a_hint = isinstance(details, dict) and details.keys() == {"hint", "payload"}
    is_requested = question.kind == "input" and has_a_hint and not _is_from_ask(question)
    return question.kind == "confirm" or is_requested


def _calls_of_questions(run: RunRecord, stored: Sequence[StoredEvent]) -> dict[str, str]:
    """Return the id of ADK's call for each question. For a confirmation the two differ."""
    notes = (each for each in stored if isinstance(each, Note) and each.run_id == run.id)
    ends = (opened(note) for note in notes if "ends" in (note.data or {}))
    return {question: call["id"] for end in ends for question, call in end["asked"].items()}
