"""This module reads a run and its nested runs from the store, and draws them as a tree."""

from collections.abc import Iterator
from typing import Any

import attrs

from .. import (
    AgentEnded,
    AgentStarted,
    Answer,
    Correction,
    Event,
    ModelMessage,
    Receipt,
    Runner,
    RunRecord,
    Summary,
    ToolCall,
    ToolReport,
    ToolResult,
    UserMessage,
)
from .._json import fields_of
from ._text import brief, call_of, has_ended, question_of, result_of, status_of, value_of


@attrs.frozen
class Tree:
    """A run's record and stored events, with the trees of its nested runs."""

    record: RunRecord
    events: list[Event]
    children: list["Tree"]


async def read_tree(runner: Runner, run_id: str) -> Tree:
    """Read a run and all under it. A cancel changes nothing."""
    trees: dict[str | None, Tree] = {}
    for record, events in await runner.tree(run_id):
        trees[record.id] = Tree(record, list(events), [])
        if record.id != run_id:
            trees[record.parent_id].children.append(trees[record.id])
    return trees[run_id]


def tree_fields(tree: Tree) -> dict[str, Any]:
    children = [tree_fields(child) for child in tree.children]
    return fields_of(tree.record) | {"events": tree.events, "children": children}


def tree_lines(tree: Tree, *, terse: bool = False) -> Iterator[str]:
    """Draw each nested run under its call. `terse` leaves out ids, messages and answers."""
    record = tree.record
    yield f"{record.agent}: {status_of(record)}" + ("" if terse else f"  {record.id}")
    yield from _indented(_Drawing(tree, terse).lines(_steps(tree)))
    if record.text and not terse:
        label = "answer" if record.status == "completed" else "text so far"
        first, *rest = record.text.rstrip("\n").split("\n")
        yield f"  {label}: {first}"
        yield from (f"  | {line}" for line in rest)
    # A nested run's questions are also on its root, and are shown only there, where they are
    # answered.
    for question in record.questions if record.parent_id is None else ():
        yield f"  question {question.call_id}: {question_of(question)}"
    if record.abort_handler:
        yield f"  abort handler: {record.abort_handler}"
    if record.error:
        yield f"  error: {record.error}"


@attrs.define
class _Step:
    """One agent's part in a run: its events, and the steps that it ran."""

    agent: str
    items: list["Event | _Step"] = attrs.field(factory=list)
    ended: AgentEnded | None = None


def _steps(tree: Tree) -> _Step:
    """Put each event in the step that it is part of, and each step in the one that took it."""
    root = _Step(tree.record.agent)
    by_path: dict[str, _Step] = {}
    latest: dict[tuple[str, str], _Step] = {}
    for event in tree.events:
        if isinstance(event, AgentStarted):
            step = root
            if event.author != root.agent or by_path:
                step = _Step(event.author)
                by_path.get(event.path.rpartition(".")[0], root).items.append(step)
            by_path[event.path] = latest[event.author, event.branch] = step
        elif isinstance(event, AgentEnded):
            by_path.get(event.path, root).ended = event
        else:
            latest.get((event.author, event.branch), root).items.append(event)
    return root


class _Drawing:
    """The lines for one run's steps, in which each call is shown with its receipt and result."""

    def __init__(self, tree: Tree, terse: bool) -> None:
        self._tree = tree
        self._terse = terse
        self._receipts = {receipt.call_id: receipt for receipt in tree.record.receipts}
        # A background call's outcome is its last report, so later events replace earlier ones here.
        self._results = {
            e.call_id: e for e in tree.events if isinstance(e, ToolResult | ToolReport)
        }
        self._answers: dict[str, list[Answer]] = {}
        for event in tree.events:
            if isinstance(event, Answer):
                self._answers.setdefault(event.call_id, []).append(event)

    def lines(self, step: _Step) -> Iterator[str]:
        for item in step.items:
            match item:
                case _Step():
                    text = item.ended and item.ended.text
                    end = f" -> {brief(value_of(text))}" if text else ""
                    yield f"[{item.agent}] {'finished' if item.ended else 'unfinished'}{end}"
                    yield from _indented(self.lines(item))
                case UserMessage() if not self._terse:
                    yield f"message: {brief(item.text)}"
                case ModelMessage():
                    for call in item.calls:
                        if call.id in self._receipts:
                            yield from self._call(call, self._receipts[call.id])
                case Correction():
                    yield f"correction: {brief(item.text)}"
                case Summary():
                    yield f"summary of {item.replaces} messages: {brief(item.text)}"

    def _call(self, call: ToolCall, receipt: Receipt) -> Iterator[str]:
        result = self._results.get(call.id)
        line = f"{call_of(call)}: {receipt.status}"
        if receipt.attempts > 1:
            line += f", {receipt.attempts} attempts"
        if result is None or (call.kind == "background" and not has_ended(result)):
            line += "" if receipt.status == "running" else ", open"
        elif result.error_code == "INVOCATION_ABORTED":
            line += ", sealed"
        else:
            line += f" -> {result_of(result)}"
        yield line
        for answer in self._answers.get(call.id, ()):
            yield f"  answered: {brief(value_of(answer.value))}"
        for child in self._tree.children:
            if child.record.parent_call_id == call.id:
                yield from _indented(tree_lines(child, terse=self._terse))


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
