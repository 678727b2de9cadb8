"""A run and its nested runs, as the store tells them."""

from collections.abc import Iterator
from typing import Any

import attrs

from .. import Event, ModelMessage, Runner, RunRecord, ToolReport, ToolResult, UserMessage
from ._json import fields_of
from ._text import brief, call_of, has_ended, result_of, status_of


@attrs.frozen
class Tree:
    record: RunRecord
    events: list[Event]
    children: list["Tree"]


async def read_tree(runner: Runner, run_id: str) -> Tree:
    """Read a run and all under it. A cancel changes nothing."""
    record = await runner.get(run_id)
    children = await runner.runs(parent=run_id, limit=None)
    return Tree(
        record,
        [event async for event in runner.events(run_id, follow=False)],
        [await read_tree(runner, child.id) for child in children],
    )


def tree_fields(tree: Tree) -> dict[str, Any]:
    children = [tree_fields(child) for child in tree.children]
    return fields_of(tree.record) | {"events": tree.events, "children": children}


def tree_lines(tree: Tree, *, terse: bool = False) -> Iterator[str]:
    """Draw each nested run under its call. `terse` leaves out ids, messages and answers."""
    record, events = tree.record, tree.events
    yield f"{record.agent}: {status_of(record)}" + ("" if terse else f"  {record.id}")
    if not terse:
        yield from (f"  message: {brief(e.text)}" for e in events if isinstance(e, UserMessage))

    calls = {call.id: call for e in events if isinstance(e, ModelMessage) for call in e.calls}
    # What ends a background call is its last report.
    results = {e.call_id: e for e in events if isinstance(e, ToolResult | ToolReport)}
    for receipt in record.receipts:
        call, result = calls[receipt.call_id], results.get(receipt.call_id)
        line = f"  {call_of(call)}: {receipt.status}"
        if receipt.attempts > 1:
            line += f", {receipt.attempts} attempts"
        if result is None or (call.kind == "background" and not has_ended(result)):
            line += "" if receipt.status == "running" else ", open"
        elif result.error_code == "INVOCATION_ABORTED":
            line += ", sealed"
        else:
            line += f" -> {result_of(result)}"
        yield line
        for child in tree.children:
            if child.record.parent_call_id == receipt.call_id:
                yield from (f"    {line}" for line in tree_lines(child, terse=terse))

    if record.text and not terse:
        label = "answer" if record.status == "completed" else "text so far"
        first, *rest = record.text.rstrip("\n").split("\n")
        yield f"  {label}: {first}"
        yield from (f"  | {line}" for line in rest)
    if record.abort_handler:
        yield f"  abort handler: {record.abort_handler}"
    if record.error:
        yield f"  error: {record.error}"
