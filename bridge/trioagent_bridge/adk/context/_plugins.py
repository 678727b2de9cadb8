"""This module tells an app's plugins of events and of failures, as ADK's runner would."""

import contextlib
from collections.abc import AsyncIterator

from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.invocation_context import InvocationContext
from google.adk.agents.llm_agent import LlmAgent
from google.adk.events.event import Event
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.plugins.plugin_manager import PluginManager

from .._private_api import planning
from ._invocation import Invocation


def listens(plugins: PluginManager, *callbacks: str) -> bool:
    """Return whether any plugin overrides one of these callbacks."""
    return any(
        getattr(getattr(plugin, name), "__func__", None) is not getattr(BasePlugin, name)
        for plugin in plugins.plugins
        for name in callbacks
    )


def may_rewrite_replies(invocation: InvocationContext) -> bool:
    """Return whether a callback, a plugin or a planner may take back what a model has said."""
    return bool(
        getattr(invocation.agent, "after_model_callback", None)
        or listens(invocation.plugin_manager, "after_model_callback", "on_event_callback")
        or planning.response_rewriting_planner(invocation)
    )


async def show_to_plugins(invocation: Invocation, event: Event) -> Event:
    """Return the event as the plugins leave it."""
    other = await invocation.adk.plugin_manager.run_on_event_callback(
        invocation_context=invocation.adk, event=event
    )
    if other is None:
        return event
    return event.model_copy(update={k: getattr(other, k) for k in other.model_fields_set})


async def announce(invocation: Invocation, event: Event) -> Event:
    """Show the event to the plugins, and add its actions to those of the invocation."""
    event = await show_to_plugins(invocation, event)
    invocation.merge_actions(event.actions)
    return event


@contextlib.asynccontextmanager
async def reporting_errors(
    invocation: Invocation, *, agent_was_told: bool = False
) -> AsyncIterator[None]:
    """Report an exception in this block to the error callbacks, and raise it again.

    It counts as a failure of the agent, of the agents that contain it, and of the run.
    """
    try:
        yield
    except Exception as error:
        failing = invocation.adk.agent
        agent = failing if isinstance(failing, BaseAgent) else None
        while agent is not None:
            if not (agent_was_told if agent is failing else isinstance(agent, LlmAgent)):
                seen = invocation.adk.model_copy(update={"agent": agent})
                await agent._handle_agent_error_callback(seen, error)
            agent = agent.parent_agent
        await invocation.adk.plugin_manager.run_on_run_error_callback(
            invocation_context=invocation.adk, error=error
        )
        raise
