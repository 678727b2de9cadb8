"""This module makes one of our tools of an ADK tool."""

import copy
import functools
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool

from trioagent import RunContext, Tool, ToolContext, ToolSpec, current_stop_reason
from trioagent.engine._guest import Guest

from ...into_asyncio._crossing import call_asyncio
from .._artifacts import OffersArtifacts
from .._private_api import NodeTool
from .._refusals import Unsupported, check_component, service_needed
from .._running import call_adk, finish_despite_stop
from ..context._invocation import Invocation
from ..context._services import Services
from ..generators._streaming import is_async_generator, streams
from ..hosting._hosts import host_tool
from ._call import AdkCall
from ._sign_in import SignIns

logger = logging.getLogger("trioagent")


def check_tool(tool: BaseTool, services: Services) -> None:
    check_component(tool, in_an_agent=services.agent is not None)
    if (needed := service_needed(tool)) and getattr(services, needed) is None:
        raise TypeError(f"{tool.name} needs a service: pass one, as from_adk(part, {needed}=...)")


def runs_nodes(tool: BaseTool) -> bool:
    """Return whether a tool has ADK run nodes or agents, whose work is stored as it goes."""
    return isinstance(tool, NodeTool | AgentTool)


def may_ask(options: Mapping[str, Any], *, requires: bool = False) -> Mapping[str, Any]:
    """Return a tool's options, changed so that the runtime lets the tool ask for a confirmation.

    If ADK's tool `requires` one, or there is a `confirm_timeout`, the runtime needs a `confirm`
    option. The one that is added always says no, which leaves the decision to ADK's tool.
    """
    if (requires or "confirm_timeout" in options) and not options.get("confirm"):
        return {**options, "confirm": lambda: False}
    return options


class AdkTool(Tool, OffersArtifacts):
    """An ADK tool as one of ours.

    The arguments go to the tool unchecked, because ADK's tools answer bad ones themselves.
    """

    def __init__(
        self, tool: BaseTool, spec: ToolSpec, services: Services, options: Mapping[str, Any]
    ) -> None:
        may_wait = options.get("confirm") or "confirm_timeout" in options
        options = {"name": spec.name, "background": not may_wait and streams(tool), **options}
        # Only this flag is known in advance. Any other wish for a confirmation shows once the tool
        # is called.
        self._requires = bool(getattr(tool, "_require_confirmation", False))
        Tool.__init__(self, **may_ask(options, requires=self._requires))
        self.via = call_asyncio
        self._tool = tool
        self._streaming = self.background and is_async_generator(tool)
        self._spec = spec
        self._services = services

    @property
    def description(self) -> str:
        return self._spec.description

    @property
    def parameters(self) -> Mapping[str, Any]:
        return self._spec.parameters

    async def needs_confirmation(self, args: Mapping[str, Any], ctx: RunContext) -> bool:
        async def ask() -> bool:
            context = Invocation(ctx, self._services, self.name).context
            return await self._tool.check_require_confirmation(copy.deepcopy(dict(args)), context)

        if await super().needs_confirmation(args, ctx):
            return True
        name, threads = f"{self.name}.require_confirmation", self._services.threads
        return self._requires and bool(await call_adk(name, ask, threads=threads))

    def bind(self, args: Mapping[str, Any]) -> Callable[[ToolContext], Awaitable[Any]]:
        return functools.partial(self._logged, args)

    async def _logged(self, args: Mapping[str, Any], ctx: ToolContext) -> object:
        try:
            sign_ins = SignIns(ctx)
            return await sign_ins.wait_if_wanted(await self._make(args, ctx, sign_ins))
        except Unsupported as error:
            # The model is told too, but only the program's author can mend it.
            logger.error("call %s of run %s failed: %s", ctx.call_id, ctx.run_id, error)
            raise

    async def _make(self, args: Mapping[str, Any], ctx: ToolContext, sign_ins: SignIns) -> object:
        guest = Guest(ctx) if runs_nodes(self._tool) and not self._streaming else None

        async def make() -> object:
            call = AdkCall(self._tool, args, ctx, self._services)
            async with sign_ins.given_to(call.invocation):
                return await see_through(call)

        async def see_through(call: AdkCall) -> object:
            failure = None
            if (value := await call.before()) is None:
                try:
                    run = functools.partial(call.run, streaming=self._streaming)
                    value = await (
                        host_tool(guest, self._tool, self._services, call.invocation, run)
                        if guest
                        else run()
                    )
                except Exception as error:
                    if not call.has_callbacks_after or current_stop_reason() is not None:
                        raise
                    failure = error
            ending = call.finish(value, failure, self.confirm_timeout)
            return await (finish_despite_stop(ending) if call.has_callbacks_after else ending)

        return await call_adk(self.name, make, threads=self._services.threads)
