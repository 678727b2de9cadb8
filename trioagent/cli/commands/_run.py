"""This module has the commands that run an agent: `run` and `resume`."""

import os
from argparse import Namespace
from collections.abc import Awaitable, Callable

from ... import PostgresStore, RunRecord, SQLiteStore
from .._answers import read_answers, split_answers, split_attempts
from .._app import App
from .._console import Console
from .._hints import Hints, this_program
from .._input import decode
from .._outcomes import Exit, Interrupted, UsageError, checking_arguments, exit_code
from .._signals import StopRequests
from .._stores import existing
from .._watch import Watcher


def run(args: Namespace, console: Console, stops: StopRequests) -> int:
    if args.message is None:
        return _chat(args, console, stops)
    if not args.message.strip():
        raise UsageError("MESSAGE is empty: give some text, or leave it out to chat")
    watcher = _load(args, console, stops)
    with checking_arguments():
        block = watcher.runner.start(
            decode(os.fsencode(args.message)),
            session=args.session,
            user=args.user,
            run_id=args.run_id,
        )
    return _run_for_exit_code(lambda: watcher.watch(block), watcher, stops)


def resume(args: Namespace, console: Console, stops: StopRequests) -> int:
    given = split_answers(args.answer, args.decline, "--answer")
    attempts = split_attempts(args.attempt)
    watcher = _load(args, console, stops)
    runner = existing(watcher.runner)
    with checking_arguments():
        block = runner.resume(args.run_id, attempts=attempts)

    async def answer() -> None:
        answers = read_answers(given, (await runner.get(args.run_id)).questions, args.run_id)
        await watcher.watch(runner.resume(args.run_id, answers=answers, attempts=attempts))

    return _run_for_exit_code(answer if given else lambda: watcher.watch(block), watcher, stops)


def _chat(args: Namespace, console: Console, stops: StopRequests) -> int:
    if args.run_id is not None:
        raise UsageError("--run-id names one run, and a chat has many: give a MESSAGE with it")
    watcher = _load(args, console, stops)
    prompting = watcher.input.is_terminal
    last: RunRecord | None = None

    async def converse() -> None:
        nonlocal last
        if prompting:
            console.note("Type a message. Ctrl-D ends the chat.")
        while last is None or last.status == "completed":
            watcher.record = None  # A signal at the prompt is not the last run's outcome.
            if (message := await watcher.input.line("> ")) is None:
                return
            if message.strip():
                session = args.session if last is None else last.session_id
                with checking_arguments():
                    block = watcher.runner.start(message, session=session, user=args.user)
                last = await watcher.watch(block)

    try:
        return _run_for_exit_code(converse, watcher, stops)
    except Interrupted as interruption:
        if console.json or not prompting:
            raise
        return interruption.code  # A person who leaves the prompt has made no error.
    finally:
        # No hint is given after a run that can be resumed, because a new message would abort that
        # run.
        if prompting and watcher.hints and last and watcher.record is None:
            console.note("Go on with this chat:")
            console.note(f"  {watcher.hints.chat(last)}")


def _load(args: Namespace, console: Console, stops: StopRequests) -> Watcher:
    # Paths are settled first, since the app may change folder.
    app, program = App.parse(args.app), this_program()
    with stops.interruptible():
        runner = app.load(args.store)
    hints = None
    if isinstance(runner.store, SQLiteStore):
        hints = Hints(program, app, str(runner.store.path), console.err.encoding)
    elif isinstance(runner.store, PostgresStore):
        hints = Hints(program, app, runner.store.url, console.err.encoding)
    return Watcher(runner, console, stops, hints, args.wait)


def _run_for_exit_code(
    work: Callable[[], Awaitable[object]], watcher: Watcher, stops: StopRequests
) -> int:
    async def entered() -> None:
        async with watcher.runner:
            await work()

    try:
        stops.run(entered)
    except Interrupted:
        if watcher.record is None:
            raise
    return Exit.OK if watcher.record is None else exit_code(watcher.record)
