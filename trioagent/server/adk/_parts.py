"""This module translates the parts of our messages into ADK's JSON. It does no I/O."""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from ... import Answer, EffectRecord, File, Image, Question, Reasoning, Text, ToolCall, ToolResult
from ..._json import is_secret

Json: TypeAlias = dict[str, Any]

CONFIRMATION = "adk_request_confirmation"
REQUEST_INPUT = "adk_request_input"
SIGN_IN = "adk_request_credential"


def camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.capitalize() for word in rest)


def user_part(part: Text | Image | File) -> Json:
    if isinstance(part, Text):
        return {"text": part.text}
    if isinstance(part, Image) and part.url is not None:
        return {"fileData": {"fileUri": part.url, "mimeType": part.media_type}}
    blob = {"data": base64.urlsafe_b64encode(part.data or b"").decode()}
    if isinstance(part, File):
        blob["displayName"] = part.name
    return {"inlineData": {**blob, "mimeType": part.media_type}}


def model_parts(parts: Iterable[Text | Reasoning | ToolCall]) -> Iterator[Json]:
    """Translate the parts of a model message.

    `Text` has no `extra`, so the bridge keeps a text's signature in an empty thought before it.
    Here the signature is put back on the text.
    """
    for_text: Json = {}
    for part in parts:
        if isinstance(part, Text):
            yield {"text": part.text, **for_text}
            for_text = {}
        elif isinstance(part, ToolCall):
            yield {**call_part(part.id, part.name, part.args), **_signature(part.extra)}
        elif isinstance(whole := part.extra.get("part"), dict):
            yield _camel_keys(whole, depth=2)
        elif part.text:
            yield {"text": part.text, "thought": True, **_signature(part.extra)}
        else:
            for_text = _signature(part.extra)


def call_part(call_id: str, name: str, args: Mapping[str, Any]) -> Json:
    return {"functionCall": {"id": call_id, "args": dict(args), "name": name}}


def response_part(call_id: str, name: str, value: Any) -> Json:
    response = value if isinstance(value, dict) else {"result": value}
    return {"functionResponse": {"id": call_id, "name": name, "response": response}}


def result_part(result: ToolResult) -> Json:
    value = result.value
    if result.error_code:
        value = {
            "error": "This tool call is rejected." if result.error_code == "DECLINED" else value
        }
    part = response_part(result.call_id, result.name, value)
    if media := [user_part(each) for each in result.parts if not isinstance(each, Text)]:
        part["functionResponse"]["parts"] = media
    return part


def effect_of(effect: EffectRecord) -> Json:
    names = "name", "key", "call_id", "args", "status", "result", "error", "undo_error"
    return {camel(name): value for name in names if (value := getattr(effect, name)) is not None}


def is_awaited(question: Question) -> bool:
    """Return whether `ctx.ask` has asked it, so that its call goes on and may ask more."""
    return question.id != question.call_id


def confirmation_of(question: Question) -> Json | None:
    """Return what ADK would ask to have confirmed, or None if it would wait for a response."""
    details = question.details
    if question.kind == "confirm":
        hint = f"Approve or reject the call of {question.tool}."
        # A yes holds for the tool's defaults too, and the model's own call does not show them.
        if defaults := {
            k: v for k, v in (question.full_args or {}).items() if k not in question.args
        }:
            hint += f" It also takes {json.dumps(defaults, ensure_ascii=False)}."
        return {"hint": hint, "confirmed": False}
    if is_awaited(question):
        return None
    if question.kind == "input" and isinstance(details, dict) and {*details} == {"hint", "payload"}:
        payload = {} if details["payload"] is None else {"payload": details["payload"]}
        return {"hint": details["hint"], "confirmed": False, **payload}
    return None


def id_of(question: Question) -> str:
    """Return the id that a client answers the question by."""
    if confirmation_of(question) is None:
        return question.id
    return f"confirm_{question.attempt}_{question.call_id}"


def question_part(question: Question) -> Json:
    if is_awaited(question):
        field = "message" if isinstance(question.details, str) else "payload"
        asked = {"interruptId": question.id, field: question.details}
        return call_part(question.id, REQUEST_INPUT, asked)
    call = call_part(question.call_id, question.tool, question.args)
    if (confirmation := confirmation_of(question)) is None:
        return call
    args = {"originalFunctionCall": call["functionCall"], "toolConfirmation": confirmation}
    return call_part(id_of(question), CONFIRMATION, args)


def answer_part(question: Question, answer: Answer) -> Json:
    value = {} if is_secret(answer) else answer.value
    if answer.declined is not None:
        value = {"confirmed": False} | ({"reason": answer.declined} if answer.declined else {})
    if confirmation_of(question) is None:
        name = REQUEST_INPUT if is_awaited(question) else question.tool
        return response_part(question.id, name, value)
    value = {"confirmed": value} if isinstance(value, bool) else value
    return response_part(id_of(question), CONFIRMATION, value)


def _signature(extra: Mapping[str, Any]) -> Json:
    if not isinstance(signature := extra.get("signature"), str):
        return {}
    return {"thoughtSignature": signature.replace("+", "-").replace("/", "_")}


def _camel_keys(value: Any, depth: int) -> Any:
    if not (depth and isinstance(value, dict)):
        return value
    return {camel(key): _camel_keys(item, depth - 1) for key, item in value.items()}
