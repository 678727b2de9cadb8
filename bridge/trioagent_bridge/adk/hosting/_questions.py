"""This module makes questions of the calls on which ADK waits, and its responses of the answers.

It does no I/O. A question is stored with the id and the name of ADK's call, so that any later pass
can respond to it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from google.adk.events.event import Event
from google.genai import types

from trioagent import Answer, Question
from trioagent._sealing import unseal
from trioagent.engine._guest import Asked

from .._content import wrapped
from ..context._notes import SIGN_IN, to_json, without_secrets
from ._codes import wrap_exchanger

CONFIRMATION, INPUT = "adk_request_confirmation", "adk_request_input"
# ADK asks to confirm a node as it asks for input, under an id that begins so.
_NODE_CONFIRMATION = "wf_tool_confirmation:"
# ADK's own hint for a plain yes or no begins with these words.
_DEFAULT_HINT = "Please approve or reject the tool call "


def questions_in(events: Sequence[Event]) -> Iterator[tuple[Asked, dict[str, str]]]:
    """Yield what the events of a pass leave open, each with ADK's call and its branch."""
    results = {each.id: each.response or {} for e in events for each in e.get_function_responses()}
    for event in events:
        for call in event.get_function_calls():
            has_failed = bool(results.get(call.id, {}).get("error"))
            if call.id in (event.long_running_tool_ids or ()) and not has_failed:
                asked = _question(event.author, call, to_json(results.get(call.id)))
                branch = event.branch or ""
                yield asked, {"id": str(call.id), "name": str(call.name), "branch": branch}


def for_one_message(answered: Mapping[str, Mapping[str, str]]) -> list[str]:
    """Return the ids of those answered questions whose responses can go in one message.

    A message belongs to one branch. An agent in another branch would go on without its answer, so a
    tool that has been approved would never run. Only a node finds its input whatever the branch.
    """
    for_agents = [call["branch"] for call in answered.values() if call["name"] != INPUT]
    if not for_agents:
        return list(answered)
    return [key for key, call in answered.items() if call["branch"] == for_agents[0]]


def sign_in_question(question_id: str, author: str, args: Mapping[str, Any]) -> Asked:
    args = without_secrets(args)
    details = args.get("authConfig")
    return Asked(question_id, author, SIGN_IN, args, "result", details, is_secret=True)


def asked_again(question: Question) -> Asked:
    fields = question.author, question.tool, question.args, question.kind, question.details
    return Asked(question.id, *fields, is_secret=question.tool == SIGN_IN)


def response_to(call: Mapping[str, str], question: Question, answer: Answer) -> types.Part:
    """Return an answer as ADK's. Raises `LookupError` for a sign-in that cannot be read here."""
    # With any answer, ADK also gives a node its earlier answers again, and one may be a sign-in.
    wrap_exchanger()
    if answer.declined is not None and question.kind == "result":
        response = {"confirmed": False, "reason": answer.declined}
    elif question.tool == SIGN_IN:
        response = wrapped(unseal(answer.value))
    elif question.kind == "result" or isinstance(answer.value, dict):
        response = wrapped(answer.value)
    else:
        response = {"confirmed": answer.value}
    return types.Part(
        function_response=types.FunctionResponse(
            id=call["id"], name=call["name"], response=response
        )
    )


def _question(author: str, call: types.FunctionCall, result: Any) -> Asked:
    call_id, name, args = str(call.id), str(call.name), to_json(call.args or {})
    if name == CONFIRMATION:
        held, wanted = args["originalFunctionCall"], args.get("toolConfirmation", {})
        about = held["id"], author, held["name"], held.get("args", {})
        details = {"hint": wanted.get("hint", ""), "payload": wanted.get("payload")}
        if details["payload"] is None and details["hint"].startswith(_DEFAULT_HINT):
            return Asked(*about, "confirm")
        return Asked(*about, "input", details)
    if name == INPUT and call_id.startswith(_NODE_CONFIRMATION):
        held = args["payload"]
        about = call_id, author, held["tool_name"], held["args"]
        if "confirmation_payload" not in held:
            return Asked(*about, "confirm")
        return Asked(
            *about, "input", {"hint": args["message"], "payload": held["confirmation_payload"]}
        )
    if name == INPUT:
        details = {key: args.get(key) for key in ("message", "payload", "response_schema")}
        return Asked(call_id, author, name, args, "result", details)
    if name == SIGN_IN:
        return sign_in_question(call_id, author, args)
    return Asked(call_id, author, name, args, "result", result)
