"""This module has ADK run an agent or node that we cannot convert, as one step of our run."""

import asyncio
import functools
from contextlib import aclosing

from google.adk.agents.base_agent import BaseAgent
from google.adk.events.event import Event
from google.adk.workflow import BaseNode

from trioagent import ModelError, WorkflowContext

from .._content import text_of
from .._private_api import DynamicNodeFailError, NodeInterruptedError
from .._refusals import NO_PAUSE, Unsupported
from .._running import call_adk
from ..context._invocation import Invocation
from ..context._plugins import reporting_errors, show_to_plugins
from ..context._services import Services
from ..context._stand_ins import take_node_events


async def run_as_one_step(node: BaseNode, services: Services, ctx: WorkflowContext) -> object:
    """Return the answer. A cancel stores nothing of the step, and a resume begins it again."""
    return await call_adk(node.name, functools.partial(_run, node, services, ctx))


async def _run(node: BaseNode, services: Services, ctx: WorkflowContext) -> object:
    step = _Step(node, Invocation(ctx, services, node.name))
    async with reporting_errors(step.invocation, agent_was_told=True):
        await (step.run_agent(node) if isinstance(node, BaseAgent) else step.run_node())
        if step.failure is not None:
            raise step.failure
    step.invocation.apply_actions(ctx)
    return step.answer


class _Step:
    """One run of such an agent or node, which collects its answer or failure from its events."""

    def __init__(self, node: BaseNode, invocation: Invocation) -> None:
        self.answer: object = None
        self.failure: Exception | None = None
        self.invocation = invocation
        self._node = node
        take_node_events(invocation.adk, self._take)

    async def run_agent(self, agent: BaseAgent) -> None:
        async with aclosing(agent.run_async(self.invocation.adk)) as events:
            async for event in events:
                target = (await self._take(event)).actions.transfer_to_agent
                if isinstance(self.failure, Unsupported):
                    return
                if target and event.author == agent.name and not agent.find_agent(target):
                    self.invocation.context.actions.transfer_to_agent = target
                    return

    async def run_node(self) -> None:
        context, given = self.invocation.context, self.invocation.adk.user_content
        try:
            output = await context.run_node(self._node, node_input=given, raise_on_wait=True)
        except DynamicNodeFailError as failure:
            raise failure.error from None
        except NodeInterruptedError:
            self.failure = self._pause()
        else:
            self.answer = self.answer if output is None else output

    async def _take(self, event: Event) -> Event:
        await asyncio.sleep(0)  # This lets a cancel land even in an agent that never waits.
        adk = self.invocation.adk
        event = await show_to_plugins(self.invocation, event)
        if event.partial:
            return event
        await adk.session_service.append_event(adk.session, event)
        self.invocation.context.actions.artifact_delta.update(event.actions.artifact_delta)
        if event.actions.escalate:
            self.invocation.context.actions.escalate = True
        text = text_of(event.content)
        if event.long_running_tool_ids:
            self.failure = self._pause()
        elif isinstance(self.failure, Unsupported):
            pass
        elif text or event.output is not None:
            self.answer, self.failure = text or event.output, None
        elif event.error_code:
            self.failure = ModelError(
                f"{event.author} ended with {event.error_code}: resume the run to try again"
            )
        return event

    def _pause(self) -> Unsupported:
        return Unsupported(f"{self._node.name} waits for a person or a job, and {NO_PAUSE}")
