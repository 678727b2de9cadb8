"""This module has the commands that read runs from a store: `runs` and `show`."""

from argparse import Namespace
from collections.abc import Iterator, Sequence

from ... import ModelMessage, RunRecord, Summary
from .._console import Console
from .._effects import due_in
from .._outcomes import Exit
from .._replies import usage_of
from .._signals import StopRequests
from .._stores import with_store
from .._text import as_line, has_expired, is_asleep, time_of
from .._tree import Tree, read_tree, tree_fields, tree_lines


def runs(args: Namespace, console: Console, stops: StopRequests) -> int:
    found = with_store(
        args.store,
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
    tree = with_store(args.store, stops, lambda runner: read_tree(runner, args.run_id))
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
        ("started", time_of(record.created_at)),
        ("wakes", record.wakes_at and time_of(record.wakes_at)),
        ("models", ", ".join(dict.fromkeys(_models(tree)))),
        ("usage", usage_of(record.usage)),
        ("total", tree.children and usage_of(record.total_usage)),
    ):
        if value:
            console.say(f"{label:9}{value}")
    return Exit.OK


def _models(tree: Tree) -> Iterator[str]:
    for event in tree.events:
        if isinstance(event, ModelMessage | Summary) and event.model:
            yield event.model
    for child in tree.children:
        yield from _models(child)


def _table(records: list[RunRecord]) -> Iterator[str]:
    columns: dict[str, Sequence[str]] = {
        "RUN": [run.id for run in records],
        "STATUS": [run.status for run in records],
        "REASON": [_reason(run) for run in records],
        "AGENT": [run.agent for run in records],
        "STARTED": [time_of(run.created_at) for run in records],
        "SESSION": [run.session_id for run in records],
        "PARENT": [run.parent_id or "" for run in records],
    }
    seldom = {
        "WAKES": [time_of(run.wakes_at) if run.wakes_at else "" for run in records],
        "UNDOS DUE": [str(len(due_in([run])) or "") for run in records],
    }
    columns |= {title: cells for title, cells in seldom.items() if any(cells)}
    texts = [[title, *(as_line(cell or "-") for cell in cells)] for title, cells in columns.items()]
    widths = [max(map(len, column)) for column in texts]
    for row in zip(*texts, strict=True):
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _reason(record: RunRecord) -> str:
    if is_asleep(record):
        return "asleep" if record.wakes_at else "answered"
    if record.status == "waiting":
        return "expired" if all(map(has_expired, record.questions)) else "question"
    return type(record.reason).__name__ if record.reason else ""
