"""This module reads a run and its nested runs from the store, and draws them as a tree."""

from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from .. import (
    AgentEnded,
    AgentStarted,
    Answer,
    Correction,
    EffectNotice,
    EffectRecord,
    Event,
    ModelMessage,
    Question,
    Receipt,
    Runner,
    RunRecord,
    Sleep,
    Summary,
    TimeUp,
    ToolCall,
    ToolReport,
    ToolResult,
    UserMessage,
    Withdrawn,
)
from .._json import fields_of, is_secret
from ._effects import effect_lines
from ._replies import ending_of, sources_of
from ._text import (
    adk_request_of,
    brief,
    call_of,
    has_ended,
    is_live,
    question_of,
    result_of,
    status_of,
    time_of,
    value_of,
)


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


def open_questions(tree: Tree) -> list[Question]:
    """Return a whole tree's open questions. A nested run's reach its parent only once it rests."""
    below = (question for child in tree.children for question in open_questions(child))
    return list({each.id: each for each in (*below, *tree.record.questions)}.values())


def tree_lines(tree: Tree, *, terse: bool = False) -> Iterator[str]:
    """Draw each nested run under its call. `terse` leaves out ids, messages and answers."""
    record = tree.record
    yield f"{record.agent}: {status_of(record)}" + ("" if terse else f"  {record.id}")
    yield from _indented(_Drawing(tree, terse).all_lines())
    if record.text and not terse:
        label = "answer" if record.status == "completed" else "text so far"
        first, *rest = record.text.rstrip("\n").split("\n")
        yield f"  {label}: {first}"
        yield from (f"  | {line}" for line in rest)
    # A nested run's questions are shown only on its root, where they are answered.
    for question in open_questions(tree) if record.parent_id is None else ():
        yield f"  question{'' if terse else f' {question.id}'}: {question_of(question)}"
    if record.abort_handler:
        yield f"  abort handler: {record.abort_handler}"
    if record.error:
        yield f"  error: {record.error}"


@attrs.define
class _Step:
    """One agent's part in a run: its events, and the steps that it ran."""

    agent: str
    path: str | None = None
    items: list["Event | _Step"] = attrs.field(factory=list)
    ended: AgentEnded | None = None


def _steps(tree: Tree) -> _Step:
    """Put each event in the step that it is part of, and each step in the one that took it."""
    root = _Step(tree.record.agent)
    by_path: dict[str, _Step] = {}
    latest: dict[tuple[str, str], _Step] = {}
    step = root
    for event in tree.events:
        if isinstance(event, AgentStarted):
            step = root
            if event.author != root.agent or by_path:
                step = _Step(event.author, event.path)
                by_path.get(event.path.rpartition(".")[0], root).items.append(step)
            by_path[event.path] = latest[event.author, event.branch] = step
        elif isinstance(event, AgentEnded):
            by_path.get(event.path, root).ended = event
        elif event.host is not None:
            if event.host in by_path:  # What a call's guest does is drawn under that call.
                by_path[event.host].items.append(event)
        elif isinstance(event, UserMessage) and event.author != "user":
            step.items.append(event)  # A workflow's message is stored with the start of its step.
        else:
            latest.get((event.author, event.branch), root).items.append(event)
    return root


class _Drawing:
    """The lines for one run's steps, in which each call is shown with all that it did."""

    def __init__(self, tree: Tree, terse: bool) -> None:
        self._tree = tree
        self._terse = terse
        self._receipts = {receipt.call_id: receipt for receipt in tree.record.receipts}
        # A background call's outcome is its last report, so later events replace earlier ones here.
        self._results = {
            e.call_id: e for e in tree.events if isinstance(e, ToolResult | ToolReport)
        }
        self._waits = _wait_lines(tree)
        self._by_host: dict[str | None, list[Event | _Step]] = {}
        for event in tree.events:
            self._by_host.setdefault(event.host, []).append(event)
        # Effects and waits go by their call's id or their workflow's path. Each is taken out as it
        # is drawn.
        self._effects: dict[str | None, list[EffectRecord]] = {}
        for effect in tree.record.effects:
            self._effects.setdefault(effect.call_id or effect.step, []).append(effect)

    def all_lines(self) -> Iterator[str]:
        yield from self._lines(_steps(self._tree).items)
        # What is left is the root's own, if that is a workflow.
        for maker in dict.fromkeys([*self._effects, *self._waits]):
            yield from self._effects_and_waits(maker)

    def _effects_and_waits(self, maker: str | None) -> Iterator[str]:
        for effect in self._effects.pop(maker, ()):
            yield from effect_lines(effect, is_live=is_live(self._tree.record), terse=self._terse)
        yield from self._waits.pop(maker, ())

    def _lines(self, items: Iterable[Event | _Step]) -> Iterator[str]:
        for item in items:
            match item:
                case _Step():
                    yield f"[{item.agent}] {_end_of(item.ended)}"
                    yield from _indented(self._lines(item.items))
                    yield from _indented(self._effects_and_waits(item.path))
                case UserMessage() if not self._terse:
                    yield f"message: {brief(item.text)}"
                case ModelMessage():
                    # A guest's agents are no steps, so each call names its own.
                    label = "" if item.host is None else f"[{item.author}] "
                    if ending := ending_of(item):
                        yield f"{label}{ending}"
                    if not self._terse:
                        yield from sources_of(item)
                    for call in item.calls:
                        if call.id in self._receipts:
                            yield from self._call(call, self._receipts[call.id], label)
                case Correction():
                    yield f"correction: {brief(item.text)}"
                case EffectNotice() if not self._terse:
                    yield f"told the model: {brief(item.text)}"
                case Summary():
                    yield f"summary of {item.replaces} messages: {brief(item.text)}"

    def _call(self, call: ToolCall, receipt: Receipt, label: str) -> Iterator[str]:
        result = self._results.get(call.id)
        line = f"{label}{call_of(call)}: {receipt.status}"
        if receipt.attempts > 1:
            line += f", {receipt.attempts} attempts"
        if result is None or (call.kind == "background" and not has_ended(result)):
            line += "" if receipt.status == "running" else ", open"
        elif result.error_code == "INVOCATION_ABORTED":
            line += ", sealed"
        else:
            line += f" -> {result_of(result)}"
        yield line
        yield from _indented(self._lines(self._by_host.get(call.id, ())))
        yield from _indented(self._effects_and_waits(call.id))
        for child in self._tree.children:
            if child.record.parent_call_id == call.id:
                yield from _indented(tree_lines(child, terse=self._terse))


def _end_of(ended: AgentEnded | None) -> str:
    if ended is None:
        return "unfinished"
    if ended.error is not None:
        return f"failed: {brief(ended.error)}"
    return f"finished -> {brief(value_of(ended.text))}" if ended.text else "finished"


def _wait_lines(tree: Tree) -> dict[str | None, list[str]]:
    """Draw a run's own sleeps, and what came of its questions, by their call or workflow."""
    lines: dict[str | None, list[str]] = {}
    waits: dict[str, Question | Sleep] = {}
    over = {event.id for event in tree.events if isinstance(event, TimeUp)}
    calls = {receipt.call_id for receipt in tree.record.receipts}
    for event in tree.events:
        if isinstance(event, Question | Sleep):
            waits[event.id] = event
        elif not isinstance(event, Answer | TimeUp | Withdrawn):
            continue
        # A wait that has come up from a nested run is drawn in that run.
        if (wait := waits.get(event.id)) is None or wait.under is not None:
            continue
        match event:
            case Sleep():
                until = "" if event.deadline is None else f", until {time_of(event.deadline)}"
                line = f"{'slept' if event.id in over else 'sleep of'} {event.timeout:g} s{until}"
            case Question() if event.id != event.call_id:
                line = f"asked: {brief(value_of(event.details))}"
            case Question() if event in tree.record.questions:
                continue  # It is drawn below, in full.
            case Question() if request := adk_request_of(event):
                line = f"[{event.author}] {brief(request)}"
            case Answer(declined=str(why)):
                line = f"declined: {brief(why)}".removesuffix(": ")
            case Answer():
                value = "(a secret)" if is_secret(event) else brief(value_of(event.value))
                line = f"answered: {value}"
            case TimeUp() if isinstance(wait, Question):
                line = f"expired: no answer within {wait.timeout:g} s"
            case Withdrawn():
                line = f"withdrew that {'sleep' if isinstance(wait, Sleep) else 'question'}"
            case _:
                continue
        maker = wait.call_id if wait.call_id in calls else wait.host or wait.call_id
        lines.setdefault(maker, []).append(line)
    return lines


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
