"""This module says what both protocols tell a person about a question."""

import json
from datetime import UTC, datetime
from typing import Any

from ._turn import Asked


def about(asked: Asked) -> dict[str, Any]:
    """Return a question's fields. The arguments include the defaults, which a yes also covers."""
    question = asked.question
    return {
        "kind": question.kind,
        "toolCallId": question.under or (asked.call.id if asked.call else None),
        "tool": question.tool,
        "args": question.args if question.full_args is None else question.full_args,
        "details": question.details,
        "expiresAt": question.deadline and datetime.fromtimestamp(question.deadline, UTC),
    }


def in_words(asked: Asked) -> str:
    """Return the question as text, in which JavaScript cannot round a long number."""
    question = asked.question
    if question.kind == "confirm":
        return f"Run {question.tool} with {json.dumps(about(asked)['args'], ensure_ascii=False)}?"
    if isinstance(question.details, str):
        return question.details
    details = "" if question.details is None else json.dumps(question.details, ensure_ascii=False)
    return f"{question.tool} waits for an answer. {details}".rstrip()
