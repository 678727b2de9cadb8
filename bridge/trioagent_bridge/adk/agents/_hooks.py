"""This module makes hooks of an ADK agent's callbacks.

The same hooks do what ADK's runner does as a run begins and ends: they call the plugins, and
compact the session.
"""

import functools

import attrs
from google.adk.agents.base_agent import BaseAgent
from google.adk.events.event import Event
from google.genai import types

from trioagent import EffectNotice, Hooks, ModelMessage, StepContext, ToolResult, UserMessage

from .._content import text_of
from .._private_api import run_compaction_for_sliding_window_config
from .._refusals import Unsupported
from .._running import call_adk
from ..context._invocation import Invocation
from ..context._plugins import announce, listens, reporting_errors
from ..context._services import Services
from ..context._session import keep_event, user_event


def agent_hooks(services: Services, *, outermost: bool, with_callbacks: bool = True) -> Hooks:
    """Return the hooks for `services.agent`.

    An `outermost` agent is one with which a run can begin or end: the root, or one that transfers
    reach.
    """
    agent = services.agent if with_callbacks and isinstance(services.agent, BaseAgent) else None
    before = agent and (
        agent.before_agent_callback or listens(services.plugins, "before_agent_callback")
    )
    after = agent and (
        agent.after_agent_callback or listens(services.plugins, "after_agent_callback")
    )
    begins = outermost and listens(
        services.plugins, "on_user_message_callback", "before_run_callback"
    )
    ends = outermost and (services.compacts or listens(services.plugins, "after_run_callback"))
    callbacks = _AgentCallbacks(services, agent, outermost)
    return Hooks(
        before_agent=callbacks.before if before or begins else None,
        after_agent=callbacks.after if after or ends else None,
    )


@attrs.frozen
class _AgentCallbacks:
    """The `before_agent` and `after_agent` hooks of one converted agent."""

    _services: Services
    _agent: BaseAgent | None
    _outermost: bool

    async def before(self, ctx: StepContext) -> str | None:
        name = f"{ctx.agent}.before_agent_callback"
        return await call_adk(name, functools.partial(self._before, ctx, name))

    async def after(self, ctx: StepContext, text: str) -> str | None:
        if self._outermost and _has_transferred(ctx):
            return None
        name = f"{ctx.agent}.after_agent_callback"
        return await call_adk(name, functools.partial(self._after, ctx, name))

    async def _before(self, ctx: StepContext, name: str) -> str | None:
        invocation, event = Invocation(ctx, self._services, name), None
        if self._outermost and not _has_begun(ctx):
            event = await _begin_run(invocation, ctx)
        async with reporting_errors(invocation):
            if event is None and self._agent is not None:
                event = await self._agent._handle_before_agent_callback(invocation.adk)
            answer = await _answer_of(event, invocation, name)
        skipped, invocation.adk.end_invocation = invocation.adk.end_invocation, False
        if skipped and answer is None:
            ctx.end_turn()
        if (skipped or answer is not None) and self._outermost:
            await self._end_run(invocation, ctx)
        invocation.apply_actions(ctx)
        return answer

    async def _after(self, ctx: StepContext, name: str) -> str | None:
        invocation, answer = Invocation(ctx, self._services, name), None
        if self._agent is not None:
            async with reporting_errors(invocation):
                event = await self._agent._handle_after_agent_callback(invocation.adk)
                answer = await _answer_of(event, invocation, name)
        if self._outermost and not invocation.context.actions.transfer_to_agent:
            await self._end_run(invocation, ctx)
        invocation.apply_actions(ctx)
        return answer

    async def _end_run(self, invocation: Invocation, ctx: StepContext) -> None:
        services, adk = self._services, invocation.adk
        await services.plugins.run_after_run_callback(invocation_context=adk)
        if services.compacts and services.root is not None:
            async for event in run_compaction_for_sliding_window_config(
                config=services.compaction,
                session=adk.session,
                session_service=adk.session_service,
                agent=services.root,
            ):
                keep_event(ctx, event)


async def _begin_run(invocation: Invocation, ctx: StepContext) -> Event | None:
    """Return the event with which a plugin answers in place of the agents, if one does."""
    adk, plugins = invocation.adk, invocation.adk.plugin_manager
    if (asked := user_event(ctx)) is not None and asked.content is not None:
        given = asked.content.model_copy(deep=True)
        other = await plugins.run_on_user_message_callback(
            user_message=given, invocation_context=adk
        )
        if (given := other or given) != asked.content:
            asked.content = adk.user_content = types.Content(role="user", parts=given.parts)
            adk.session.events[:] = [asked if e.id == asked.id else e for e in adk.session.events]
            keep_event(ctx, asked)
    content = await plugins.run_before_run_callback(invocation_context=adk)
    return invocation.event(content=content) if isinstance(content, types.Content) else None


async def _answer_of(event: Event | None, invocation: Invocation, who: str) -> str | None:
    if event is None or (content := (await announce(invocation, event)).content) is None:
        return None
    if any(part.text is None for part in content.parts or ()):
        raise Unsupported(f"{who} answered with more than text: save files as artifacts")
    return text_of(content)


def _has_begun(ctx: StepContext) -> bool:
    told = UserMessage | EffectNotice
    return any(m.run_id == ctx.run_id and not isinstance(m, told) for m in ctx.messages)


def _has_transferred(ctx: StepContext) -> bool:
    for message in reversed(ctx.messages):
        if not isinstance(message, ModelMessage | ToolResult) or message.author != ctx.agent:
            break
        if message.actions.transfer or isinstance(message, ModelMessage):
            return message.actions.transfer is not None
    return False
