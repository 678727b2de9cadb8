"""One request of an `LlmAgent` to its model, made by ADK's own processors and seen by callbacks.

So the model is asked in ADK's words. All of it runs on the loop.
"""

import json
from collections.abc import Collection, Iterator
from contextlib import aclosing

import attrs
from google.adk.agents._callback_metadata import CallbackType
from google.adk.agents.llm_agent import LlmAgent
from google.adk.flows.llm_flows.core import _finalizer
from google.adk.flows.llm_flows.core._model_call import ADK_AGENT_NAME_LABEL_KEY
from google.adk.flows.llm_flows.extensions import _planning
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.set_model_response_tool import SetModelResponseTool
from google.adk.utils._callback_pipeline import _run_callbacks, _stop_on_non_none
from google.adk.utils._schema_utils import validate_schema
from google.genai import types

from trioagent import (
    ModelMessage,
    ModelReply,
    ModelRequest,
    StepContext,
    Text,
    ToolCall,
    ToolReport,
    ToolResult,
    UserMessage,
)

from ._credentials import authorize_toolset
from ._invocation import Invocation
from ._model_options import apply_settings
from ._plugins import announce, listens
from ._refusals import Unsupported
from ._services import Services

# Our runtime does the work of these, or keeps nothing that they need.
_LEFT_OUT = ("auth", "request_confirmation", "toolset_auth", "interactions", "context_cache")


class Exchange:
    def __init__(
        self, agent: LlmAgent, services: Services, ctx: StepContext, request: ModelRequest
    ) -> None:
        self.llm_request = LlmRequest()
        # A hook of the runner may have changed the messages.
        seen = attrs.evolve(ctx, messages=request.messages)
        self.invocation = Invocation(seen, services, f"a model callback of {agent.name}")
        # Whether the reply can yet be changed, so that it must not be shown as it comes.
        self.held_back = bool(
            agent.after_model_callback
            or listens(services, "after_model_callback", "on_event_callback")
            or _planning.response_rewriting_planner(self.invocation.adk)
        )
        self._agent = agent
        self._ctx = ctx
        self._request = request

    async def begin(self, listed: Collection[str]) -> LlmResponse | None:
        """Make the request, and return the response that stands in for the model's, if any.

        `listed` names the agent's tools, of which a hook of the runner may have withdrawn some.
        """
        if (answer := self._answer_by_tool()) is not None:
            return await self._announce(LlmResponse(content=types.ModelContent(answer)))
        await self._build()
        request, event = self.llm_request, self.invocation.event()
        _withdraw(request, set(listed) - {spec.name for spec in self._request.tools})
        given = await _finalizer.handle_before_model_callback(self.invocation.adk, request, event)
        if given:
            return await self._announce(await self._plan(given))
        if unlisted := {str(each.name) for each in _declarations(request)} - set(listed):
            raise Unsupported(
                f"{', '.join(sorted(unlisted))} was added to a request of {self._agent.name} only, "
                "where a resumed run would not find it: return it from a toolset's get_tools"
            )
        labels = request.config.labels or {}
        request.config.labels = {ADK_AGENT_NAME_LABEL_KEY: self._agent.name, **labels}
        return None

    async def recover(self, error: Exception) -> LlmResponse | None:
        context, request = self.invocation.context, self.llm_request
        given = await self.invocation.adk.plugin_manager.run_on_model_error_callback(
            callback_context=context, llm_request=request, error=error
        )
        return given or await _run_callbacks(
            self._agent.canonical_on_model_error_callbacks,
            _stop_on_non_none,
            callback_type=CallbackType.ON_MODEL_ERROR,
            callback_context=context,
            llm_request=request,
            error=error,
        )

    async def review(self, response: LlmResponse) -> LlmResponse:
        if response.partial or not self.held_back:
            return response
        adk, event = self.invocation.adk, self.invocation.event()
        other = await _finalizer.handle_after_model_callback(adk, response, event)
        return await self._announce(await self._plan(other or response))

    def finish(self, reply: ModelReply) -> ModelReply:
        if self._agent.output_key:
            self._save_output(self._agent.output_key, reply)
        self.invocation.settle(self._ctx)
        withdrawn = {spec.name for spec in self._request.tools} - set(self.llm_request.tools_dict)
        parts = [
            attrs.evolve(part, error="this tool is not on offer now")
            if isinstance(part, ToolCall) and part.name in withdrawn
            else part
            for part in reply.parts
        ]
        return attrs.evolve(reply, parts=parts)

    async def _build(self) -> None:
        for toolset in self._agent.tools:
            if isinstance(toolset, BaseToolset):
                await authorize_toolset(toolset, self.invocation)
        adk, request, flow = self.invocation.adk, self.llm_request, self._agent._llm_flow
        for name in _LEFT_OUT:
            flow.remove_request_processor(name)
        async with aclosing(flow._preprocess_async(adk, request)) as events:
            async for event in events:
                await adk.session_service.append_event(adk.session, event)
        if self._request.instruction:
            request.append_instructions([self._request.instruction])
        apply_settings(self._request.settings, request.config)

    async def _plan(self, response: LlmResponse) -> LlmResponse:
        async for event in _planning.response_processor.run_async(self.invocation.adk, response):
            self.invocation.take_over(event.actions)
        return response

    async def _announce(self, response: LlmResponse) -> LlmResponse:
        if not self.invocation.adk.plugin_manager.plugins:
            return response
        fields = {name: getattr(response, name) for name in LlmResponse.model_fields}
        return await announce(self.invocation, self.invocation.event(**fields))

    def _answer_by_tool(self) -> str | None:
        """A model that cannot have both tools and a schema answers through `set_model_response`."""
        for message in self._this_turn():
            if not isinstance(message, ToolResult):
                break
            if message.name == SetModelResponseTool.NAME and not message.error_code:
                return json.dumps(message.value, ensure_ascii=False)
        return None

    def _save_output(self, key: str, reply: ModelReply) -> None:
        text = "".join(part.text for part in reply.parts if isinstance(part, Text))
        state, schema = self.invocation.context.state, self._agent.output_schema
        if text and not schema:
            before = [m.text for m in self._this_turn() if isinstance(m, ModelMessage)]
            state[key] = "".join([*reversed(before), text])
        elif schema and text.strip() and not any(isinstance(p, ToolCall) for p in reply.parts):
            try:
                state[key] = validate_schema(schema, text)
            except ValueError:
                if self._request.output_schema is None:  # Or else the model is asked again.
                    raise

    def _this_turn(self) -> Iterator[ModelMessage | ToolResult]:
        """The agent's calls and their results since it last took over, the latest first."""
        for message in reversed(self._ctx.messages):
            if message.run_id == self._ctx.run_id and isinstance(message, UserMessage | ToolReport):
                continue
            if (
                not isinstance(message, ModelMessage | ToolResult)
                or (message.run_id, message.author) != (self._ctx.run_id, self._agent.name)
                or (isinstance(message, ModelMessage) and not message.calls)
                or message.actions.ends_turn
                or message.actions.transfer
            ):
                return
            yield message


def _declarations(request: LlmRequest) -> Iterator[types.FunctionDeclaration]:
    for tool in request.config.tools or ():
        yield from getattr(tool, "function_declarations", None) or ()


def _withdraw(request: LlmRequest, names: Collection[str]) -> None:
    if not names:
        return
    tools = []
    for tool in request.config.tools or ():
        if isinstance(tool, types.Tool) and tool.function_declarations:
            left = [each for each in tool.function_declarations if each.name not in names]
            tool = tool.model_copy(update={"function_declarations": left or None})
        if tool != types.Tool():
            tools.append(tool)
    request.config.tools = tools or None
    request.tools_dict = {k: tool for k, tool in request.tools_dict.items() if k not in names}
