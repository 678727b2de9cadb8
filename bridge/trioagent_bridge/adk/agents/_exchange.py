"""This module takes one request of an `LlmAgent` through ADK's own processors and callbacks.

The model is therefore asked in the words that ADK would use. All of this code runs on the asyncio
loop.
"""

import json
from collections.abc import Collection, Iterator
from contextlib import aclosing

import attrs
from google.adk.agents.llm_agent import LlmAgent
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.set_model_response_tool import SetModelResponseTool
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

from .._private_api import (
    ADK_AGENT_NAME_LABEL_KEY,
    CallbackType,
    finalizer,
    planning,
    run_callbacks,
    set_session_id,
    stop_on_non_none,
    validate_schema,
)
from .._refusals import Unsupported
from ..context._credentials import authorize_toolset
from ..context._invocation import Invocation
from ..context._plugins import announce, may_rewrite_replies
from ..context._services import Services
from ..context._session import SIGN_IN_TOOL_PREFIX
from ..models._settings import apply_settings
from ..models._tools import declarations_of, withdraw_tools

# These request processors of ADK's are removed, because our runtime does their work, or does not
# keep what they need.
_LEFT_OUT = ("auth", "request_confirmation", "toolset_auth", "interactions", "context_cache")
_NOT_SIGNED_IN = "Some of your tools are missing, because the user has not signed in to use them."


class ModelExchange:
    """One request and its reply. The order of use is `begin`, `recover`, `review`, `finish`."""

    def __init__(
        self, agent: LlmAgent, services: Services, ctx: StepContext, request: ModelRequest
    ) -> None:
        self.llm_request = LlmRequest()
        # A hook of the runner may have changed the messages.
        seen = attrs.evolve(ctx, messages=request.messages)
        self.invocation = Invocation(seen, services, f"a model callback of {agent.name}")
        # If a callback or a planner may still change the reply, it must not be shown as it streams.
        self.held_back = may_rewrite_replies(self.invocation.adk)
        self._agent = agent
        self._ctx = ctx
        self._request = request
        # The tool that is called in place of the model, for a toolset that needs a sign-in.
        self._sign_in: str | None = None

    async def begin(self, listed: Collection[str]) -> LlmResponse | None:
        """Make the request, and return the response that stands in for the model's, if any.

        `listed` names the agent's tools, of which a hook of the runner may have withdrawn some.
        """
        if (answer := self._answer_by_tool()) is not None:
            return await self._announce(LlmResponse(content=types.ModelContent(answer)))
        sign_ins = {name for name in listed if name.startswith(SIGN_IN_TOOL_PREFIX)}
        if wanted := sorted(sign_ins - self._failed_calls()):
            self._sign_in = wanted[0]
            call = types.Part.from_function_call(name=self._sign_in, args={})
            return LlmResponse(content=types.ModelContent(call))
        await self._build()
        request, event = self.llm_request, self.invocation.event()
        if sign_ins:
            withdraw_tools(request, request.tools_dict.keys() - set(listed))
            request.append_instructions([_NOT_SIGNED_IN])
        withdraw_tools(request, set(listed) - {spec.name for spec in self._request.tools})
        set_session_id(request, self.invocation.adk.session.id)
        given = await finalizer.handle_before_model_callback(self.invocation.adk, request, event)
        if given:
            return await self._announce(await self._plan(given))
        if unlisted := {str(each.name) for each in declarations_of(request)} - set(listed):
            raise Unsupported(
                f"{', '.join(sorted(unlisted))} was added to a request of {self._agent.name} only, "
                "where a resumed run would not find it: return it from a toolset's get_tools"
            )
        labels = request.config.labels or {}
        request.config.labels = {ADK_AGENT_NAME_LABEL_KEY: self._agent.name, **labels}
        return None

    async def recover(self, error: Exception) -> LlmResponse | None:
        """Return the response that a plugin or a callback gives in place of an error, if any."""
        context, request = self.invocation.context, self.llm_request
        given = await self.invocation.adk.plugin_manager.run_on_model_error_callback(
            callback_context=context, llm_request=request, error=error
        )
        return given or await run_callbacks(
            self._agent.canonical_on_model_error_callbacks,
            stop_on_non_none,
            callback_type=CallbackType.ON_MODEL_ERROR,
            callback_context=context,
            llm_request=request,
            error=error,
        )

    async def review(self, response: LlmResponse) -> LlmResponse:
        """Return the response as the after-model callbacks, planner and plugins leave it."""
        if response.partial or not self.held_back:
            return response
        adk, event = self.invocation.adk, self.invocation.event()
        other = await finalizer.handle_after_model_callback(adk, response, event)
        return await self._announce(await self._plan(other or response))

    def finish(self, reply: ModelReply) -> ModelReply:
        """Apply what the callbacks asked for, and fail the calls of tools that they withdrew."""
        if self._sign_in is not None:
            return reply
        if self._agent.output_key:
            self._save_output(self._agent.output_key, reply)
        self.invocation.apply_actions(self._ctx)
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
        # ADK puts a tool's `response_scheduling` on each of its results. We store only a result's
        # value, so it is put back here.
        for part in (part for content in request.contents for part in content.parts or ()):
            if (result := part.function_response) and result.name in request.tools_dict:
                scheduling = request.tools_dict[result.name].response_scheduling
                if scheduling is not None and result.scheduling is None:
                    part.function_response = result.model_copy(update={"scheduling": scheduling})

    def _failed_calls(self) -> set[str]:
        """Return the names of the tools that have given an error in this run."""
        results = (each for each in self._ctx.messages if isinstance(each, ToolResult))
        return {r.name for r in results if r.error_code and r.run_id == self._ctx.run_id}

    async def _plan(self, response: LlmResponse) -> LlmResponse:
        async for event in planning.response_processor.run_async(self.invocation.adk, response):
            self.invocation.merge_actions(event.actions)
        return response

    async def _announce(self, response: LlmResponse) -> LlmResponse:
        if not self.invocation.adk.plugin_manager.plugins:
            return response
        fields = {name: getattr(response, name) for name in LlmResponse.model_fields}
        return await announce(self.invocation, self.invocation.event(**fields))

    def _answer_by_tool(self) -> str | None:
        """Return the answer that the model has given through `set_model_response`, if any.

        A model that cannot have both tools and an output schema answers with that tool.
        """
        for message in self._this_step():
            if not isinstance(message, ToolResult):
                break
            if message.name == SetModelResponseTool.NAME and not message.error_code:
                return json.dumps(message.value, ensure_ascii=False)
        return None

    def _save_output(self, key: str, reply: ModelReply) -> None:
        text = "".join(part.text for part in reply.parts if isinstance(part, Text))
        state, schema = self.invocation.context.state, self._agent.output_schema
        if text and not schema:
            before = [m.text for m in self._this_step() if isinstance(m, ModelMessage)]
            state[key] = "".join([*reversed(before), text])
        elif schema and text.strip() and not any(isinstance(p, ToolCall) for p in reply.parts):
            try:
                state[key] = validate_schema(schema, text)
            except ValueError:
                # With an output schema of ours, the runtime asks the model again instead.
                if self._request.output_schema is None:
                    raise

    def _this_step(self) -> Iterator[ModelMessage | ToolResult]:
        """Yield the agent's calls and their results since it last took over, the latest first."""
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
