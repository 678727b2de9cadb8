"""This module digs a server's complaint out of an error, which each server wraps in its own way.

A gateway puts words of its own on the outside, and the provider's error somewhere within, often
as a string of JSON. Only the fields that explain are read: some errors also echo the request, and
the user's words must not be taken for the server's.
"""

import json
import re
from typing import Any

import attrs

# These fields hold words or another error. The outer words come first.
_EXPLAINING = (
    *("message", "Message", "msg", "error", "errors", "error_description", "detail", "details"),
    *("innererror", "inner_error", "metadata", "raw", "reasons", "cause", "fieldViolations"),
    *("description", "originalMessage", "error_msg", "base_resp", "status_msg"),
)
_LABELS = ("code", "type", "status", "status_code", "statusCode", "http_status_code", "error_type")
_SECONDS = {"ms": 0.001, "milli": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}
_DURATION = rf"([0-9]{{1,9}}(?:\.[0-9]+)?) ?({'|'.join(_SECONDS)})"
_MAX_DEPTH = 12
_MAX_ITEMS = 8


@attrs.define(repr=False)
class Complaint:
    """What an error says. All of it is foreign text, which may hold a secret.

    `labels` are its codes and types in lower case, `param` is the field of the request that it
    blames, and `wait` is the seconds after which it says to try again. `generation` is what the
    model wrote, if that is what the server has rejected.
    """

    sentences: list[str] = attrs.Factory(list)
    labels: list[str] = attrs.Factory(list)
    param: str = ""
    wait: float = 0.0
    generation: str = ""

    @property
    def words(self) -> str:
        return ": ".join(self.sentences)


def read_complaint(error: object) -> Complaint:
    """Read the text of a response's body, or an error that is already parsed."""
    complaint = Complaint()
    if isinstance(error, str) and error.lstrip().startswith("<"):
        title = re.search(r"<title>([^<]*)</title>", error, re.IGNORECASE)
        complaint.sentences.append(f"an HTML page, {title[1]}" if title else "an HTML page")
        return complaint
    _gather(error, complaint, _MAX_DEPTH)
    if error and not complaint.sentences:
        whole = error if isinstance(error, str) else json.dumps(error, ensure_ascii=False)
        complaint.sentences.append(whole)
    complaint.wait = complaint.wait or _wait_in(complaint.words.lower())
    return complaint


def _wait_in(words: str) -> float:
    """Return the seconds in the likes of "try again in 7m12.5s" and "retry after 2 minutes"."""
    found = re.search(rf"(?:try again|retry) (?:in|after) ((?:{_DURATION}){{1,3}})", words)
    terms = re.findall(_DURATION, found[1]) if found else []
    return sum(float(number) * _SECONDS[unit] for number, unit in terms)


def _gather(error: object, complaint: Complaint, depth: int) -> None:
    if depth == 0:
        return
    if isinstance(error, str):
        if inner := _parse(error):
            _gather(inner, complaint, depth - 1)
        elif error.strip() and error not in complaint.words:
            complaint.sentences.append(error)
    elif isinstance(error, list):
        for item in error[:_MAX_ITEMS]:
            _gather(item, complaint, depth - 1)
    elif isinstance(error, dict):
        _note_labels(error, complaint)
        if isinstance(place := error.get("loc"), list):  # This is Pydantic's form.
            complaint.sentences.append(f"{'.'.join(map(str, place))}: {error.get('msg')}")
            return
        for key in _EXPLAINING:
            _gather(error.get(key), complaint, depth - 1)


def _note_labels(error: dict[str, Any], complaint: Complaint) -> None:
    labels = (error.get(key) for key in _LABELS)
    complaint.labels += [str(label).lower() for label in labels if isinstance(label, str | int)]
    if isinstance(param := error.get("param"), str):
        complaint.param = param
    if isinstance(generation := error.get("failed_generation"), str):
        complaint.generation = generation
    if delay := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)s", str(error.get("retryDelay"))):
        complaint.wait = float(delay[1])


def _parse(text: str) -> object:
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None
