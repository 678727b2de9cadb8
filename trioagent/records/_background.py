"""The fold of a run's background calls, and of the model's requests to stop them.

A request to stop takes effect when its model message is stored, and not when its tool runs. So
which calls it has stopped follows from the events alone, and is the same after any resume.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ._events import Event, ToolReport, ToolResult
from ._parts import ToolCall

# The key of the state that has the outcomes of the requests to stop. ADK uses the same key.
OUTCOMES_KEY = "_adk_long_running_tool_cancellations"


class BackgroundCall(NamedTuple):
    """A background call that has not ended."""

    call: ToolCall
    # The session's own keys as of the call's model message.
    state: Mapping[str, Any]


class BackgroundCalls:
    """The background calls of one conversation in the latest run."""

    __slots__ = ("halted", "live", "stop_requests")

    def __init__(self) -> None:
        # The calls that have not ended, by id.
        self.live: dict[str, BackgroundCall] = {}
        # The tools of the calls that were told to stop and have not unwound, by call id.
        self.halted: dict[str, str] = {}
        # For each request, by its call id: the tool that it names, and the calls that it hit.
        self.stop_requests: dict[str, tuple[str, list[str]]] = {}

    def add_call(self, call: ToolCall, state: Mapping[str, Any]) -> None:
        """Take in a stored call that starts a background tool, or asks to stop one."""
        if call.kind == "background":
            self.live[call.id] = BackgroundCall(call, dict(state))
            return
        name = call.args["function_name"]
        hit = [each.call.id for each in self.live.values() if each.call.name == name]
        self.halted.update(dict.fromkeys(hit, name))
        self.stop_requests[call.id] = name, hit

    def halt_all(self) -> None:
        """Mark every call to be stopped, because its agent will not hear from it again."""
        self.halted.update({call_id: each.call.name for call_id, each in self.live.items()})

    def add_report(self, report: ToolReport) -> bool:
        """Take in a report, and return whether it is news to the model."""
        if report.status == "running":
            return True
        del self.live[report.call_id]
        if report.status != "pending":
            self.halted.pop(report.call_id, None)
        return report.error_code != "TOOL_STOPPED"

    def outcome(self, request_id: str) -> Literal["cancelled", "pending", "not_found"]:
        """Return how far a request to stop has got."""
        _, hit = self.stop_requests[request_id]
        if not hit:
            return "not_found"
        return "pending" if any(call_id in self.halted for call_id in hit) else "cancelled"

    def note_in_state(self, event: Event, state: dict[str, Any]) -> bool:
        """Keep the outcomes of the requests in `state`, and return whether they have changed.

        They are derived here and not stored, so they cannot disagree with the results.
        """
        found = state.get(OUTCOMES_KEY)
        outcomes = dict(found) if isinstance(found, dict) else {}
        match event:
            case ToolResult(error_code=None) if event.call_id in self.stop_requests:
                name, status = self.stop_requests[event.call_id][0], self.outcome(event.call_id)
            case ToolReport(name=name) if outcomes.get(name) == "pending":
                status = "pending"
            case _:
                return False
        if status == "pending" and name not in self.halted.values():
            status = "cancelled"
        state[OUTCOMES_KEY] = outcomes | {name: status}
        return True
