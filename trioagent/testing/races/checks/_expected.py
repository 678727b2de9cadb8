"""Works out, from a run's stored events, the messages and the state that an agent must see.

The runtime folds events one by one as they come. This file sorts and filters all of them each
time, so that the two are unlikely to share a mistake.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from .... import (
    AgentEnded,
    AgentStarted,
    Correction,
    Event,
    ModelMessage,
    Note,
    RunEnded,
    Summary,
    ToolReport,
    ToolResult,
    UserMessage,
)

_STANDS_ALONE = UserMessage | ToolReport | RunEnded | AgentStarted | AgentEnded | Correction | Note


def within(branch: str, outer: str) -> bool:
    """Return whether `branch` is `outer`, or is nested in it."""
    return f"{branch}/".startswith(f"{outer}/")


def is_inner(branch: str) -> bool:
    """Return whether a branch is a lane of a guest, such as an ADK graph."""
    return "//" in branch


def is_under(path: str, outer: str) -> bool:
    """Return whether a step is `outer`, lies under it, or is one that it has transferred to."""
    return path == outer or path.startswith((f"{outer}.", f"{outer}+"))


def are_parallel(one: str, other: str) -> bool:
    """Whether two branches part at one `Parallel`. A branch is "/parallel/agent", repeated."""
    if one == other:
        return False
    for index, (mine, theirs) in enumerate(zip(one.split("/"), other.split("/"), strict=False)):
        if mine != theirs:
            return index % 2 == 0
    return False


def in_effect_order(events: Sequence[Event]) -> list[Any]:
    """Return what takes effect: results in call order, and branches as they are listed."""
    results = {event.call_id: event for event in events if isinstance(event, ToolResult)}
    if any(event.branch for event in events):
        events = _by_step(events)
    ordered: list[Any] = []
    for event in events:
        if isinstance(event, ModelMessage) and not event.interrupted:
            ordered += [event, *(results[call.id] for call in event.calls if call.id in results)]
        elif isinstance(event, _STANDS_ALONE):
            ordered.append(event)
    return ordered


def state_after(events: Sequence[Event]) -> dict[str, Any]:
    """Return the state that all of a run's changes make."""
    return _applied(in_effect_order(events))


def state_in(branch: str, events: Sequence[Event]) -> dict[str, Any]:
    """Return the state without the changes of the branches that are running beside `branch`."""
    forked = max(
        (e.seq or 0 for e in events if isinstance(e, AgentStarted) and not e.branch), default=0
    )
    joins = [e for e in events[forked:] if isinstance(e, AgentEnded) and within(branch, e.branch)]

    def reaches(event: Event) -> bool:
        seq = event.seq or 0
        return (
            not are_parallel(event.branch, branch)
            or seq < forked
            or any(within(event.branch, end.branch) and seq < (end.seq or 0) for end in joins)
        )

    return _applied(filter(reaches, in_effect_order(events)))


def messages_in(branch: str, events: Sequence[Event]) -> list[Event]:
    """Return what a model in `branch` must be shown, leaving out reports and earlier runs."""
    steps = {event.path for event in events if isinstance(event, AgentStarted)}
    due: list[Event] = [
        event
        for event in in_effect_order(events)
        if isinstance(event, UserMessage | ModelMessage | ToolResult | Correction)
        and not are_parallel(event.branch, branch)
        # Of a guest, only what it says as a step is shown.
        and (
            event.host is None
            or (event.host in steps and isinstance(event, ModelMessage) and not event.calls)
        )
    ]
    if (summary := _summary_in(branch, events)) is None:
        return due
    before = messages_in(summary.branch, events[: (summary.seq or 0) - 1])
    kept = {event.seq for event in before[summary.replaces :]}
    return [summary, *(e for e in due if e.seq in kept or (e.seq or 0) > (summary.seq or 0))]


def has_ended(agent: str, branch: str, events: Sequence[Event]) -> bool:
    """Whether the latest step in a branch is over, or is not this agent's."""
    for event in reversed(events):
        if isinstance(event, AgentStarted | AgentEnded) and event.branch == branch:
            return isinstance(event, AgentEnded) or event.author != agent
    return bool(branch)


def _summary_in(branch: str, events: Sequence[Event]) -> Summary | None:
    """Return the summary in force. One made in a branch holds only until its `Parallel` ends."""
    for event in reversed(events):
        if isinstance(event, Summary) and within(branch, event.branch):
            ends = [e.branch for e in events[event.seq :] if isinstance(e, AgentEnded)]
            if not any(end != event.branch and within(event.branch, end) for end in ends):
                return event
    return None


def _by_step(events: Sequence[Event]) -> list[Event]:
    """Sort by the steps' paths. An agent's start comes before its steps, and the rest after."""
    paths: dict[str, list[str]] = {}
    keys: dict[int | None, list[tuple[float, ...]]] = {}
    for event in events:
        stack = paths.setdefault(event.branch.partition("//")[0], ["0"])
        if isinstance(event, AgentStarted):
            stack.append(event.path)
        while isinstance(event, AgentEnded) and event.path in stack[:-1] and event.error:
            stack.pop()  # The steps under one that has failed never end.
        # A workflow's message comes right after the start of the step that it is for.
        is_users = isinstance(event, UserMessage) and event.author == "user"
        steps = () if is_users or isinstance(event, RunEnded) else _steps_of(stack[-1])
        early = isinstance(event, UserMessage | AgentStarted)
        keys[event.seq] = [*steps, (-1 if early else math.inf,)]
        if isinstance(event, AgentEnded) and len(stack) > 1:
            stack.pop()
    return sorted(events, key=lambda event: keys[event.seq])


@functools.lru_cache
def _steps_of(path: str) -> tuple[tuple[float, ...], ...]:
    return tuple(tuple(map(float, f"{step}+0".split("+")[:2])) for step in path.split("."))


def _applied(events: Iterable[Any]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for event in events:
        if not isinstance(event, Correction):
            state.update(event.state_delta)
            for key in event.removed_keys:
                state.pop(key, None)
    return state
