"""This module formats values for a person to read.

It escapes control characters, so that nothing a model or a user wrote can steer the terminal.
"""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from time import time as unix_time

from .. import Event, Question, RunRecord, ToolCall, ToolReport, ToolResult
from ._sign_in import SIGN_IN, oauth_of

# These are the control characters other than tab and newline, line separators, bidi overrides and
# isolates, and surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BRIEF = 100
_WANTS = {"confirm": "asks to run", "result": "needs the result of", "input": "needs input for"}
# ADK asks a person by calling this, which is no tool.
_REQUEST_INPUT = "adk_request_input"


def as_text(text: str) -> str:
    text = text.replace("\r\n", "\n")
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def as_line(text: str) -> str:
    return as_text(text).replace("\n", r"\n").replace("\t", r"\t")


def brief(text: str) -> str:
    return text if len(text) <= _BRIEF else text[: _BRIEF - 3] + "..."


def time_of(time: datetime | float) -> str:
    """Return a time, or a Unix time, on this machine's clock."""
    moment = time if isinstance(time, datetime) else datetime.fromtimestamp(time, UTC)
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def is_live(record: RunRecord) -> bool:
    return record.status in ("queued", "running", "stopping")


def is_asleep(record: RunRecord) -> bool:
    """Whether a run rests, and needs no person in order to go on."""
    return record.status == "waiting" and not record.questions


def has_expired(question: Question) -> bool:
    """Whether its time is over. It stays open in the store until a worker has seen that."""
    return question.deadline is not None and question.deadline <= unix_time()


def status_of(record: RunRecord) -> str:
    if record.wakes_at is not None and is_asleep(record):
        return f"waiting (asleep until {time_of(record.wakes_at)})"
    if is_asleep(record):
        return "waiting (answered, for a worker)"
    if record.reason is None:
        return record.status
    why = f"{type(record.reason).__name__}: {record.reason.message}".removesuffix(": ")
    return f"{record.status} ({why})"


def call_of(call: ToolCall) -> str:
    return f"{call.name}({brief(arguments_of(call.args))})"


def question_of(question: Question) -> str:
    """Return the question in full, with nothing invisible, as a person approves what they see."""
    text = f"{question.author} {adk_request_of(question) or _request_of(question)}"
    if question.deadline is not None:
        text += (
            f" ({'expired' if has_expired(question) else 'expires'} {time_of(question.deadline)})"
        )
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _request_of(question: Question) -> str:
    wants = _WANTS.get(question.kind, "needs an answer for")
    # A confirmation holds for the defaults too, so they are part of what is approved.
    args = question.args if question.full_args is None else question.full_args
    text = f"{wants} {question.tool}({arguments_of(args)})"
    return text if question.details is None else f"{text}: {value_of(question.details)}"


def adk_request_of(question: Question) -> str | None:
    """Word ADK's request for input or for a sign-in, or return None for any other question."""
    if question.tool not in (_REQUEST_INPUT, SIGN_IN) or not isinstance(question.details, dict):
        return None
    message, details = question.args.get("message"), question.details
    if question.tool == SIGN_IN:
        how = " ".join(str(each) for each in (message, oauth_of(question).get("authUri")) if each)
        return f"asks you to sign in: {how or value_of(details)}"
    text = f"asks: {message}" if message else "asks for input"
    if details.get("payload") is not None:
        text += f" {value_of(details['payload'])}"
    if details.get("response_schema") is not None:
        text += f" (the answer's schema is {value_of(details['response_schema'])})"
    return text


def arguments_of(args: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value_of(value)}" for name, value in args.items())


def result_of(result: ToolResult | ToolReport) -> str:
    if result.error_code is None:
        return brief(value_of(result.value))
    return f"{result.error_code}: {brief(str(result.value))}"


def value_of(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def has_ended(event: Event) -> bool:
    """Whether this is the last report of a background call."""
    return isinstance(event, ToolReport) and event.status != "running"
