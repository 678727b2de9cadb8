"""This module is the `answer` command, which stores answers and runs nothing."""

import os
from argparse import Namespace

from ... import Runner, RunRecord
from .._answers import read_answers, split_answers, split_attempts
from .._console import Console
from .._hints import command_for
from .._outcomes import Exit, UsageError
from .._sign_in import is_sign_in
from .._signals import StopRequests
from .._stores import with_store
from .._text import question_of
from .._tree import open_questions, read_tree

_KEY_VARIABLE = "TRIOAGENT_SECRET_KEY"


def answer(args: Namespace, console: Console, stops: StopRequests) -> int:
    if not (given := split_answers(args.answers, args.decline, "an answer")):
        raise UsageError("give an ID=VALUE or a --decline ID=WHY: `trioagent show` lists the ids")
    attempts = split_attempts(args.attempt)

    async def store(runner: Runner) -> RunRecord:
        questions = list(open_questions(await read_tree(runner, args.run_id)))
        for question in questions:
            is_secret = is_sign_in(question) and isinstance(given.get(question.id), str)
            if is_secret and not os.environ.get(_KEY_VARIABLE, "").strip():
                raise UsageError(
                    f"{question.id} is a sign-in, whose answer is stored encrypted, and no other "
                    f"process could read it: give this command and the workers the same "
                    f"{_KEY_VARIABLE}, which `openssl rand -hex 32` makes"
                )
        answers = read_answers(given, questions, args.run_id)
        return await runner.answer(args.run_id, answers, attempts=attempts)

    record = with_store(args.store, stops, store)
    if console.json:
        console.send(record)
    else:
        what = "the answer" if len(given) == 1 else f"{len(given)} answers"
        console.say(f"Stored {what} for run {record.id}.")
    for question in record.questions:
        console.note(f"Still open: {question.id}: {question_of(question)}")
    resume = command_for("resume", "APP", record.id, store=args.store)
    if record.parent_id is None and record.status == "waiting":
        console.note(f"A worker will go on with it. To do that here: {resume}")
    elif record.parent_id is None and record.status in ("detached", "failed"):
        console.note(f"It is {record.status}. To go on with it: {resume}")
    return Exit.OK
