"""An ADK tool as one of ours."""

import copy
import functools
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from google.adk.tools.base_tool import BaseTool
from google.adk.workflow._errors import NodeInterruptedError
from google.genai import types

from trioagent import Tool, ToolContext, ToolSpec

from .._crossing import call_asyncio
from ._context import Invocation, Services
from ._credentials import authorize_tool
from ._refusals import NO_WAITING, Unsupported, check_part, service_needed
from ._running import call_adk

logger = logging.getLogger("trioagent")


def check_tool(tool: BaseTool, services: Services) -> None:
    check_part(tool)
    if (needed := service_needed(tool)) and getattr(services, needed) is None:
        raise TypeError(f"{tool.name} needs a service: pass one, as from_adk(part, {needed}=...)")


class AdkTool(Tool):
    """The arguments go to the tool unchecked: ADK's tools answer bad ones themselves."""

    def __init__(
        self, tool: BaseTool, spec: ToolSpec, services: Services, options: Mapping[str, Any]
    ) -> None:
        super().__init__(**{"name": spec.name, **options})
        self.via = call_asyncio
        self._tool = tool
        self._spec = spec
        self._services = services

    @property
    def description(self) -> str:
        return self._spec.description

    @property
    def parameters(self) -> Mapping[str, Any]:
        return self._spec.parameters

    def bind(self, args: Mapping[str, Any]) -> Callable[[ToolContext], Awaitable[Any]]:
        return lambda ctx: call_adk(self.name, functools.partial(self._call, args, ctx))

    async def _call(self, args: Mapping[str, Any], ctx: ToolContext) -> dict[str, Any]:
        invocation = Invocation(ctx, self._services, self.name)
        try:
            # A copy, or a tool that changed its argument would change the history.
            value = await self._run(copy.deepcopy(dict(args)), invocation)
            try:
                invocation.settle(ctx)
                return _to_result(value, self.name)
            except (TypeError, ValueError) as error:
                raise Unsupported(
                    f"{self.name} ran, but its result and state have to be JSON: {error}"
                ) from error
        except Unsupported as error:
            # The model is told too, but only the program's author can mend it.
            logger.error("call %s of run %s failed: %s", ctx.call_id, ctx.run_id, error)
            raise

    async def _run(self, args: dict[str, Any], invocation: Invocation) -> object:
        if await self._tool.check_require_confirmation(args, invocation.context):
            raise Unsupported(f"{self.name} requires confirmation, and {NO_WAITING}")
        await authorize_tool(self._tool, invocation)
        try:
            return await self._tool.run_async(args=args, tool_context=invocation.context)
        except NodeInterruptedError:
            raise Unsupported(
                f"a node of {self.name} is waiting for input, and {NO_WAITING}"
            ) from None


def _to_result(value: object, name: str) -> dict[str, Any]:
    """Return the JSON that ADK would send a model."""
    if _holds_media(value):
        raise Unsupported(
            f"{name} returned media in a Part, and a result is JSON: save it with "
            "tool_context.save_artifact, and give the agent load_artifacts"
        )
    response = types.FunctionResponse.model_construct(
        response=value if isinstance(value, dict) else {"result": value}
    )
    result: dict[str, Any] = response.model_dump(mode="json", exclude_none=True)["response"]
    return result


def _holds_media(value: object) -> bool:
    if isinstance(value, types.Part):
        return bool(value.inline_data or value.file_data)
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list | tuple) and any(map(_holds_media, value))
