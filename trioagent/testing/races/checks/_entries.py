"""Checks what must hold at the moment when a model is asked, or a tool is entered."""

from collections.abc import Iterator, Sequence
from typing import Any

from .... import Correction, Event, ModelMessage, ModelRequest, Summary, ToolReport, ToolResult
from .._facts import ROOT, Facts, ToolEntry, as_json, own_keys
from ._expected import are_parallel, has_ended, is_inner, messages_in, state_in

# Each broken promise, by its number, with a text that says how.
Broken = Iterator[tuple[int, str]]


def check_request(facts: Facts, run_id: str, branch: str, request: ModelRequest) -> Broken:
    """Check a request against the stored run."""
    stored, agent = facts.events[run_id], request.agent
    # A guest has no steps, and what it shows its models is its own business.
    if not is_inner(branch) and has_ended(agent, branch, stored):
        yield 2, f"the model of {agent} was asked after its step had ended"
    if any(are_parallel(event.branch, branch) for event in request.messages):
        yield 5, f"the model of {agent} was shown a message of another branch"
    if (most := facts.options.get("max_tokens")) and facts.in_tree(run_id):
        spent = sum(row.usage.tokens for row in facts.rows.values() if facts.in_tree(row.id))
        if spent >= most:
            yield 3, f"the model of {agent} was asked with {spent} of {most} tokens used"
    # Messages in a plain list were rewritten by a hook or a toolset, or ask for a summary.
    if not isinstance(request.messages, list | tuple):
        shown = [event for event in request.messages if event.run_id == run_id]
        if not shows_stored_history(shown, branch, stored, first=facts.rows[run_id].turn <= 1):
            yield 5, f"the model of {agent} was shown another history than the run has had"


def shows_stored_history(
    shown: Sequence[Event], branch: str, stored: Sequence[Event], *, first: bool = True
) -> bool:
    """Return whether `shown` has the replies and results of a run that are due in `branch`.

    `first` says whether the run is the first of its session.
    """
    found, due = _conversation_seqs(shown), _conversation_seqs(messages_in(branch, stored))
    # A summary's count takes in messages whose place only the runtime knows.
    loose = not first or any(isinstance(event, ToolReport) for event in stored)
    if loose and any(isinstance(event, Summary) for event in stored):
        whole = _conversation_seqs(messages_in(branch, _unsummarised(stored)))
        due = due[:1] + whole[len(whole) - len(found) + 1 :] if due != whole else due
    return found == due


def has_dangling_call(messages: Sequence[Event]) -> bool:
    """Return whether some call is not followed by exactly one result before the next message."""
    due: list[str] = []
    for event in messages:
        if isinstance(event, ToolResult):
            if event.call_id not in due:
                return True
            due.remove(event.call_id)
        elif due:
            return True
        elif isinstance(event, ModelMessage):
            due = [call.id for call in event.calls]
    return bool(due)


def check_repeat(entry: ToolEntry, tool: Any, earlier: list[ToolEntry]) -> Broken:
    """Check an entry against the `earlier` entries of the same call."""
    if earlier and not (tool.replay or earlier[-1].asks == "input"):
        yield 10, f"{tool.name} has replay=False, and was entered again"
    if (
        earlier
        and not entry.is_inner
        and _stable_keys(earlier[0].state_given, tool) != _stable_keys(entry.state_given, tool)
    ):
        yield 5, f"{tool.name} saw another state than on its first attempt"


def check_entry(facts: Facts, entry: ToolEntry, tool: Any, call_id: str) -> Broken:
    """Check an entry against the stored run."""
    if outcome := facts.outcomes.get(call_id):
        promise = 4 if outcome.error_code == "INVOCATION_ABORTED" else 2
        yield promise, f"{tool.name} was entered after its call had ended"
    questions, answers = facts.questions[call_id], facts.answers[call_id]
    needs_a_yes = tool.confirm is True or (questions and questions[0].kind == "confirm")
    # A guest is given a no too, and keeps its own tool from the call.
    if needs_a_yes and not (answers and (answers[0] is True or entry.is_inner)):
        yield 3, f"{tool.name} was entered {'after a no' if answers else 'before its yes'}"
    if questions and questions[-1].kind == "result":
        yield 2, f"{tool.name} was entered after it had deferred its result"
    elif len(answers) < len(questions):
        yield 3, f"{tool.name} was entered while its question was open"

    if entry.run_id == ROOT and (most := facts.options.get("max_parallel_calls")):
        live = [
            other
            for each in facts.entries.values()
            for other in each
            if other.counts_towards_cap and (other.worker, other.run_id) == (entry.worker, ROOT)
        ]
        if len(live) + entry.counts_towards_cap > most:
            yield 3, f"{tool.name} was entered with {len(live)} calls live, and the cap is {most}"
    message = facts.messages.get(call_id)
    if message and message.branch and not entry.is_inner and facts.rows[entry.run_id].turn == 1:
        state = state_in(message.branch, facts.events[entry.run_id][: message.seq])
        due, given = (
            own_keys({k: as_json(v) for k, v in state.items()}),
            own_keys(entry.state_given),
        )
        if given != due:
            yield 5, f"{tool.name} saw the state {given}, and that of its branch is {due}"


def _conversation_seqs(events: Sequence[Event]) -> list[int | None]:
    kinds = ModelMessage | ToolResult | Correction | Summary
    return [event.seq for event in events if isinstance(event, kinds)]


def _unsummarised(events: Sequence[Event]) -> list[Event]:
    return [event for event in events if not isinstance(event, Summary)]


def _stable_keys(state: dict[str, str], tool: Any) -> dict[str, str]:
    """Return the part of the state that must be the same on every attempt."""
    loose = ("temp:", "app:", "user:") if tool.background else "temp:"
    return {key: value for key, value in state.items() if not key.startswith(loose)}
