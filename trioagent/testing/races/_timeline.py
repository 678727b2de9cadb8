"""Puts commits and live tasks into words, for the timeline in a failure's message."""

import os
import sysconfig
from collections.abc import Iterator
from types import FrameType

import trio

from ... import (
    AgentEnded,
    AgentStarted,
    Answer,
    Correction,
    Event,
    ModelMessage,
    Question,
    Resting,
    Sleep,
    Summary,
    TimeUp,
    ToolReport,
    ToolResult,
    UserMessage,
    Withdrawn,
)
from ._facts import Facts
from ._store import Commit

_LIBRARIES = {"trio", "trio_asyncio", "trioagent", "trioagent_bridge"}
_STDLIB = sysconfig.get_path("stdlib"), "<frozen", "<attrs"
# By the name of one of the runtime's functions, what a task that is inside it waits for.
_RUNTIME_WAITS = (
    ("_transact", "waiting for the store"),
    ("generate", "waiting for the model"),
    ("make_calls", "waiting for its tools"),
    ("_side_by_side", "waiting for its branches"),
    ("_ask", "waiting for its nested run"),
    ("call_asyncio", "waiting for asyncio code"),
)


def describe(facts: Facts, commit: Commit) -> str:
    """Say what a commit stores. Call it before the commit is added to the facts."""
    parts = [told for event in commit.events if (told := _in_words(event))]
    receipts = {
        r.call_id: r for _, r in commit.receipts if r.status not in ("running", "completed")
    }
    parts += [f"{receipt.tool} as {receipt.status}" for receipt in receipts.values()]
    for effect in {effect.key: effect for effect in commit.effects}.values():
        before = facts.effect_rows.get(effect.key)
        if before is None or (before.status, before.attempts) != (effect.status, effect.attempts):
            parts.append(f"{effect.name} as {effect.status if effect.attempts else 'not entered'}")
    statuses = {row.id: row.status for row in facts.rows.values()}
    for row in commit.rows:
        if statuses.get(row.id) != row.status:
            statuses[row.id] = row.status
            parts.append(f"{row.agent} as {row.status}")
    return "; ".join(parts)


def _in_words(event: Event) -> str | None:
    match event:
        case UserMessage():
            return "the user's message" if event.author == "user" else f"{event.author}'s message"
        case Sleep():
            return f"a sleep of {event.timeout:g} s"
        case TimeUp():
            return "that the time of a wait is up"
        case Withdrawn():
            return "that a wait or an effect is withdrawn"
        case Resting():
            return "a rest"
        case ModelMessage(calls=()):
            return f"{'partial text' if event.interrupted else 'the answer'} {event.text!r:.50}"
        case ModelMessage():
            return f"a call to {' and '.join(call.name for call in event.calls)}"
        case ToolResult():
            return f"the result of {event.name}: {event.error_code or repr(event.value):.50}"
        case ToolReport():
            return f"a report of {event.name}"
        case Question():
            return f"a question of {event.tool}"
        case Answer():
            return f"the user's answer {event.value!r:.50}"
        case AgentStarted() | AgentEnded():
            return f"the {'end' if isinstance(event, AgentEnded) else 'start'} of {event.author}"
        case Correction() | Summary():
            return f"a {type(event).__name__.lower()} for {event.author}"
    return None


def all_tasks(task: trio.lowlevel.Task | None = None) -> Iterator[trio.lowlevel.Task]:
    task = task or trio.lowlevel.current_root_task()
    for nursery in task.child_nurseries if task else ():
        for child in sorted(nursery.child_tasks, key=lambda child: child.name):
            yield child
            yield from all_tasks(child)


def is_user_code(frame: FrameType) -> bool:
    path, package = frame.f_code.co_filename, str(frame.f_globals.get("__package__"))
    in_stdlib = path.startswith(_STDLIB) and "site-packages" not in path
    return not (in_stdlib or package.partition(".")[0] in _LIBRARIES)


def show_tasks(facts: Facts) -> None:
    """Note in the timeline where each agent, tool and abort handler now is."""
    for task in all_tasks():
        if where := _location(task):
            facts.note(f"   {task.name} is {where}")


def _location(task: trio.lowlevel.Task) -> str | None:
    """Say where a run's task is: in the user's code if it is in any, or else in the runtime's."""
    if not task.name.startswith(("tool ", "agent ", "abort handler")):
        return None
    frames = list(task.iter_await_frames())
    for frame, line in reversed(frames):
        if is_user_code(frame):
            code = frame.f_code
            return f"in {code.co_name}, at {os.path.basename(code.co_filename)}:{line}"
    names = {frame.f_code.co_name for frame, _ in frames}
    for name, where in _RUNTIME_WAITS:
        if name in names:
            return where
    return "about to start" if len(frames) == 1 else "in the runtime"
