"""This module checks and reads the bodies that ADK's clients send. It does no I/O."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from ... import Decline, File, Image, Question, Text
from .._http import MOST_VALUES, parse_object
from .._run_inputs import check_part_count
from ._guests import is_in_main_lane
from ._parts import Json, camel, confirmation_of, id_of, is_awaited

_KINDS = {str: "string", bool: "bool", dict: "dict", list: "list"}


class Rejected(Exception):
    """An error as ADK's server gives it."""

    def __init__(self, status: int, detail: object) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail


class Fields:
    """A JSON object whose keys are in camelCase or snake_case. Null stands for absent."""

    def __init__(self, value: object, *place: str | int) -> None:
        self.place = place or ("body",)
        if not isinstance(value, dict):
            raise invalid("dict_type", self.place, "Input should be a valid dictionary")
        self.values = {camel(key): item for key, item in value.items() if item is not None}

    def get(self, name: str, kind: type) -> Any:
        value = self.values.get(name)
        if not (value is None or isinstance(value, kind)):
            what = _KINDS[kind]
            raise invalid(f"{what}_type", (*self.place, name), f"Input should be a valid {what}")
        return value

    def need(self, name: str, kind: type) -> Any:
        if name not in self.values:
            raise invalid("missing", (*self.place, name), "Field required")
        return self.get(name, kind)

    def inner(self, name: str) -> "Fields":
        return Fields(self.values[name], *self.place, name)

    def refuse(self, *names: str) -> None:
        for name in names:
            if self.values.get(name):
                where = ".".join(map(str, (*self.place[1:], name)))
                raise Rejected(400, f"{where:.600} is not supported by trioagent: leave it out")

    def only(self, *names: str) -> None:
        self.refuse(*(name for name in self.values if name not in names))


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


def to_run_request(body: object) -> RunRequest:
    fields = Fields(body)
    user, session = fields.need("userId", str), fields.need("sessionId", str)
    if not (app := fields.get("appName", str)):
        raise Rejected(400, "app_name is required: /list-apps gives it")
    fields.refuse("customMetadata", "serviceTier")
    parts, responses = [], {}
    for part in _parts_of(fields):
        if "functionResponse" in part.values:
            part.only("functionResponse")
            (response := part.inner("functionResponse")).only("id", "name", "response")
            responses[response.need("id", str)] = response.get("response", dict) or {}
        else:
            parts.append(_to_part(part))
    state, run_id = fields.get("stateDelta", dict), fields.get("invocationId", str)
    for wrong, why in (
        (parts and responses, "a functionResponse cannot come with other parts: send it first"),
        (parts and run_id, "invocationId cannot come with a new message: leave it out"),
        (state and not parts, "stateDelta needs a new message: send it with the next one"),
        (not (parts or responses or run_id), "give a newMessage with parts, or an invocationId"),
    ):
        if wrong:
            raise Rejected(400, why)
    return RunRequest(
        app=app,
        user=user,
        session=session,
        parts=parts,
        responses=responses,
        state=state,
        run_id=run_id,
        streaming=bool(fields.get("streaming", bool)),
        splits_artifacts=not fields.values.get("functionCallEventId"),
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
    if may_decline and response.keys() == {"confirmed", "reason"}:
        fields = Fields(response, "body", "response")
        if not fields.need("confirmed", bool):
            return Decline(fields.need("reason", str))
    if confirmation_of(question) is None:
        # ADK wraps a value that is not a dict as {"result": value}.
        bare = response.keys() == {"result"} and not isinstance(response["result"], dict)
        return response["result"] if bare else response
    if response.keys() == {"response"} and isinstance(response := response["response"], str):
        # ADK's web page sends the response as a string of JSON.
        data = response.encode(errors="replace")
        response = parse_object(data, "the response to a confirmation", MOST_VALUES)
    (fields := Fields(response, "body", "response")).only("confirmed", "payload", "hint")
    confirmed = bool(fields.get("confirmed", bool))
    if question.kind != "confirm":
        return {**fields.values, "confirmed": confirmed}
    # ADK's web page sends the call's arguments back, which the user may have edited.
    if confirmed and fields.values.get("payload") != question.args:
        fields.refuse("payload")
    return confirmed


def _parts_of(request: Fields) -> list[Fields]:
    if "newMessage" not in request.values:
        return []
    message = request.inner("newMessage")
    message.only("role", "parts")
    if message.get("role", str) not in (None, "user"):
        raise Rejected(400, "newMessage.role must be 'user'")
    check_part_count(parts := message.get("parts", list) or ())
    return [Fields(part, *message.place, "parts", index) for index, part in enumerate(parts)]


def _to_part(part: Fields) -> Text | Image | File:
    if "inlineData" in part.values:
        part.only("inlineData")
        (blob := part.inner("inlineData")).only("data", "mimeType", "displayName")
        media_type = blob.get("mimeType", str) or "application/octet-stream"
        if media_type.startswith("image/"):
            return Image(_bytes_of(blob), media_type)
        return File(_bytes_of(blob), media_type, name=blob.get("displayName", str) or "file")
    if "fileData" in part.values:
        part.only("fileData")
        (link := part.inner("fileData")).only("fileUri", "mimeType", "displayName")
        if not (media_type := link.need("mimeType", str)).startswith("image/"):
            raise Rejected(400, "fileData must be an image: send other files as inlineData")
        return Image(url=link.need("fileUri", str), media_type=media_type)
    part.only("text")
    return Text(part.need("text", str))


def _bytes_of(blob: Fields) -> bytes:
    """Decode a blob's base64, which may be standard or URL-safe, with or without padding."""
    text = blob.need("data", str).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        place = (*blob.place, "data")
        raise invalid("bytes_invalid_encoding", place, "Data should be valid base64") from None


def invalid(kind: str, place: Sequence[str | int], message: str) -> Rejected:
    return Rejected(422, [{"type": kind, "loc": list(place), "msg": message}])
