"""The commands that run an agent: `run` and `resume`."""

import os
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import BinaryIO

import trio

from .. import Runner, RunRecord, SQLiteStore
from ._app import App
from ._console import Console
from ._hints import Hints, this_program
from ._outcomes import Exit, Interrupted, UsageError, checking_arguments, exit_code
from ._stops import Stops
from ._stores import existing, reader_of
from ._watch import Watcher


def run(args: Namespace, console: Console, stops: Stops) -> int:
    if args.message is None:
        return _chat(args, console, stops)
    if not args.message.strip():
        raise UsageError("MESSAGE is empty: give some text, or leave it out to chat")
    runner, hints = _load(args, console, stops)
    with checking_arguments():
        message = _decode(os.fsencode(args.message))
        block = runner.start(message, session=args.session, user=args.user, run_id=args.run_id)
    watcher = Watcher(console, stops, hints)
    return _attend(runner, lambda: watcher.watch(block), watcher, stops)


def resume(args: Namespace, console: Console, stops: Stops) -> int:
    runner, hints = _load(args, console, stops)
    with checking_arguments():
        block = existing(runner).resume(args.run_id)
    watcher = Watcher(console, stops, hints)
    return _attend(runner, lambda: watcher.watch(block), watcher, stops)


def _chat(args: Namespace, console: Console, stops: Stops) -> int:
    if args.run_id is not None:
        raise UsageError("--run-id names one run, and a chat has many: give a MESSAGE with it")
    runner, hints = _load(args, console, stops)
    watcher = Watcher(console, stops, hints)
    prompting = os.isatty(0) and console.err.is_terminal
    last: RunRecord | None = None

    async def converse() -> None:
        nonlocal last
        # Not `sys.stdin`, whose lock Python needs at exit, when a thread may still be reading.
        stdin = open(0, "rb", closefd=False)  # noqa: ASYNC230, SIM115
        if prompting:
            console.note("Type a message. Ctrl-D ends the chat.")
        while last is None or last.status == "completed":
            watcher.record = None  # A signal at the prompt is not the last run's outcome.
            if (message := await _next_message(stdin, console, prompting)) is None:
                return
            session = args.session if last is None else last.session_id
            with checking_arguments():
                block = runner.start(message, session=session, user=args.user)
            last = await watcher.watch(block)

    try:
        return _attend(runner, converse, watcher, stops)
    except Interrupted as interruption:
        if console.json or not prompting:
            raise
        return interruption.code  # A person who leaves the prompt has made no error.
    finally:
        # Not after a run that can be resumed, which a new message would abort.
        if prompting and hints and last and watcher.record is None:
            console.note("Go on with this chat:")
            console.note(f"  {hints.chat(last)}")


async def _next_message(stdin: BinaryIO, console: Console, prompting: bool) -> str | None:
    # No more is asked until the last answer has a reader.
    await trio.to_thread.run_sync(console.out.wait, abandon_on_cancel=True)
    while True:
        await trio.lowlevel.checkpoint()
        console.err.write("> " * prompting)
        line = await trio.to_thread.run_sync(stdin.readline, abandon_on_cancel=True)
        if not line:
            console.err.end_line()
            return None
        if prompting:
            console.err.mid_line = not line.endswith(b"\n")
        if line.strip():
            return _decode(line).rstrip("\r\n")


def _decode(data: bytes) -> str:
    encoding = sys.getfilesystemencoding()
    # An ASCII locale is one that nobody has set, and the bytes are most likely UTF-8.
    return data.decode("utf-8" if encoding == "ascii" else encoding, "surrogateescape")


def _load(args: Namespace, console: Console, stops: Stops) -> tuple[Runner, Hints | None]:
    # Paths are settled first, since the app may change folder.
    app, program, store = App.parse(args.app), this_program(), reader_of(args.store).store
    assert store is not None
    with stops.at_once():
        runner = app.load()
    if args.store is not None or runner.store is None:
        runner = runner.with_store(store)
    if not isinstance(runner.store, SQLiteStore):
        return runner, None
    return runner, Hints(program, app, str(runner.store.path), console.err.encoding)


def _attend(
    runner: Runner, work: Callable[[], Awaitable[object]], watcher: Watcher, stops: Stops
) -> int:
    async def entered() -> None:
        async with runner:
            await work()

    try:
        stops.run(entered)
    except Interrupted:
        if watcher.record is None:
            raise
    return Exit.OK if watcher.record is None else exit_code(watcher.record)
