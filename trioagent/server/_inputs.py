"""This module checks the fields of a body and the parameters of a query."""

import base64
import numbers
from collections.abc import Collection, Mapping, Sized
from typing import Any

import attrs
from starlette.requests import Request

from .. import Decline, File, Image, Text
from ._errors import bad_request, checking_request

MAX_LINGER = 3600
# This is the runner's own limit. The server checks it first, to spare itself reading each part.
_MAX_PARTS = 10_000

_KINDS = {
    str: "a string",
    bool: "true or false",
    numbers.Real: "a number",
    dict: "an object",
    list: "a list",
}
_PARTS: dict[str, Any] = {"Text": Text, "Image": Image, "File": File}
_ACTIONS = ("events", "tree", "stop", "resume")
_LARGEST_NUMBER = 2**31 - 1


def fields(body: Mapping[str, Any], **kinds: type | tuple[type, ...]) -> dict[str, Any]:
    """Return the fields that are not null. An unknown one is refused, as it may be a typo."""
    for name, value in body.items():
        if name not in kinds:
            raise bad_request(f"the field {name[:100]!r} is unknown: use {', '.join(kinds)}")
        kind = kinds[name]
        if value is not None and not isinstance(value, kind):
            wanted = kind if isinstance(kind, tuple) else (kind,)
            raise bad_request(f"{name} must be {' or '.join(_KINDS[each] for each in wanted)}")
    return {name: value for name, value in body.items() if value is not None}


def choice(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise bad_request(f"{name} must be one of {', '.join(choices)}")
    return value


def to_message(message: str | list[Any] | None) -> str | list[Any]:
    if not message:
        raise bad_request('the body has no message: send {"message": "..."}')
    if isinstance(message, str):
        return message
    check_part_count(message)
    return [_to_part(part) for part in message]


def to_answers(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a body's `answers` and `declines` as one mapping.

    They are two fields because any JSON value may be an answer.
    """
    answers = dict(given.get("answers", {}))
    for key, why in given.get("declines", {}).items():
        if not isinstance(why, str):
            raise bad_request('declines must give each reason as a string: send {"ID": "why"}')
        if key in answers:
            raise bad_request(f"{key[:100]!r} is both answered and declined: choose one")
        answers[key] = Decline(why)
    return answers


def check_part_count(parts: Sized) -> None:
    if len(parts) > _MAX_PARTS:
        raise bad_request(
            f"the message has {len(parts):,} parts, over the limit of {_MAX_PARTS:,}: "
            "join its texts, or send the data as a file"
        )


def _to_part(part: object) -> object:
    if not isinstance(part, dict):
        return part
    given = dict(part)
    kind = _PARTS[choice("a part's type", str(given.pop("type", "")), _PARTS)]
    given = fields(given, **dict.fromkeys(attrs.fields_dict(kind), str))
    for field in attrs.fields(kind):
        if field.default is attrs.NOTHING and field.name not in given:
            raise bad_request(f"a {kind.__name__} part needs {field.name}")
    if "data" in given:
        try:
            given["data"] = base64.b64decode(given["data"], validate=True)
        except ValueError:
            raise bad_request("a part's data must be in base64") from None
    with checking_request():
        return kind(**given)


def check_addressable(run_id: str) -> None:
    """Refuse an id that no URL would lead to, since nobody could then read or stop its run."""
    first, *rest = run_id.split("/")
    if not run_id.isprintable() or {first, *rest} & {".", ".."} or (rest and rest[-1] in _ACTIONS):
        raise bad_request(f"the run_id {run_id[:100]!r} cannot be part of a URL: choose another")


def text(request: Request, name: str) -> str | None:
    return request.query_params.get(name) or None


def flag(request: Request, name: str, *, default: bool) -> bool:
    value = text(request, name)
    if value is None:
        return default
    return choice(name, value.lower(), ("true", "false", "1", "0")) in ("true", "1")


def number(name: str, value: str, least: int = 0, most: int = _LARGEST_NUMBER) -> int:
    if not (value.isdecimal() and len(value) <= 10 and least <= int(value) <= most):
        raise bad_request(f"{name} must be a whole number from {least} to {most}")
    return int(value)


def page_size(request: Request) -> int:
    return number("limit", text(request, "limit") or "100", 1, 1000)
