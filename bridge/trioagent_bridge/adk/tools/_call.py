"""This module makes one call of an ADK tool, between the callbacks of its agent.

All of this code runs on the asyncio loop.
"""

import copy
import logging
from collections.abc import Mapping
from typing import Any

import pydantic
from google.adk.agents.llm_agent import LlmAgent
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.set_model_response_tool import SetModelResponseTool
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.genai import types

from trioagent import Deferred, Refused, ToolContext

from .._content import media_of_response, to_response_parts, unwrapped, wrapped
from .._exits import run_tool
from .._private_api import (
    NodeInterruptedError,
    apply_confirmation_gate,
)
from .._refusals import NO_INPUT_STREAM, NO_PAUSE, Unsupported, reads_input_stream
from .._results import decoded, take_media, with_attached_media, with_our_media
from ..context._callbacks import ToolCallbacks
from ..context._credentials import authorize_tool
from ..context._invocation import Invocation
from ..context._plugins import announce
from ..context._services import Services
from ..generators._streaming import sending_values
from ..hosting._recorder import unit_around
from ._sign_in import SignInWanted

logger = logging.getLogger("trioagent")

# ADK's error for a node that gives a second value begins so.
_SECOND_VALUE = "Output already set."


class AdkCall:
    """One call of an ADK tool. The order of use is `before`, `run`, `finish`."""

    def __init__(
        self, tool: BaseTool, args: Mapping[str, Any], ctx: ToolContext, services: Services
    ) -> None:
        self.tool = tool
        # The arguments are copied, because a tool that changed one would otherwise change the
        # history.
        self.args = copy.deepcopy(dict(args))
        self.invocation = Invocation(ctx, services, tool.name)
        self.context = self.invocation.context
        self.context.tool_confirmation = _to_confirmation(ctx)
        self._ctx = ctx
        self._agent = services.agent if isinstance(services.agent, LlmAgent) else None
        self._plugins = services.plugins
        self._callbacks = ToolCallbacks(tool, self.args, self.context, self._plugins, self._agent)
        self._started_a_job = False

    @property
    def has_callbacks_after(self) -> bool:
        return self._agent is not None and bool(
            self._agent.after_tool_callback
            or self._agent.on_tool_error_callback
            or self._plugins.plugins
        )

    async def before(self) -> object:
        """Return what a callback gives in the tool's place, if one does."""
        return await self._callbacks.before()

    async def run(self, *, streaming: bool = False) -> object:
        """Return the tool's value. If it is `streaming`, each value that it yields is emitted."""
        if reads_input_stream(self.tool):
            raise Unsupported(f"{self.tool.name} {NO_INPUT_STREAM}")
        if (held := await apply_confirmation_gate(self.tool, self.args, self.context)) is not None:
            return held
        await authorize_tool(self.tool, self.invocation)
        tool = sending_values(self.tool, self._emit) if streaming else self.tool
        try:
            value = await run_tool(tool, self.args, self.context)
        except NodeInterruptedError:
            if unit_around(self.invocation.adk) is not None:
                raise
            raise Unsupported(
                f"a node of {self.tool.name} is waiting for input, and {NO_PAUSE}"
            ) from None
        except ValueError as error:
            if not str(error).startswith(_SECOND_VALUE):
                raise
            raise ValueError(
                f"{self.tool.name} yielded a second value, and a call has one result: yield "
                "progress as Event(message=...). To stream values, make it an async generator that "
                "needs no confirmation and yields no events, or pass from_adk(..., background=True)"
            ) from error
        failed = isinstance(value, dict) and value.get("error")
        self._started_a_job = self.tool.is_long_running and not failed
        return value

    async def finish(
        self, value: object, error: Exception | None, confirm_timeout: float | None
    ) -> object:
        """Return the result as it is to be stored, a `Deferred`, or a `SignInWanted`."""
        if isinstance(error, Unsupported):
            raise error
        if error is not None:
            value = await self._callbacks.recover(error)
        value = await self._callbacks.after(value)
        actions = self.context.actions
        if config := actions.requested_auth_configs.pop(self._ctx.call_id, None):
            return SignInWanted(config, self.invocation.delta())
        if asked := actions.requested_tool_confirmations.pop(self._ctx.call_id, None):
            details = {"hint": asked.hint, "payload": asked.payload}
            return Deferred(details, call_again=True, timeout=confirm_timeout)
        if self._started_a_job:
            # On a long-running tool this flag is meant to keep the interim status from the model,
            # and must not apply to the final result.
            actions.skip_summarization = None
            self.invocation.apply_actions(self._ctx)
            return Deferred(take_media(_to_result(value, self.tool.name))[0] if value else None)
        result = await self._announce(_to_result(decoded(self.tool, value), self.tool.name))
        if isinstance(self.tool, SetModelResponseTool):
            answer, actions.set_model_response = actions.set_model_response, None
            if answer is None:
                raise Refused(result.get("error", "The answer was not set."))
            self.invocation.apply_actions(self._ctx)
            return answer
        self.invocation.apply_actions(self._ctx)
        # A result that skips summarization becomes the agent's answer, so it is unwrapped. A model
        # is still shown it in ADK's wrapping.
        return unwrapped(result) if actions.skip_summarization else result

    def _emit(self, value: object) -> None:
        self._ctx.emit(_to_result({"value": value}, self.tool.name)["value"])

    async def _announce(self, result: dict[str, Any]) -> dict[str, Any]:
        if not self._plugins.plugins:
            return result
        response, media = take_media(result)
        ours = types.FunctionResponse(
            id=self._ctx.call_id,
            name=self.tool.name,
            response=response,
            parts=to_response_parts(media),
        )
        content = types.Content(role="user", parts=[types.Part(function_response=ours)])
        event = await announce(self.invocation, self.invocation.event(content=content))
        match event.get_function_responses():
            case [theirs]:
                value = with_attached_media(theirs.response, media_of_response(theirs.parts))
                return _to_result(value, self.tool.name)
        raise Unsupported(
            f"{self.tool.name} ran, and a plugin's on_event_callback took its result away: "
            "every call needs one, so leave one function_response in the event"
        )


def _to_confirmation(ctx: ToolContext) -> ToolConfirmation | None:
    """Return the call's answer as ADK's confirmation.

    An answer that is neither a yes nor a no counts as none, so that the tool asks again.
    """
    if ctx.answer is None:
        return ToolConfirmation(confirmed=True) if ctx.confirmed else None
    given = {"confirmed": ctx.answer} if isinstance(ctx.answer, bool) else ctx.answer
    try:
        return ToolConfirmation.model_validate(given, strict=True)
    except pydantic.ValidationError:
        logger.warning(
            "call %s of run %s is asked about again: answer with True, False or "
            "{'confirmed': True, 'payload': ...}",
            ctx.call_id,
            ctx.run_id,
        )
        return None


def _to_result(value: object, name: str) -> dict[str, Any]:
    """Return the JSON that ADK would send a model, with our parts for its media."""

    def to_json(value: object) -> Any:
        response = types.FunctionResponse.model_construct(response={"value": value})
        try:
            return response.model_dump(mode="json", exclude_none=True)["response"]["value"]
        except (TypeError, ValueError) as error:
            raise Unsupported(f"{name} ran, but results have to be JSON: {error}") from error

    result: dict[str, Any] = with_our_media(wrapped(value), to_json)
    return result
