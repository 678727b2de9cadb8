"""The fold of what a run's guests have stored.

A guest is another framework's code, which a call or a workflow runs as its host. It asks models and
calls tools in an order of its own, many at once, so its events belong to no conversation's rounds.
They are inner events: each has a branch that names its host and one lane of the guest's work. A
lane has at most one reply or one call under way.
"""

import urllib.parse

import attrs

from ._calls import CallRow, Receipt
from ._events import Event, ModelMessage, Note, Question, ToolResult


def inner_branch(outer: str, host: str, lane: str) -> str:
    """Return the branch of a guest's lane.

    It has two slashes in a row. No branch of a `Parallel` has those, because no name is empty.
    """
    return f"{outer}//{host}#{urllib.parse.quote(lane, safe='@#:', errors='replace')}"


@attrs.define(eq=False, repr=False)
class Guests:
    """The inner events of one run."""

    # By host.
    notes: dict[str, list[Note]] = attrs.Factory(dict)
    latest_texts: dict[str, str] = attrs.Factory(dict)
    # By the id of the call. Each call has a message to itself.
    open_calls: dict[str, ModelMessage] = attrs.Factory(dict)
    results: dict[str, ToolResult] = attrs.Factory(dict)
    # The ids of the calls that replies have asked for while this process has had the run.
    promised_ids: set[str] = attrs.Factory(set)
    # By the id of a question, the host whose guest has asked it or is about to.
    askers: dict[str, str] = attrs.Factory(dict)

    def add(self, host: str, event: Event) -> None:
        """Take in the next stored event of a host's guest."""
        match event:
            case Note():
                self.notes.setdefault(host, []).append(event)
            case Question():
                self.askers[event.id] = host
            case ModelMessage(calls=[call]):
                self.open_calls[call.id] = event
            case ModelMessage(interrupted=False):
                self.latest_texts[host] = event.text
            case ToolResult():
                del self.open_calls[event.call_id]
                self.results[event.call_id] = event

    def open_row(self, receipt: Receipt) -> CallRow:
        """Return the row of an open call that has this receipt."""
        message = self.open_calls[receipt.call_id]
        return CallRow(receipt, "open", message.author, message.branch)
