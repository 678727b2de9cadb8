"""This module reads the answers to a run's questions, from the command or from the terminal."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from .. import BadAnswer, Decline, Question
from ._console import Console
from ._input import Input, decode
from ._outcomes import UsageError
from ._sign_in import is_sign_in, prompt_for, to_sign_in
from ._text import question_of

_WORDS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


def split_answers(
    answers: Sequence[str], declines: Sequence[str], what: str
) -> dict[str, str | Decline]:
    """Return the text of each answer, and a `Decline` for each `--decline`, by question id."""
    given: dict[str, str | Decline] = {}
    for word, declined in (*((each, False) for each in answers), *((d, True) for d in declines)):
        key, equals, text = decode(os.fsencode(word)).partition("=")
        if not (key and (equals or declined)):
            form = "--decline takes ID=WHY" if declined else f"{what} takes ID=VALUE"
            raise UsageError(f"{form}: `trioagent show` lists the ids of the questions")
        if key in given:
            raise UsageError(f"this command names {key} twice: give each question one answer")
        given[key] = Decline(text) if declined else text
    return given


def split_attempts(words: Sequence[str]) -> dict[str, int]:
    """Return the number of each `--attempt`, by question id."""
    attempts: dict[str, int] = {}
    for word in words:
        key, _, number = decode(os.fsencode(word)).partition("=")
        if not re.fullmatch(r"[0-9]{1,9}", number):
            raise UsageError("--attempt takes ID=N: `trioagent show --json` has each attempt")
        if key in attempts:
            raise UsageError(f"--attempt names {key} twice: give each question one attempt")
        attempts[key] = int(number)
    return attempts


def read_answers(
    given: Mapping[str, str | Decline], questions: Iterable[Question], run_id: str
) -> dict[str, Any]:
    """Read each text as its question needs it. The runner refuses those that have no question."""
    answers = {
        key: _to_value(each) if isinstance(each, str) else each for key, each in given.items()
    }
    for question in questions:
        if not isinstance(text := given.get(question.id), str):
            continue
        if is_sign_in(question):
            answers[question.id] = to_sign_in(question, text, answers[question.id])
        elif question.kind == "confirm":
            answers[question.id] = _to_choice(text)
            if answers[question.id] is None:
                raise BadAnswer(
                    f"{question.tool} waits to be confirmed: answer {question.id} with yes or no",
                    run_id=run_id,
                )
    return answers


async def ask(question: Question, console: Console, typed: Input) -> tuple[Question, Any] | None:
    """Return the question and its answer, or None if it is put off. Raises `EOFError`."""
    console.note(f"? {question_of(question)}")
    confirming, is_secret = question.kind == "confirm", is_sign_in(question)
    if confirming:
        prompt = "Run it? (yes/no, or Enter for later) "
    else:
        prompt = f"{prompt_for(question) if is_secret else 'JSON or text'} (or Enter for later): "
    while True:
        line = await typed.line(prompt, is_secret=is_secret)
        if line is None:
            raise EOFError
        if not line.strip():
            return None
        if is_secret:
            return question, to_sign_in(question, line, _to_value(line))
        if not confirming:
            return question, _to_value(line)
        if (choice := _to_choice(line)) is not None:
            return question, choice


def question_key(question: Question) -> tuple[str, str, int]:
    """Return what tells questions apart. The id does not, as one call can ask several in turn."""
    return question.id, question.kind, question.attempt


def _to_choice(text: str) -> bool | Decline | None:
    """Read a yes, a no, or a no with its reason, as in "no: too much"."""
    word, _, why = text.partition(":")
    choice = _WORDS.get(word.strip().lower())
    if not why.strip():
        return choice
    return Decline(why.strip()) if choice is False else None


def _to_value(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=_not_json)
    return text


def _not_json(word: str) -> NoReturn:
    raise ValueError(word)
