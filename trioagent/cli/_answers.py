"""This module reads the answers to a run's questions, from `--answer` or from the terminal."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from .. import BadAnswer, Question, RunRecord
from ._console import Console
from ._input import Input, decode
from ._outcomes import UsageError
from ._text import question_of

_WORDS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


def split_answers(flags: Sequence[str]) -> dict[str, str]:
    """Return the text of each `--answer`, by call id."""
    texts: dict[str, str] = {}
    for flag in flags:
        call_id, equals, text = decode(os.fsencode(flag)).partition("=")
        if not (call_id and equals):
            raise UsageError("--answer takes CALL_ID=VALUE: `trioagent show` lists the call ids")
        if call_id in texts:
            raise UsageError(f"--answer names {call_id} twice: give each question one answer")
        texts[call_id] = text
    return texts


def read_answers(texts: Mapping[str, str], record: RunRecord) -> dict[str, Any]:
    """Read each text as its question needs it. `resume` refuses those that have no question."""
    answers = {call_id: _to_value(text) for call_id, text in texts.items()}
    for question in record.questions:
        if question.kind == "confirm" and question.call_id in texts:
            answers[question.call_id] = _to_choice(texts[question.call_id])
            if answers[question.call_id] is None:
                raise BadAnswer(
                    f"{question.tool} waits to be confirmed: answer {question.call_id} with "
                    "yes or no",
                    run_id=record.id,
                )
    return answers


async def ask(question: Question, console: Console, typed: Input) -> tuple[Question, Any] | None:
    """Return the question and its answer, or None if it is put off. Raises `EOFError`."""
    console.note(f"? {question_of(question)}")
    confirming = question.kind == "confirm"
    prompt = "Run it? (yes/no, or Enter for later) "
    while True:
        line = await typed.line(prompt if confirming else "JSON or text (or Enter for later): ")
        if line is None:
            raise EOFError
        if not line.strip():
            return None
        if not confirming:
            return question, _to_value(line)
        if (choice := _to_choice(line)) is not None:
            return question, choice


def question_key(question: Question) -> tuple[str, str, int]:
    """Return what tells questions apart. The call id does not, as one call can ask several."""
    return question.call_id, question.kind, question.attempt


def _to_choice(text: str) -> bool | None:
    return _WORDS.get(text.strip().lower())


def _to_value(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=_not_json)
    return text


def _not_json(word: str) -> NoReturn:
    raise ValueError(word)
