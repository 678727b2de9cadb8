"""Which calls and workflows of a run have ended, and which lie under a step.

A rule about effects picks them by their makers: calls, by id, and steps, by path. These functions
find the makers in a run's own events, so any process can apply such a rule without the run's code.
"""

from collections.abc import Iterable

from ._events import AgentEnded, AgentStarted, Event, ModelMessage, ToolReport, ToolResult, is_under


def ended_makers(events: Iterable[Event], before: str | None = None) -> set[str]:
    """Return the makers that have ended, or those that had when the maker `before` began.

    With `before`, the other branches of a `Parallel` that `before` is in are left out, because it
    is a matter of chance whether one of their calls has ended by then.
    """
    by_branch: dict[str, set[str]] = {}
    in_background: set[str] = set()
    for event in events:
        ended = by_branch.setdefault(event.branch, set())
        match event:
            case ModelMessage(calls=calls) if all(call.id != before for call in calls):
                in_background.update(call.id for call in calls if call.kind == "background")
            case ModelMessage():
                return _seen_from(event.branch, by_branch)
            case AgentStarted(path=path) if path == before:
                return _seen_from(event.branch, by_branch)
            case ToolResult(call_id=call_id) if call_id not in in_background:
                ended.add(call_id)
            case ToolReport(call_id=call_id, status=status) if status != "running":
                ended.add(call_id)
            case AgentEnded(path=path):
                ended.add(path)
                for inner in [each for each in by_branch if each.startswith(f"{event.branch}/")]:
                    ended |= by_branch.pop(inner)
    return set().union(*by_branch.values())


def makers_under(events: Iterable[Event], paths: Iterable[str]) -> set[str]:
    """Return the makers of some steps, of the steps under them, and of those they transfer to."""
    wanted = tuple(paths)
    makers: set[str] = set()
    # The branches in which the latest step to have begun is one of those.
    inside: set[str] = set()
    for event in events:
        if isinstance(event, AgentStarted):
            inside.discard(event.branch)
            if any(is_under(event.path, path) for path in wanted):
                inside.add(event.branch)
                makers.add(event.path)
        elif isinstance(event, ModelMessage) and event.branch.partition("//")[0] in inside:
            makers.update(call.id for call in event.calls)
    return makers


def is_within(branch: str, outer: str) -> bool:
    """Return whether a branch is `outer`, or was forked from it at any depth."""
    return f"{branch}/".startswith(f"{outer}/")


def _seen_from(branch: str, by_branch: dict[str, set[str]]) -> set[str]:
    return set().union(*(ended for outer, ended in by_branch.items() if is_within(branch, outer)))
