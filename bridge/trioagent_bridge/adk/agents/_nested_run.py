"""This module runs ADK's `AgentTool` as a nested run, which is stored and so can be resumed."""

import json
from collections.abc import Mapping
from typing import Any

import pydantic
from google.adk.agents.llm_agent import LlmAgent
from google.adk.tools import agent_tool

from trioagent import AgentTool, BaseAgent, ToolContext, current_stop_reason

from .._declarations import to_spec
from .._private_api import arg_validation_error, dump_model, get_input_schema
from .._releases import dump_agent_input
from .._running import call_adk
from ..context._forwarding import forwarding_artifacts
from ..context._services import Services
from ..context._session import drop_events_of_other_sessions
from ..tools._call import AdkCall
from ..tools._sign_in import SignIns
from ..tools._tool import AdkTool


class AdkAgentTool(AdkTool, AgentTool):
    """A tool that runs a converted agent as a nested run, between ADK's tool callbacks."""

    _tool: agent_tool.AgentTool

    def __init__(
        self,
        tool: agent_tool.AgentTool,
        agent: BaseAgent,
        services: Services,
        options: Mapping[str, Any],
    ) -> None:
        AdkTool.__init__(self, tool, to_spec(tool._get_declaration()), services, options)
        self.agent = agent

    async def _make(self, args: Mapping[str, Any], ctx: ToolContext, sign_ins: SignIns) -> object:
        async def begin() -> tuple[AdkCall, object]:
            call = AdkCall(self._tool, args, ctx, self._services)
            async with sign_ins.given_to(call.invocation):
                given = await call.before()
            call.invocation.write(ctx)
            return call, given

        async def end() -> object:
            call.invocation.reload(ctx)
            return await call.finish(value, failure, self.confirm_timeout)

        (call, value), failure = await call_adk(self.name, begin), None
        if value is None:
            try:
                with forwarding_artifacts(call.invocation.adk, call.context.actions):
                    value = await self._ask_child(call, ctx)
            except Exception as error:
                if current_stop_reason() is not None:
                    raise
                failure = error
        # This needs no shield, because the child's answer is stored, and a call that is made again
        # finds it.
        return await call_adk(self.name, end)

    async def _ask_child(self, call: AdkCall, ctx: ToolContext) -> object:
        if schema := get_input_schema(self._tool.agent):
            try:
                checked = schema.model_validate(call.args)
            except pydantic.ValidationError as error:
                return arg_validation_error(self._tool.name, error)
            request = dump_agent_input(checked)
        elif not isinstance(request := call.args.get("request", ...), str):
            request = json.dumps(call.args, ensure_ascii=False, sort_keys=True)
        answer = _to_plain(await AgentTool.bind(self, {"request": request})(ctx))
        drop_events_of_other_sessions(ctx)
        if self._tool.skip_summarization:
            call.context.actions.skip_summarization = True
            caller = self._services.agent
            if isinstance(caller, LlmAgent) and caller.output_key and answer:
                plain = isinstance(answer, str) or caller.output_schema
                text = answer if plain else json.dumps(answer, ensure_ascii=False)
                ctx.state[caller.output_key] = text
        return answer


def _to_plain(output: object) -> object:
    if isinstance(output, list):
        return [_to_plain(item) for item in output]
    if isinstance(output, pydantic.BaseModel):
        return dump_model(output)
    return "" if output is None else output
