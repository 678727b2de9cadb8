"""This module has the commands that need a store but no agent: `runs`, `show` and `stop`."""

import shlex
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from ... import Abort, Detach, Rollback, Runner, RunRecord, StopReason
from .._console import Console
from .._outcomes import Exit, checking_arguments
from .._signals import StopRequests
from .._stores import runner_without_agent, without_password
from .._text import as_line, status_of
from .._tree import read_tree, tree_fields, tree_lines

T = TypeVar("T")


def runs(args: Namespace, console: Console, stops: StopRequests) -> int:
    found = _with_store(
        args,
        stops,
        lambda runner: runner.runs(
            session=args.session,
            user=args.user,
            status=args.status,
            limit=args.limit + 1 if args.limit else None,
            newest_first=True,
        ),
    )
    records = found[: args.limit or None][::-1]
    if console.json:
        console.send(records)
    elif records:
        for line in _table(records):
            console.say(line)
    else:
        console.note("No runs found.")
    if len(found) > len(records):
        console.note(f"These are the latest {len(records)}. For all of them, add --limit 0.")
    return Exit.OK


def show(args: Namespace, console: Console, stops: StopRequests) -> int:
    tree = _with_store(args, stops, lambda runner: read_tree(runner, args.run_id))
    if console.json:
        console.send(tree_fields(tree))
        return Exit.OK
    record = tree.record
    for line in tree_lines(tree):
        console.say(line)
    console.say("")
    for label, value in (
        ("session", f"{record.session_id} (app {record.app}, user {record.user})"),
        ("parent", record.parent_id),
        ("started", _started(record)),
        ("usage", _usage(record)),
    ):
        if value:
            console.say(f"{label:9}{value}")
    return Exit.OK


def stop(args: Namespace, console: Console, stops: StopRequests) -> int:
    reason: StopReason = Detach("trioagent stop")
    if args.abort:
        reason = Abort("trioagent stop --abort")
    elif args.rollback:
        reason = Rollback("trioagent stop --rollback")
    record = _with_store(args, stops, lambda runner: runner.stop(args.run_id, reason))
    if console.json:
        console.send(record)
    else:
        console.say(f"Run {record.id} is {status_of(record)}.")
    if record.abort_handler == "due":
        words = [record.id, *(["--store", without_password(args.store)] if args.store else [])]
        console.note(f"To run the handler now: trioagent resume APP {shlex.join(words)}")
    elif record.status == "completed":
        console.note("It had already ended, so nothing has changed.")
    return Exit.OK


def _with_store(args: Namespace, stops: StopRequests, work: Callable[[Runner], Awaitable[T]]) -> T:
    async def entered() -> T:
        async with runner_without_agent(args.store) as runner:
            with checking_arguments():
                return await work(runner)

    return stops.run(entered)


def _table(records: list[RunRecord]) -> Iterator[str]:
    rows = [["RUN", "STATUS", "REASON", "AGENT", "STARTED", "SESSION", "PARENT"]]
    for run in records:
        reason = type(run.reason).__name__ if run.reason else "-"
        row = run.id, run.status, reason, run.agent, _started(run), run.session_id, run.parent_id
        rows.append([as_line(cell or "-") for cell in row])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for cells in rows:
        yield "  ".join(map(str.ljust, cells, widths)).rstrip()


def _started(record: RunRecord) -> str:
    return f"{record.created_at.astimezone():%Y-%m-%d %H:%M:%S}"


def _usage(record: RunRecord) -> str:
    usage = record.usage
    counts = {
        "model calls": usage.model_calls,
        "input tokens": usage.input_tokens,
        "output tokens": usage.output_tokens,
    }
    return ", ".join(f"{what}: {count}" for what, count in counts.items() if count is not None)
