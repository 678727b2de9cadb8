"""This module checks a message of answers against the open questions, and makes replies of it.

Temporal's sandbox replaces `isinstance` and `issubclass` with far slower functions, so the loops
over an answer's values do without them.
"""

import contextlib
import gc
import itertools
import json
import logging
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from trioagent import Decline

from ._payloads import DECLINE, KEPT_TEXT, Encoded, Reply

# The store refuses a value that is nested more than 100 deep, so this limit costs no answer.
_MAX_DEPTH = 150

_SIGN_IN = "adk_request_credential"


class OpenQuestions:
    """The questions that have no answer yet, by id.

    A message can name a question in two ways: by its id, or as `ID@ATTEMPT`. An answer under the
    second name is refused once the question has been asked again.
    """

    def __init__(self, questions: list[dict[str, Any]]) -> None:
        self.by_id = {id_of(each): each for each in questions}
        self._ids = ids_by_name(questions)

    def unexpired(self, now: datetime) -> list[dict[str, Any]]:
        return [each for each in self.by_id.values() if not _has_expired(each, now)]

    def can_expire(self, names: Iterable[str]) -> bool:
        return any((self._named(each) or {}).get("deadline") for each in names)

    def _named(self, name: str) -> dict[str, Any] | None:
        return self.by_id.get(self._ids.get(name, name))

    def fault(self, answers: object, now: datetime | None = None) -> str | None:
        """Return why `answers` cannot be accepted, or None if they can.

        Only an update gives `now`. For a signal, it is left to the store to refuse an answer that
        is late.
        """
        if not isinstance(answers, dict) or not answers:
            return "answers must be a dict by the question's id, with one or more in it"
        for key, given in answers.items():
            if (question := self._named(key)) is None:
                if (asked_again := str(key).rpartition("@")[0]) in self.by_id:
                    return f"that attempt of {asked_again} is not open: read the questions again"
                ids = ", ".join(self.by_id)[:KEPT_TEXT]
                still = f"the open ones are {ids}" if ids else "none is open"
                return f"no open question is {key!r:.100}: it is unknown or answered, and {still}"
            if key != id_of(question) and id_of(question) in answers:
                return f"this message names {id_of(question)} twice: give it one answer"
            if now is not None and _has_expired(question, now):
                return (
                    f"the question {key} of {question['tool']} expired at {question['deadline']}, "
                    "so the run goes on without an answer: have it ask again"
                )
            try:
                value = to_value(given)
            except TypeError:
                return f"the reason for declining {key} must be a string"
            # Only an update is refused for this. Temporal does not store a refused update, whereas
            # a signal is in the history already.
            if now and question["tool"] == _SIGN_IN and not isinstance(value, Decline):
                return (
                    f"{key} is a sign-in, whose answer Temporal's history would keep in the clear: "
                    "give it with runner.answer, or `trioagent answer`"
                )
            if question["kind"] == "confirm" and not isinstance(value, bool | Decline):
                kind = value.kind if isinstance(value, Encoded) else type(value)
                return (
                    f"{question['tool']} waits to be confirmed: answer {key} with True or "
                    f"False, not a {kind.__name__}"
                )
        return None

    def accept(self, answers: Any, log: logging.Logger | logging.LoggerAdapter[Any]) -> list[Reply]:
        """Close the questions that `answers` is for. If one is bad, log it and close none."""
        if fault := self.fault(answers):
            log.warning("an answer was dropped: %s", fault)
            return []
        closed = [(self.by_id.pop(self._ids[key]), value) for key, value in answers.items()]
        return [Reply(id_of(question), question["attempt"], value) for question, value in closed]


def id_of(question: dict[str, Any]) -> str:
    """Return the id that a question is answered by. Old histories have only its `call_id`."""
    return str(question.get("id") or question["call_id"])


def ids_by_name(questions: list[dict[str, Any]]) -> dict[str, str]:
    """Return each name by which a message may answer one of these questions, with its id."""
    with_attempts = {f"{id_of(each)}@{each['attempt']}": id_of(each) for each in questions}
    return with_attempts | {each: each for each in map(id_of, questions)}


def to_declines(reasons: Any) -> Any:
    """Return the answers that decline some questions, given the reason for each."""
    if not isinstance(reasons, dict):
        return reasons
    return {key: {DECLINE: why} for key, why in reasons.items()}


def to_value(given: Any) -> Any:
    """Return an answer as a runner takes it, with a `Decline` for the JSON that stands for one."""
    return Decline(given[DECLINE]) if _is_decline(given) else given


def _is_decline(given: Any) -> bool:
    return _nests(type(given)) and len(given) == 1 and DECLINE in given and isinstance(given, dict)


def _has_expired(question: dict[str, Any], now: datetime) -> bool:
    deadline = question.get("deadline")
    return deadline is not None and datetime.fromisoformat(deadline) <= now


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Put off garbage collection until the decoded answers have been freed.

    Only the thread that paused the collector resumes it. Otherwise tasks that overlap could put it
    off for ever.
    """
    was_enabled = gc.isenabled()
    try:
        if was_enabled:
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def to_held(answers: dict[str, Any]) -> dict[str, Any]:
    """Turn each list or dict among the answers into text, so that it is never walked again."""
    return {
        key: _to_held(value) if _nests(type(value)) else value for key, value in answers.items()
    }


def _to_held(value: object) -> object:
    if _is_too_deep(value):
        # To encode this value could raise `RecursionError`, which would fail the workflow. So it is
        # replaced by a simple value that the store will refuse for the same reason.
        return Encoded(json.loads("[" * _MAX_DEPTH + "]" * _MAX_DEPTH))
    return value if _is_decline(value) else Encoded(value)


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        kinds = set(map(type, level))
        if not (nesting := set(filter(_nests, kinds))):
            return False
        if nesting != kinds:
            level = list(itertools.compress(level, map(nesting.__contains__, map(type, level))))
        # This gives all the items of those lists and dicts, with no loop in Python.
        level = gc.get_referents(*level)
    return bool(level)


def _nests(kind: type) -> bool:
    return dict in kind.__mro__ or list in kind.__mro__
