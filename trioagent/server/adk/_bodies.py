"""This module has the models of the bodies that ADK's clients send, and refuses as ADK does.

They follow ADK's own models, but only as far as trioagent supports those. An unsupported field is
refused only if it asks for something. It is let through if it is null, false or empty, because
clients send many such fields.
"""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError, PydanticKnownError

from ... import File, Image, Text
from .._inputs import Many
from .._run_inputs import check_part_count
from ._parts import Json, camel

_Model = TypeVar("_Model", bound=BaseModel)
# The tag of each kind of part begins with this. pydantic puts tags and field names together in the
# location of an error, and this prefix tells them apart.
_TAG = "is "


class Rejected(Exception):
    """An error as ADK's server gives it."""

    def __init__(self, status: int, detail: object) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail


def invalid(kind: str, place: Sequence[str | int], message: str) -> Rejected:
    return Rejected(422, [{"type": kind, "loc": list(place), "msg": message}])


def unsupported(*place: str | int) -> Rejected:
    where = ".".join(map(str, place))
    return Rejected(400, f"{where:.600} is not supported by trioagent: leave it out")


def check(model: type[_Model], given: object, *within: str) -> _Model:
    """Return a body, or what is `within` one, as `model`. Its first fault is raised."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        fault = error.errors(include_input=False, include_url=False)[0]
    place = [*within, *(step for step in fault["loc"] if not str(step).startswith(_TAG))]
    if isinstance(cause := fault.get("ctx", {}).get("error"), _Unsupported):
        raise unsupported(*place, cause.name)
    raise invalid(fault["type"], ["body", *place], fault["msg"])


def in_camel_case(given: Json) -> Json:
    """Return an object's fields by their names in camelCase. Null stands for absent."""
    return {
        camel(key) if "_" in key else key: value
        for key, value in given.items()
        if value is not None
    }


class _Unsupported(ValueError):
    """The field `name` asks for something."""

    def __init__(self, name: str) -> None:
        super().__init__()  # pydantic fails on a message that has a lone surrogate.
        self.name = name


class _Object(BaseModel):
    """A JSON object whose keys are in camelCase or snake_case."""

    model_config = ConfigDict(strict=True, frozen=True, alias_generator=camel, defer_build=True)
    # The fields that are refused. None stands for all that the model lacks.
    _refused: ClassVar[tuple[str, ...] | None] = None
    _names: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls._names = frozenset(map(camel, cls.model_fields))

    @model_validator(mode="before")
    @classmethod
    def _keep_what_is_supported(cls, given: object) -> Json:
        if not isinstance(given, dict):
            raise PydanticKnownError("dict_type")
        values, names = in_camel_case(given), cls._names
        for name in values if cls._refused is None else cls._refused:
            if values.get(name) and name not in names:
                raise _Unsupported(name)
        return {name: values[name] for name in names if name in values}


def _decode(text: object) -> bytes:
    """Decode base64, which may be standard or URL-safe, with or without padding."""
    if not isinstance(text, str):
        raise PydanticKnownError("string_type")
    text = text.rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise PydanticCustomError("bytes_invalid_encoding", "Data should be valid base64") from None


class _Blob(_Object):
    data: Annotated[bytes, BeforeValidator(_decode)]
    mime_type: str = ""
    # An image has no name, so it may have any value here.
    display_name: Any = None

    def to_part(self) -> Image | File:
        media_type = self.mime_type or "application/octet-stream"
        if media_type.startswith("image/"):
            return Image(self.data, media_type)
        return File(self.data, media_type, name=self.display_name or "file")

    @field_validator("display_name")
    @classmethod
    def _check_name(cls, name: object, info: ValidationInfo) -> object:
        if not (isinstance(name, str) or info.data.get("mime_type", "").startswith("image/")):
            raise PydanticKnownError("string_type")
        return name


def _check_is_image(media_type: str) -> str:
    if not media_type.startswith("image/"):
        raise Rejected(400, "fileData must be an image: send other files as inlineData")
    return media_type


class _Link(_Object):
    mime_type: Annotated[str, AfterValidator(_check_is_image)]
    file_uri: str
    display_name: Any = None


class _FunctionResponse(_Object):
    id: str
    name: Any = None
    response: Json = Field(default_factory=dict)


class ResponsePart(_Object):
    function_response: _FunctionResponse


class _BlobPart(_Object):
    inline_data: _Blob

    def to_part(self) -> Image | File:
        return self.inline_data.to_part()


class _LinkPart(_Object):
    file_data: _Link

    def to_part(self) -> Image:
        return Image(url=self.file_data.file_uri, media_type=self.file_data.mime_type)


class _TextPart(_Object):
    text: str

    def to_part(self) -> Text:
        return Text(self.text)


def _kind_of(part: object) -> str:
    for kind in ("functionResponse", "inlineData", "fileData"):
        if isinstance(part, dict) and kind in part:
            return _TAG + kind
    return _TAG + "text"


def _prepare_parts(parts: object) -> object:
    """Count the parts, and rename their keys, by which their kinds are told apart."""
    if not isinstance(parts, list):
        return parts
    check_part_count(parts)
    return [in_camel_case(part) if isinstance(part, dict) else part for part in parts]


def _check_role(role: str) -> str:
    if role != "user":
        raise Rejected(400, "newMessage.role must be 'user'")
    return role


_Part: TypeAlias = Annotated[
    Annotated[ResponsePart, Tag(_TAG + "functionResponse")]
    | Annotated[_BlobPart, Tag(_TAG + "inlineData")]
    | Annotated[_LinkPart, Tag(_TAG + "fileData")]
    | Annotated[_TextPart, Tag(_TAG + "text")],
    Discriminator(_kind_of),
]


class _Message(_Object):
    role: Annotated[str, AfterValidator(_check_role)] = "user"
    parts: Annotated[Many[_Part], BeforeValidator(_prepare_parts)] = Field(default_factory=list)


class RunBody(_Object):
    _refused = "customMetadata", "serviceTier"

    user_id: str
    session_id: str
    app_name: str = ""
    new_message: _Message | None = None
    state_delta: Json | None = None
    invocation_id: str | None = None
    streaming: bool = False
    function_call_event_id: Any = None


class CreateSessionBody(_Object):
    _refused = "events", "options"

    session_id: str = ""
    state: Json | None = None


class UpdateSessionBody(_Object):
    _refused = ()

    state_delta: Json


class SaveArtifactBody(_Object):
    _refused = ()

    filename: str
    artifact: Json
    custom_metadata: Json | None = None


class _Reference(_Object):
    _refused = ()

    file_uri: str = ""


class Artifact(_Object):
    """What the server reads of an artifact. ADK checks the rest."""

    _refused = ()

    file_data: _Reference | None = None


class Confirmation(_Object):
    confirmed: bool = False
    payload: Any = None
    hint: Any = None


class Verdict(_Object):
    confirmed: bool
    # It is read only with a no.
    reason: Any = None


class Refusal(_Object):
    _refused = ()

    reason: str
