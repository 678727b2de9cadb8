"""This module has the base classes of the models of requests, and the errors for bad requests.

A route's model is both its check and its entry in /openapi.json, so the two cannot disagree.
pydantic would list every fault of a body, which for a large one takes longer than a run does. So
these models stop at an object's first unknown field, and `Many` stops at a list's first bad item.

A `str` field with a length or a pattern refuses lone surrogates, whereas a plain one takes them.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails
from starlette.requests import Request

from ._errors import bad_request

_Item = TypeVar("_Item")
_Input = TypeVar("_Input", bound=BaseModel)

_LARGEST_NUMBER = 2**31 - 1
_LONGEST_ECHO = 100
# What a value must be, by the type of pydantic's error.
_KINDS = {
    "string_type": "a string",
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "list_type": "a list",
    "dict_type": "an object",
    "model_type": "an object",
    "model_attributes_type": "an object",
    "string_unicode": "valid Unicode",
    "none_required": "null",
}


class _Refused(ValueError):
    """What is wrong with one field of the object that is being checked."""

    def __init__(self, name: str, why: str) -> None:
        super().__init__(why)
        self.name = name


class Body(BaseModel):
    """A JSON object of a request. Null stands for absent, and no value is converted to fit.

    An unknown field is refused, because it may be a typo. If a field is missing, the error shows
    the first of its `examples`. The text of a validator's `ValueError` is put after the field's
    name, so it should read like "must be in base64".
    """

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", defer_build=True)
    _names: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls._names = tuple(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _keep_what_is_given(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        names = cls._names
        if cls.model_config["extra"] == "forbid":
            for name in given:
                if name not in names:
                    remedy = f"use {', '.join(names)}" if names else "this route takes no fields"
                    raise _Refused(name, f"is unknown: {remedy}")
        return {name: given[name] for name in names if given.get(name) is not None}


class OpenBody(Body):
    """An object of another project's protocol, whose clients may add fields. Those are dropped."""

    model_config = ConfigDict(extra="ignore")


class Query(OpenBody):
    """The parameters of a URL. An empty one is absent, and all are text until a type reads them."""

    # Headers that take the place of a parameter, with the name of each one's field.
    headers: ClassVar[Mapping[str, str]] = {}


def _to_flag(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError("must be one of true, false, 1, 0")
    return text.lower() in ("true", "1")


def whole_number(least: int, most: int = _LARGEST_NUMBER) -> BeforeValidator:
    """Return the annotation that reads an `int` of a `Query`."""

    def read(text: str) -> int:
        if not (text.isdecimal() and len(text) <= 10 and least <= int(text) <= most):
            raise ValueError(f"must be a whole number from {least} to {most}")
        return int(text)

    return BeforeValidator(read, json_schema_input_type=Annotated[int, Field(ge=least, le=most)])


Many: TypeAlias = Annotated[list[_Item], Field(fail_fast=True)]
# These three are for the fields of a `Query`.
Flag: TypeAlias = Annotated[bool, BeforeValidator(_to_flag)]
Number: TypeAlias = Annotated[int, whole_number(0)]
PageSize: TypeAlias = Annotated[int, whole_number(1, 1000)]


class Paging(Query):
    """The parameters that choose one page of a list."""

    limit: PageSize = 100
    after: str | None = Field(None, description="The `next` of the page before.")


# This is the type of the `next` field of each page of a list.
NextPage: TypeAlias = Annotated[
    str | None, Field(description="The `after` of the next page, if any.")
]


def read_query(model: type[_Input], request: Request) -> _Input:
    """Return a request's parameters as `model`, or raise the 400 that says what is wrong."""
    given = {name: value for name, value in request.query_params.items() if value}
    labels = {}
    for header, name in getattr(model, "headers", {}).items():
        if value := request.headers.get(header):
            given[name], labels[name] = value, header
    return check(model, given, "the query", labels)


def check(
    model: type[_Input], given: object, what: str = "the body", labels: Mapping[str, str] = {}
) -> _Input:
    """Return parsed JSON as `model`, or raise the 400 that says what is wrong."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        faults = error.errors(include_input=False, include_url=False)
    # A union gives one fault for each of its choices. The deepest fault belongs to the choice that
    # the client meant.
    places = [_place_of(fault, given) for fault in faults]
    near = [(p, f) for p, f in zip(places, faults, strict=True) if p[:1] == places[0][:1]]
    place = max((place for place, _ in near), key=len)
    faults = [fault for each, fault in near if each == place]
    fault = next((each for each in faults if each["type"] not in _KINDS), None)
    name = _spell(place) or what
    name = labels.get(name, name)
    if fault is None:
        kinds = dict.fromkeys(_KINDS[each["type"]] for each in faults)
        raise bad_request(f"{name} must be {' or '.join(kinds)}")
    if fault["type"] == "missing":
        raise bad_request(_missing(model, place, what))
    raise bad_request(_explain(fault, name, place))


def _place_of(fault: ErrorDetails, given: Any) -> list[str | int]:
    """Return the keys that lead to a fault, without pydantic's names for a union's choices."""
    is_missing = fault["type"] == "missing"
    place = []
    for step in fault["loc"][:-1] if is_missing else fault["loc"]:
        is_key = isinstance(given, dict) and step in given
        if is_key or (isinstance(given, list) and isinstance(step, int)):
            place.append(step)
            given = given[step]
    return [*place, fault["loc"][-1]] if is_missing else place


def _spell(place: list[str | int]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:_LONGEST_ECHO]}" for step in place)
    return "".join(steps).removeprefix(".")


def _missing(model: type[BaseModel], place: list[str | int], what: str) -> str:
    *holder, name = place
    if holder:
        return f"{_spell(holder)} needs {name}"
    for own_name, field in model.model_fields.items():
        if name == (field.alias or own_name) and field.examples:
            example = f'{{"{name}": "{field.examples[0]}"}}'
            return f"{what} has no {name}: send {example}"
    return f"{what} needs {name}"


def _explain(fault: ErrorDetails, name: str, place: list[str | int]) -> str:
    context = fault.get("ctx", {})
    match fault["type"], context.get("error"):
        case _, _Refused() as error:
            within = f" of {name}" if place else ""
            return f"the field {error.name[:_LONGEST_ECHO]!r}{within} {error}"
        case "value_error", error:
            return f"{name} {error}"
        case "literal_error", _:
            return f"{name} must be one of {_choices(context['expected'])}"
        case "union_tag_invalid", _:
            # pydantic's own message has the whole of the tag that was sent.
            tag = _choices(context["discriminator"])
            return f"{name}.{tag} must be one of {_choices(context['expected_tags'])}"
        case "union_tag_not_found", _:
            return f"{name} needs {_choices(context['discriminator'])}"
    return f"{name} " + re.sub(r"^\w+ should", "must", fault["msg"])


def _choices(quoted: str) -> str:
    return quoted.replace("' or '", "', '").replace("'", "")
