"""This module checks a message of answers against the open questions, and makes replies of it."""

import json
import logging
from typing import Any

from ._payloads import KEPT_TEXT, Reply

# The store refuses a value that is nested more than 100 deep.
_MAX_DEPTH = 150


class OpenQuestions:
    """The questions that have no answer yet, by call id."""

    def __init__(self, questions: list[dict[str, Any]]) -> None:
        self.by_id = {each["call_id"]: each for each in questions}

    def fault(self, answers: object) -> str | None:
        """Return why `answers` cannot be accepted, if there is a reason."""
        if not isinstance(answers, dict) or not answers:
            return "answers must be a dict by call id, with one or more in it"
        for call_id, value in answers.items():
            if (question := self.by_id.get(call_id)) is None:
                ids = ", ".join(self.by_id)[:KEPT_TEXT]
                still = f"the open ones are {ids}" if ids else "none is open"
                return (
                    f"no open question is {call_id!r:.100}: it is unknown or answered, and {still}"
                )
            if question["kind"] == "confirm" and not isinstance(value, bool):
                return (
                    f"{question['tool']} waits to be confirmed: answer {call_id} with True or "
                    f"False, not a {type(value).__name__}"
                )
        return None

    def accept(self, answers: Any, log: logging.Logger | logging.LoggerAdapter[Any]) -> list[Reply]:
        """Close the questions that `answers` is for. If one is bad, log it and close none."""
        if fault := self.fault(answers):
            log.warning("an answer was dropped: %s", fault)
            return []
        return [
            Reply(call_id, self.by_id.pop(call_id)["attempt"], value)
            for call_id, value in answers.items()
        ]


def limit_depth(answers: dict[str, Any]) -> dict[str, Any]:
    """Replace each value that is too deep to encode with one that the store refuses just the same.

    Otherwise a `RecursionError` would fail the workflow.
    """
    return {
        call_id: json.loads("[" * _MAX_DEPTH + "]" * _MAX_DEPTH) if _too_deep(value) else value
        for call_id, value in answers.items()
    }


def _too_deep(value: object) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        level = [
            item
            for each in level
            if isinstance(each, (dict, list))
            for item in (each.values() if isinstance(each, dict) else each)
        ]
        if not level:
            return False
    return True
