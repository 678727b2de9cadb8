"""The fold of a run's background calls, and of the model's requests to stop them.

A request takes effect when its model message is stored. So what it has stopped follows from the
events alone, and it means the same however often it is replayed.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ._events import Event, ToolReport, ToolResult
from ._parts import ToolCall

# Where ADK keeps the same outcomes.
OUTCOMES_KEY = "_adk_long_running_tool_cancellations"


class Job(NamedTuple):
    call: ToolCall
    # The session's own keys as of the call's model message.
    state: Mapping[str, Any]


class Jobs:
    __slots__ = ("_requests", "halted", "live")

    def __init__(self) -> None:
        self.live: dict[str, Job] = {}
        # The tools of the calls that were told to stop and have not unwound, by call id.
        self.halted: dict[str, str] = {}
        # For each request, by its call id: the tool that it names, and the calls that it hit.
        self._requests: dict[str, tuple[str, list[str]]] = {}

    def add_call(self, call: ToolCall, state: Mapping[str, Any]) -> None:
        if call.kind == "background":
            self.live[call.id] = Job(call, dict(state))
            return
        name = call.args["function_name"]
        hit = [job.call.id for job in self.live.values() if job.call.name == name]
        self.halted.update(dict.fromkeys(hit, name))
        self._requests[call.id] = name, hit

    def halt_all(self) -> None:
        self.halted.update({call_id: job.call.name for call_id, job in self.live.items()})

    def add_report(self, report: ToolReport) -> bool:
        """Take in a report, and return whether it is news to the model."""
        if report.status == "running":
            return True
        del self.live[report.call_id]
        if report.status != "pending":
            self.halted.pop(report.call_id, None)
        return report.error_code != "TOOL_STOPPED"

    def outcome(self, request_id: str) -> Literal["cancelled", "pending", "not_found"]:
        _, hit = self._requests[request_id]
        if not hit:
            return "not_found"
        return "pending" if any(call_id in self.halted for call_id in hit) else "cancelled"

    def note_in_state(self, event: Event, state: dict[str, Any]) -> bool:
        """Keep the outcomes in `state`, and say if they changed.

        Being derived, they cannot part from their results.
        """
        if not self._requests:
            return False
        found = state.get(OUTCOMES_KEY)
        outcomes = dict(found) if isinstance(found, dict) else {}
        match event:
            case ToolResult(error_code=None) if event.call_id in self._requests:
                name, status = self._requests[event.call_id][0], self.outcome(event.call_id)
            case ToolReport(name=name) if outcomes.get(name) == "pending":
                status = "pending"
            case _:
                return False
        if status == "pending" and name not in self.halted.values():
            status = "cancelled"
        state[OUTCOMES_KEY] = outcomes | {name: status}
        return True
