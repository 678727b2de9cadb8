"""This module makes a step of our run, or one of its calls, the host of ADK's code."""

import functools
import weakref
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, cast

import attrs
import pydantic_core
from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.run_config import RunConfig
from google.adk.apps.app import App
from google.adk.sessions.base_session_service import BaseSessionService
from google.adk.tools.base_tool import BaseTool

from trioagent import StepContext, WorkflowContext
from trioagent.engine._guest import Guest, Lane

from .._running import call_adk
from ..context._invocation import Invocation
from ..context._notes import to_json
from ..context._plugins import reporting_errors
from ..context._services import Services
from ..context._state import is_lasting
from ._passes import Passes
from ._programs import Caller, run_agent_directly, run_app, run_hosted_tool

# These fields of a `RunConfig` may hold keys or live objects, so they are not stored.
_NOT_STORED = {"http_options", "telemetry"}


@attrs.frozen(eq=False, repr=False)
class HostedStep:
    """The function of a workflow that has ADK run `services.agent`.

    With an `app`, that agent is the app's root, and ADK's own runner runs it. Under an `AdkRunner`,
    `callers` has the caller of each invocation, by the id of its run.
    """

    _services: Services
    _app: App | None
    callers: dict[str, Caller] = attrs.field(factory=dict)
    # The `AdkRunner`'s session service, by the app's name. It is held weakly, so that a runner that
    # the app has dropped can close.
    session_services: MutableMapping[str, BaseSessionService] = attrs.field(
        factory=weakref.WeakValueDictionary
    )

    async def __call__(self, ctx: WorkflowContext) -> object:
        guest, services = Guest(ctx), self._services
        work = functools.partial(self._go_on, guest, guest.context(), ctx)
        value = await call_adk(ctx.agent, work, threads=services.threads)
        return await guest.finish(Lane("", ctx.agent), value)

    async def _go_on(self, guest: Guest, seen: StepContext, ctx: WorkflowContext) -> object:
        agent = self._services.agent
        invocation = Invocation(seen, self._services, ctx.agent, is_hosted=True)
        passes = Passes(guest, self._services, invocation.adk.session, ctx.agent)
        if self._app is not None:
            passes.other_sessions = self.session_services.get(invocation.adk.app_name)
            await self._run_app(self._app, passes, invocation, self.callers.get(ctx.run_id))
        else:
            assert isinstance(agent, BaseAgent)
            async with reporting_errors(invocation, agent_was_told=True):
                await passes.go_on(functools.partial(run_agent_directly, agent, invocation))
        for event in passes.events:
            if event.actions.escalate:
                ctx.end_loop()
            target = event.actions.transfer_to_agent
            if target and self._app is None and not cast(BaseAgent, agent).find_agent(target):
                ctx.transfer(target)
        return passes.answer()

    async def _run_app(
        self, app: App, passes: Passes, invocation: Invocation, caller: Caller | None
    ) -> None:
        config = caller.run_config if caller else None
        if config is None:
            stored = pydantic_core.to_json(passes.settings.get("run_config", {}))
            config = RunConfig.model_validate_json(stored)
        given = config.model_dump(exclude_unset=True, exclude=_NOT_STORED)
        settings = {"run_config": to_json(given)}
        # A pass that is run again begins with the state from before its message.
        earlier = passes.settings.get("state_delta", {}) if passes.cut_off else {}
        delta = {**earlier, **((caller and caller.state_delta) or {})}
        if lasting := {k: v for k, v in delta.items() if is_lasting(k, v)}:
            settings["state_delta"] = to_json(lasting)
        program = functools.partial(run_app, app, invocation, caller, config, delta or None)
        try:
            await passes.go_on(program, caller.responses if caller else None, **settings)
        finally:
            if caller is not None:
                caller.error, caller.state_delta = passes.error, None


async def host_tool(
    guest: Guest,
    tool: BaseTool,
    services: Services,
    invocation: Invocation,
    run: Callable[[], Awaitable[object]],
) -> Any:
    """Run a tool that runs nodes or agents, storing their work, and return its value.

    If one of them has to wait for an answer, the tool's call rests.
    """
    values: list[object] = []
    passes = Passes(guest, services, invocation.adk.session, invocation.context.agent_name)
    await passes.go_on(functools.partial(run_hosted_tool, tool, run, values, invocation))
    # ADK takes a graph that ends with no output for one that waits.
    return values[0] if values else None
