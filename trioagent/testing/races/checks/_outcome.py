"""Compares a completed run with the undisturbed one, because a Detach must be invisible.

An outcome is made of plain texts without random ids, so that two plays can be compared.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .... import EffectNotice, Event, ModelMessage, ModelRequest, Question, ToolResult
from .._facts import ROOT, Facts, as_json, without_ids
from .._scenario import NO_ANSWER
from ._expected import in_effect_order

# A stop disarms a timeout, and the tool may then still finish within the grace.
_TIMING = ("CALL_INTERRUPTED", "TOOL_TIMEOUT")


class ComparableRequest(NamedTuple):
    """A request to a model, without what differs from one run to the next."""

    in_root: bool
    agent: str
    lines: tuple[str, ...]


class Outcome(NamedTuple):
    """How a completed run went: its results, state and answer, and what its models were shown."""

    lines: list[str]
    shown: dict[ComparableRequest, None]
    # Whether every nested run was completed. How far another got is a matter of timing.
    whole: bool


def outcome_of(facts: Facts, state: dict[str, Any]) -> Outcome | None:
    """Return how the run went, or None if promise 5 makes an exception for it."""
    if _depends_on_timing(facts):
        return None
    root, events = facts.rows[ROOT], in_effect_order(facts.events[ROOT])
    results = [event for event in events if isinstance(event, ToolResult)]
    lines = [_in_words(result) for result in results if result.host is None]
    # A guest's branches race, so its results have no order.
    lines += sorted(without_ids(_in_words(result)) for result in results if result.host)
    lines += [f"the state is {as_json(state)}", f"the answer is {root.text!r}"]
    lines += [f"the output is {as_json(root.output)}"]
    told: dict[object, str] = {}
    shown = (
        ComparableRequest(run_id == ROOT, request.agent, tuple(_lines_of(request, told)))
        for run_id, request in facts.requests
    )
    whole = all(row.status == "completed" for row in facts.rows.values())
    return Outcome([without_ids(line) for line in lines], dict.fromkeys(shown), whole)


def difference(found: Outcome, due: Outcome) -> str | None:
    """Describe the first way in which `found` differs from the undisturbed outcome, if any."""
    for line, other in zip(found.lines, due.lines, strict=False):
        if line != other:
            return f"{line}, where undisturbed {other}"
    for shown in found.shown:
        if shown not in due.shown and (shown.in_root or (found.whole and due.whole)):
            others = [other.lines for other in due.shown if other.agent == shown.agent]
            line, other = max(_first_difference(shown.lines, each) for each in others or [()])[1:]
            return f"the model of {shown.agent} is shown that {line}, where undisturbed {other}"
    return None


def _depends_on_timing(facts: Facts) -> bool:
    entries = [entry for each in facts.entries.values() for entry in each]
    keys = (key for entry in entries for key in (*entry.state_before, *entry.state_after))
    return (
        bool(facts.background)
        or facts.branches_share_keys
        or any(key.startswith("temp:") for key in keys)
        or any(outcome.error_code in _TIMING for outcome in facts.outcomes.values())
        or bool(facts.failed_steps)
        or any(wait.end == "withdrawn" for wait in facts.waits.values())
        or _has_lost_an_effect(facts)
        or _has_missed_an_answer(facts)
    )


def _has_lost_an_effect(facts: Facts) -> bool:
    """Return whether a fault may be why an effect has no result, so that its tool got an error."""
    for key, row in facts.effect_rows.items():
        entries = facts.effects[key]
        was_cut_off = not entries or any(
            each.end == "cancelled" or each.was_left_behind() or each.worker.process.impaired
            for each in entries
        )
        if row.attempts and not row.has_result and (facts.struck or was_cut_off):
            return True
    return False


def _has_missed_an_answer(facts: Facts) -> bool:
    """Return whether a question has expired that the scenario might have answered."""
    return any(
        isinstance(wait.began, Question)
        and wait.end == "time is up"
        and facts.answers_given.get(key) is not NO_ANSWER
        for key, wait in facts.waits.items()
    )


def _lines_of(request: ModelRequest, told: dict[object, str]) -> Iterator[str]:
    for event in request.messages:
        key = (event.run_id, event.seq) if event.seq else id(event)
        yield told.get(key) or told.setdefault(key, without_ids(_in_words(event)))
    yield without_ids(f"the instruction is {request.instruction!r}")
    yield f"the tools are {[tool.name for tool in request.tools]}"
    yield f"the step is {request.step}, with tool_choice={request.settings.tool_choice!r}"


def _in_words(event: Event) -> str:
    if isinstance(event, ToolResult):
        return f"the result of {event.name} is {event.error_code or as_json(event.value)}"
    if isinstance(event, EffectNotice):  # Whether an undo is still due is a matter of timing.
        return "it is told of effects"
    calls = event.calls if isinstance(event, ModelMessage) else ()
    called = "".join(f" and calls {call.name}({as_json(call.args)})" for call in calls)
    return f"{event.author} says {getattr(event, 'text', '')!r}{called}"


def _first_difference(lines: tuple[str, ...], others: tuple[str, ...]) -> tuple[int, str, str]:
    for index, (line, other) in enumerate(zip(lines, others, strict=False)):
        if line != other:
            return index, line, other
    return 0, lines[0], "it is not asked"
