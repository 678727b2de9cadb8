"""This module has the models of what the routes under /runs take."""

import base64
from collections.abc import Mapping, Sized
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SkipValidation,
    model_validator,
)

from .. import Decline, File, Image, Status, Text
from ._bookmarks import check_bookmark
from ._errors import bad_request, checking_request
from ._inputs import Body, Flag, Many, Number, Paging, Query, whole_number

MAX_LINGER = 3600
# This is the runner's own limit. The server checks it first, to spare itself reading each part.
_MAX_PARTS = 10_000
_ACTIONS = ("events", "tree", "stop", "resume")
_NESTED = "Also stream the events of the runs that are nested in this one."
_ARGUMENTS = "Also stream the arguments of calls as they are written."


def check_part_count(parts: Sized) -> None:
    if len(parts) > _MAX_PARTS:
        raise bad_request(
            f"the message has {len(parts):,} parts, over the limit of {_MAX_PARTS:,}: "
            "join its texts, or send the data as a file"
        )


def check_addressable(run_id: str) -> str:
    """Refuse an id that no URL would lead to, since nobody could then read or stop its run."""
    first, *rest = run_id.split("/")
    if not run_id.isprintable() or {first, *rest} & {".", ".."} or (rest and rest[-1] in _ACTIONS):
        raise bad_request(f"the run_id {run_id[:100]!r} cannot be part of a URL: choose another")
    return run_id


def _decode(text: object) -> bytes:
    if not isinstance(text, str):
        raise ValueError("must be a string")
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise ValueError("must be in base64") from None


def _check_size(message: object) -> object:
    if message in ("", []):
        raise ValueError('is empty: send {"message": "..."}')
    if isinstance(message, list):
        check_part_count(message)
    return message


_Base64: TypeAlias = Annotated[
    bytes,
    BeforeValidator(_decode, json_schema_input_type=str),
    Field(json_schema_extra={"contentEncoding": "base64"}),
]


class TextInput(Body):
    type: Literal["Text"]
    text: str


class ImageInput(Body):
    """It has either `data` or `url`."""

    type: Literal["Image"]
    data: _Base64 | None = None
    media_type: str = "image/png"
    url: str | None = None


class FileInput(Body):
    type: Literal["File"]
    data: _Base64
    media_type: str = "application/pdf"
    name: str = "file"


_Part: TypeAlias = Annotated[TextInput | ImageInput | FileInput, Field(discriminator="type")]


class Delivery(Body):
    """How a run that a request begins reaches its client, and what the client's leaving does."""

    on_disconnect: Literal["detach", "abort", "continue"] = "detach"
    linger: float | None = Field(
        None,
        gt=0,
        le=MAX_LINGER,
        description="Apply `on_disconnect` only once nobody has followed or read the run on any "
        "replica for so many seconds. It also works without a stream.",
    )
    stream: bool = True
    nested: bool = Field(False, description=_NESTED)
    arguments: bool = Field(False, description=_ARGUMENTS)


class StartRequest(Delivery):
    message: Annotated[str | Many[str | _Part], BeforeValidator(_check_size)] = Field(
        examples=["Hello"]
    )
    session: str | None = None
    user: str | None = None
    run_id: Annotated[str, AfterValidator(check_addressable)] | None = None
    state: dict[str, Any] | None = None
    busy: Literal["reject", "queue", "interrupt", "rollback"] | None = None

    def to_message(self) -> str | list[str | Text | Image | File]:
        if isinstance(self.message, str):
            return self.message
        with checking_request():
            return [_to_part(part) for part in self.message]


def _to_part(part: str | TextInput | ImageInput | FileInput) -> str | Text | Image | File:
    match part:
        case TextInput():
            return Text(part.text)
        case ImageInput():
            return Image(part.data, part.media_type, url=part.url)
        case FileInput():
            return File(part.data, part.media_type, name=part.name)
    return part


class AnswerRequest(Body):
    """`answers` and `declines` are two fields because any JSON value may be an answer."""

    answers: dict[str, Any] = Field({}, description="Any JSON value, by the `id` of its question.")
    # The reasons are checked below, which stops at the first bad one.
    declines: dict[str, SkipValidation[str]] = Field(
        {}, description="A reason, by the `id` of its question."
    )
    attempts: dict[str, SkipValidation[int]] = Field(
        {}, description="By the `id` of a question, the `attempt` at which it must still be open."
    )

    @model_validator(mode="after")
    def _check_declines(self) -> Self:
        for key, why in self.declines.items():
            if not isinstance(why, str):
                raise bad_request('declines must give each reason as a string: send {"ID": "why"}')
            if key in self.answers:
                raise bad_request(f"{key[:100]!r} is both answered and declined: choose one")
        if any(type(attempt) is not int for attempt in self.attempts.values()):
            raise bad_request('attempts must give each question\'s `attempt`: send {"ID": 0}')
        return self

    def to_answers(self) -> dict[str, Any]:
        return self.answers | {key: Decline(why) for key, why in self.declines.items()}


class ResumeRequest(Delivery, AnswerRequest):
    pass


class StopRequest(Body):
    reason: Literal["abort", "detach", "rollback"] = Field(examples=["abort"])
    message: str = "asked over HTTP"
    effects: Literal["undo", "keep"] | None = Field(None, description="Only for a rollback.")

    @model_validator(mode="after")
    def _check_effects(self) -> Self:
        if self.effects is not None and self.reason != "rollback":
            raise bad_request("effects goes with a rollback: an abort undoes, and a detach keeps")
        return self


class TryUndosRequest(Body):
    """It has no fields, as all of the run's due undos are tried."""


class DismissUndoRequest(Body):
    key: str = Field(examples=["effect_..."], description="From the `effects` of a record.")


class RunsQuery(Paging):
    session: str | None = None
    user: str | None = None
    status: Status | None = None
    parent: str | None = None
    newest_first: Flag = False
    undo_due: Flag = False


class EventsQuery(Query):
    headers: ClassVar[Mapping[str, str]] = {"Last-Event-ID": "after"}

    after: Annotated[str, AfterValidator(check_bookmark)] = Field(
        "0", description="The `seq` of the last event that was seen, or its `id` in the stream."
    )
    follow: Flag = True
    nested: Flag = Field(False, description=_NESTED)
    arguments: Flag = Field(False, description=_ARGUMENTS)


class MediaQuery(Query):
    seq: Annotated[int, whole_number(1)]
    part: Number = 0
