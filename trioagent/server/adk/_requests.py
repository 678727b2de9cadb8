"""This module reads the body of a run, and its function responses as answers. It does no I/O."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from ... import Decline, File, Image, Question, Text
from .._http import MOST_VALUES, parse_object
from ._bodies import (
    Confirmation,
    Refusal,
    Rejected,
    ResponsePart,
    RunBody,
    Verdict,
    check,
    in_camel_case,
    unsupported,
)
from ._guests import is_in_main_lane
from ._parts import Json, confirmation_of, id_of, is_awaited


@attrs.frozen(kw_only=True)
class RunRequest:
    """The body of `/run` or `/run_sse`. With `parts` it starts a run, and otherwise resumes one."""

    app: str
    user: str
    session: str
    parts: list[Text | Image | File]
    responses: dict[str, Json]
    state: Json | None
    run_id: str | None
    streaming: bool
    # Whether a stream has the artifacts of an event in a second event.
    splits_artifacts: bool


def to_run_request(given: object) -> RunRequest:
    body = check(RunBody, given)
    if not body.app_name:
        raise Rejected(400, "app_name is required: /list-apps gives it")
    parts: list[Text | Image | File] = []
    responses = {}
    for part in body.new_message.parts if body.new_message else ():
        if isinstance(part, ResponsePart):
            responses[part.function_response.id] = part.function_response.response
        else:
            parts.append(part.to_part())
    state, run_id = body.state_delta, body.invocation_id
    for wrong, why in (
        (parts and responses, "a functionResponse cannot come with other parts: send it first"),
        (parts and run_id, "invocationId cannot come with a new message: leave it out"),
        (state and not parts, "stateDelta needs a new message: send it with the next one"),
        (not (parts or responses or run_id), "give a newMessage with parts, or an invocationId"),
    ):
        if wrong:
            raise Rejected(400, why)
    return RunRequest(
        app=body.app_name,
        user=body.user_id,
        session=body.session_id,
        parts=parts,
        responses=responses,
        state=state,
        run_id=run_id,
        streaming=body.streaming,
        splits_artifacts=not body.function_call_event_id,
    )


def to_answers(
    responses: dict[str, Json], questions: Sequence[Question], call_ids: Mapping[str, str]
) -> dict[str, Any]:
    """Return function responses as the answers to a run's questions.

    `call_ids` has the id of ADK's own call for each question that ADK has asked.
    """
    waiting = {call_ids.get(q.id, q.id) if is_in_main_lane(q) else id_of(q): q for q in questions}
    if stray := responses.keys() - waiting.keys():
        raise Rejected(
            400,
            f"no call waits for the functionResponse {', '.join(sorted(stray)):.600}: "
            "answer an id of longRunningToolIds, once, before it expires or a new message comes",
        )
    return {waiting[i].id: _to_answer(waiting[i], each) for i, each in responses.items()}


def _to_answer(question: Question, response: Any) -> Any:
    # The result of a long-running call may have any shape, so only the other kinds can be declined.
    may_decline = question.kind == "confirm" or is_awaited(question)
    has_reason = may_decline and response.keys() == {"confirmed", "reason"}
    if has_reason and not check(Verdict, response, "response").confirmed:
        return Decline(check(Refusal, response, "response").reason)
    if is_awaited(question) and response.keys() == {"confirmed"} and response["confirmed"] is False:
        return Decline()  # As a dict this would be true in the tool's `if`.
    if confirmation_of(question) is None:
        # ADK wraps a value that is not a dict as {"result": value}.
        bare = response.keys() == {"result"} and not isinstance(response["result"], dict)
        return response["result"] if bare else response
    if response.keys() == {"response"} and isinstance(response := response["response"], str):
        # ADK's web page sends the response as a string of JSON.
        data = response.encode(errors="replace")
        response = parse_object(data, "the response to a confirmation", MOST_VALUES)
    confirmation = check(Confirmation, response, "response")
    confirmed, payload = confirmation.confirmed, confirmation.payload
    if question.kind != "confirm":
        return {**in_camel_case(response), "confirmed": confirmed}
    # ADK's web page sends the call's arguments back, which the user may have edited.
    if confirmed and payload and payload != question.args:
        raise unsupported("response", "payload")
    return confirmed
