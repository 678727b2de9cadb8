"""This module makes an agent of a runner, for ADK's code that insists on a `Runner` of its own."""

import contextlib
from collections.abc import AsyncGenerator

from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.invocation_context import InvocationContext
from google.adk.events.event import Event
from google.adk.runners import Runner


class RunnerAgent(BaseAgent):
    """An agent that passes each turn on to `runner`.

    That runner has a session of its own, which begins as a copy of this agent's session.
    """

    runner: Runner

    async def _run_async_impl(self, ctx: InvocationContext) -> AsyncGenerator[Event, None]:
        outer, service = ctx.session, self.runner.session_service
        # An evaluation may use one id for many sessions, which their first events tell apart.
        app, user, name = self.runner.app_name, outer.user_id, f"{outer.id}-{outer.events[0].id}"
        if await service.get_session(app_name=app, user_id=user, session_id=name) is None:
            inner = await service.create_session(
                app_name=app, user_id=user, session_id=name, state=outer.state
            )
            for event in outer.events[:-1]:  # The last is the message of this turn.
                await service.append_event(inner, event.model_copy(deep=True))
        events = self.runner.run_async(
            user_id=user, session_id=name, new_message=ctx.user_content, run_config=ctx.run_config
        )
        async with contextlib.aclosing(events):
            async for event in events:
                yield event.model_copy(update={"invocation_id": ctx.invocation_id})
