"""Running the user's own code as an agent, so that a resume takes the same way through it."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from ..records._state import NO_CHANGE, Change
from ..records._values import dumps
from ._agent import BaseAgent, to_agents
from ._composed import StepResult, Workflow, WorkflowContext
from ._host import Paused
from ._outcome import Outcome, typed
from ._place import Opening, Place

Follow = Callable[[Place, Opening], Awaitable[Outcome]]


async def run_workflow(place: Place, agent: Workflow, follow: Follow) -> tuple[Outcome, Change]:
    flow = _Flow(place, follow)
    fields = place.fields(flow.state)
    if step := place.host.log.history.steps.get(place.path):
        fields["messages"] = step.messages_before
    try:
        value = await _call(agent, WorkflowContext(run=flow.run, **fields))
    except* Paused:
        flow.paused = True
    if flow.paused or flow.stepping:
        raise Paused if flow.paused else RuntimeError(f"{agent.name} must await its steps")
    if flow.next_path in place.host.log.history.steps:
        raise place.incompatible(f"took more steps in {agent.name} than this code does")
    change = place.keep(flow.state)
    return (flow.outcome if value is None else flow.outcome.replaced(agent, value)), change


@disable_ki_protection
async def _call(agent: Workflow, ctx: WorkflowContext) -> Any:
    work = agent.function(ctx)
    if not inspect.isawaitable(work):
        raise TypeError(f"the function of the Workflow {agent.name} must be async")
    return await work


class _Flow:
    def __init__(self, place: Place, follow: Follow) -> None:
        self.outcome = Outcome()
        self.paused = self.stepping = False
        self.state = place.state()
        self._place = place
        self._follow = follow
        self._count = 0
        self._shared: dict[str, Any] = {}
        self._look()

    @property
    def next_path(self) -> str:
        return f"{self._place.path}.{self._count}"

    @enable_ki_protection
    async def run(self, agent: BaseAgent) -> StepResult:
        place, host = self._place, self._place.host
        to_agents([agent])
        if self.stepping:
            remedy = "to run agents side by side, run a Parallel of them"
            host.fail(RuntimeError(f"{place.agent.name} takes one step at a time: {remedy}"))
        if self.paused:
            raise Paused
        change = place.keep(self.state)._replace(actions=NO_CHANGE.actions)
        listed = place.agent._below.get(agent.name, (None,))[-1] is agent
        lineage = place.lineage + place.agent._below[agent.name] if listed else (agent,)
        step = place._replace(lineage=lineage, path=self.next_path)
        self.stepping = self.paused = True
        try:
            await trio.lowlevel.checkpoint()
            async with host.parts_of(agent):
                outcome = await self._follow(step, Opening(change, self._news))
            self.paused = False
        except Exception as error:
            # Were it caught, the stored steps would no longer say which way the code went.
            host.fail(error)
            raise Paused from None
        except trio.Cancelled:
            if not host.stopping:
                host.fail(
                    RuntimeError(
                        f"{place.agent.name} cancelled its step {agent.name}, and a step cannot be "
                        "left halfway: use a tool's timeout, max_seconds or run.stop"
                    )
                )
            raise
        finally:
            self.stepping = False
        self._count += 1
        self._look()
        self.outcome = self.outcome.then(outcome)
        plain = outcome.text if outcome.output is None else outcome.output
        output = typed(agent, outcome.text, outcome.typed_by, plain)
        return StepResult(text=outcome.text, output=output, ends_loop=outcome.actions.ends_loop)

    def _look(self) -> None:
        """Show the code the state that it chose its next step by, or else the state as it is."""
        place, log = self._place, self._place.host.log
        own: Mapping[str, Any] = place.lane.state
        step = log.history.steps.get(self.next_path)
        if step is not None and step.started is not None and step.started._shared is not None:
            own, self._news = step.state_before, step.started._shared
        else:
            self._news = _differences(self._shared, log.row.shared)
        kept = {key: value for key, value in self._shared.items() if key not in self._news}
        self._shared = kept | {key: new[0] for key, new in self._news.items() if new}
        self.state.rebase(own, dict(sorted(self._shared.items())), place.host.temp)


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Mapping[str, list[Any]]:
    changed = {k: [v] for k, v in new.items() if k not in old or dumps(v) != dumps(old[k])}
    return changed | {key: [] for key in old if key not in new}
