"""Where in a run an agent is at work."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from ..records._errors import RunIncompatible
from ..records._events import Event
from ..records._history import outer_branch
from ..records._lane import Lane
from ..records._record import CallRow, RunRow
from ..records._state import NO_CHANGE, Change, is_stored, is_temp
from ..records._values import copy_json
from ..tools._context import LiveCall, RunContext, State, StepContext, ToolContext
from ._agent import BaseAgent, Lineage
from ._hooks import Hook, hooks_named
from ._host import Host, Paused

E = TypeVar("E", bound=Event)


class Opening(NamedTuple):
    """What a `Workflow` stores with the start of one of its steps."""

    change: Change = NO_CHANGE
    shared: Mapping[str, list[Any]] | None = None


class Place(NamedTuple):
    host: Host
    lineage: Lineage
    path: str
    branch: str

    @property
    def agent(self) -> BaseAgent:
        return self.lineage[-1]

    @property
    def lane(self) -> Lane:
        lanes = self.host.log.history.lanes
        # Until its first step is stored, a branch has the lane that it will fork from.
        return lanes.get(self.branch) or lanes[outer_branch(self.branch)]

    def under(self, agent: BaseAgent, number: int) -> "Place":
        return self._replace(lineage=(*self.lineage, agent), path=f"{self.path}.{number}")

    def incompatible(self, what: str) -> RunIncompatible:
        return RunIncompatible(
            f"run {self.host.log.row.id} {what}: resume it with the code that began it, or abort it"
        )

    def hooks(self, name: str) -> list[Hook]:
        given = self.host.hooks + self.lineage[-1].hooks
        return hooks_named(name, given) if given else []

    def event(self, kind: type[E], /, **fields: Any) -> E:
        run_id = self.host.log.row.id
        return kind(run_id=run_id, author=self.lineage[-1].name, branch=self.branch, **fields)

    def check(self) -> None:
        """Let nothing start once a stop is known."""
        if self.host.stopping:
            raise Paused

    async def stored(self) -> None:
        if not self.host.log.idle:
            await self.host.stored()
        self.check()

    def state(self, *layers: Mapping[str, Any]) -> State:
        layers = layers or (self.lane.state, self.host.log.row.shared, self.host.temp)
        return State(*layers, knows=self.lineage[0]._find)

    def fields(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return context_fields(self.host.log.row, self.agent, self.lane, state, self.host.deps)

    def run_context(self) -> RunContext:
        return RunContext(**self.fields(MappingProxyType(self.state())))

    def step_context(self, state: State) -> StepContext:
        return StepContext(**self.fields(state))

    def tool_context(self, call: LiveCall, before: CallRow) -> tuple[ToolContext, State]:
        """A call sees the state as of its model message."""
        host, lane, call_id = self.host, self.lane, before.receipt.call_id
        row, history = host.log.row, host.log.history
        if before.phase == "background":
            state = self.state(lane.jobs.live[call_id].state, row.shared, dict(host.temp))
        else:
            state = self.state(lane.state, row.pinned.get(self.branch, row.shared), host.temp)
        answer = history.answers.get(call_id)
        is_input = answer is not None and lane.questions[call_id].kind == "input"
        ctx = ToolContext(
            call_id=call_id,
            attempt=before.receipt.attempts + 1,
            confirmed=call_id in history.confirmed,
            answer=copy_json(answer.value) if answer and is_input else None,
            call=call,
            **context_fields(row, self.lineage[-1], lane, state, host.deps),
        )
        return ctx, state

    def keep(self, state: State) -> Change:
        """Apply the changes to `temp:` keys, and return the rest, which are to be stored."""
        change = state.change()
        change.only(is_temp).apply_to(self.host.temp)
        return change.only(is_stored)


def context_fields(
    row: RunRow, agent: BaseAgent, lane: Lane, state: Mapping[str, Any], deps: Any
) -> dict[str, Any]:
    return {
        "run_id": row.id,
        "app": row.app,
        "agent": agent.name,
        "session_id": row.session_id,
        "user": row.user,
        "deps": deps,
        "state": state,
        "messages": lane.messages,
    }
