"""This module has a call wait for a sign-in, and gives its tool the credential when it is back.

The question is the one that ADK would put to a client, under an id of its own. The call rests on
it, and is then made again. ADK itself checks the answer against the request, which is kept in a
note because the question has none of its secrets.
"""

import contextlib
import hashlib
import logging
from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple

from google.adk.auth.auth_tool import AuthConfig
from google.adk.sessions.state import State
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.function_tool import FunctionTool
from google.adk.tools.tool_context import ToolContext as AdkToolContext

from trioagent import ModelMessage, Question, Refused, RunContext, ToolContext, ToolResult
from trioagent._sealing import KEY_VARIABLE, seal, unseal
from trioagent.engine._guest import Guest, Lane, Report

from .._content import unwrapped, wrapped
from .._private_api import store_auth_response
from ..context._invocation import Invocation
from ..context._notes import opened, protected, to_json
from ..context._sealed import keys_to_seal
from ..context._session import SIGN_IN_TOOL_PREFIX
from ..hosting._codes import exchanging_once
from ..hosting._questions import asked_again, sign_in_question

logger = logging.getLogger("trioagent")

_AGAIN = "run %s asks for a sign-in again, as %s"


class SignInWanted(NamedTuple):
    """What comes of a call whose tool has asked for a sign-in, with its changes to the state."""

    request: AuthConfig
    delta: Mapping[str, Any]


class SignIns:
    """The sign-ins of one call, for one attempt at it. Make it on Trio."""

    def __init__(self, ctx: ToolContext) -> None:
        self._ctx, self._lane = ctx, Lane("", ctx.agent)
        self._guest = Guest(ctx) if ctx.attempt > 1 else None
        notes = map(opened, self._guest.notes if self._guest else ())
        self._asked = [data for data in notes if "sign_in" in data]

    @contextlib.asynccontextmanager
    async def given_to(self, invocation: Invocation) -> AsyncIterator[None]:
        """Give the tool the credentials that it has asked for, for the length of this block.

        If an answer is of no use, the question is asked again, and the call rests. Enter the block
        on the asyncio loop.
        """
        if self._guest is None or not self._asked:
            yield
            return
        state = invocation.context.state
        for data in self._asked:
            state.update(data["state"])
        latest = {data["request"].get("credentialKey"): data for data in self._asked}
        async with exchanging_once(self._guest, self._ctx.agent):
            for data in latest.values():
                await self._take_answer(self._guest, data, state)
            invocation.has_signed_in = True
            yield

    async def wait_if_wanted(self, outcome: object) -> object:
        """Return a call's outcome. If its tool wants a sign-in, ask for that and rest instead.

        Call it on Trio.
        """
        if not isinstance(outcome, SignInWanted):
            return outcome
        ctx, request = self._ctx, to_json(outcome.request)
        place = f"{ctx.run_id} {ctx.call_id} {len(self._asked)}"
        key = f"adk-{hashlib.sha256(place.encode()).hexdigest()[:32]}"
        lasting = {k: v for k, v in outcome.delta.items() if not k.startswith("temp:")}
        data = {"sign_in": key, "request": request, "state": to_json(lasting)}
        guest = self._guest or Guest(ctx)
        try:
            seal(None)  # The user must not be sent to sign in if the answer cannot be stored.
        except ValueError as error:
            await guest.fail(error)
        report = Report(protected(data, keys_to_seal(ctx, outcome.delta, has_signed_in=True)))
        args = {"functionCallId": ctx.call_id, "authConfig": request}
        await guest.store(self._lane, report, asks=[sign_in_question(key, ctx.agent, args)])
        await guest.rest([key])
        raise AssertionError("a call that rests is unwound")

    async def _take_answer(self, guest: Guest, data: Mapping[str, Any], state: State) -> None:
        key, request = data["sign_in"], AuthConfig.model_validate(data["request"])
        if (ended := guest.end_of(key)) is None:
            return await guest.rest([key])
        assert isinstance(ended.wait, Question)
        assert ended.answer is not None
        if (why := ended.answer.declined) is not None:
            raise Refused(f"The user declined to sign in.{why and f' The reason given: {why}'}")
        made = request.exchanged_auth_credential
        if "sealed" in data and made and made.oauth2 and made.oauth2.code_challenge_method:
            # Without its verifier the code is of no use, so the tool has to make a new request.
            problem = f"it was begun under another key: give every process the same {KEY_VARIABLE}"
            logger.error(_AGAIN, self._ctx.run_id, problem)
            return None
        try:
            answer = unwrapped(wrapped(unseal(ended.answer.value)))
        except LookupError as error:
            problem = str(error)
        else:
            if await store_auth_response(
                requested=request, response=answer, state=state, interrupt_id=key
            ):
                return None
            problem = "the answer has no credential, or is not for this request"
        logger.error(_AGAIN, self._ctx.run_id, problem)
        await guest.store(self._lane, Report({}), asks=[asked_again(ended.wait)])
        return await guest.rest([key])


class SignInTool(FunctionTool):
    """The tool that stands in for a toolset that cannot list its own before a sign-in.

    It is needed because only a call can wait for an answer. A converted agent calls it by itself,
    before it asks its model.
    """

    def __init__(self, toolset: BaseToolset, config: AuthConfig) -> None:
        async def sign_in(tool_context: AdkToolContext) -> dict[str, bool]:
            # This is imported late because it loads authlib.
            from google.adk.auth.credential_manager import CredentialManager

            own = config.model_copy(deep=True)
            if await CredentialManager(own).get_auth_credential(tool_context) is None:
                tool_context.request_credential(own)
            return {"signed_in": True}

        # The name is stored with the call, so it has to be the same in every process.
        kind, prefix = type(toolset).__name__, toolset.tool_name_prefix
        url = getattr(getattr(toolset, "connection_params", None), "url", None)
        digest = hashlib.sha256(f"{kind} {prefix} {url} {config.credential_key}".encode())
        sign_in.__name__ = f"{SIGN_IN_TOOL_PREFIX}{digest.hexdigest()[:8]}"
        sign_in.__doc__ = (
            f"Have the user sign in to {prefix or kind}, which gives you more tools. "
            "Call this before you say that you cannot do something."
        )
        super().__init__(sign_in)

    @classmethod
    def of(cls, toolset: BaseToolset) -> "SignInTool | None":
        config = toolset.get_auth_config()
        return None if config is None else cls(toolset, config)

    def has_open_call(self, ctx: RunContext) -> bool:
        answered = set()
        for message in reversed(ctx.messages):
            if isinstance(message, ToolResult):
                answered.add(message.call_id)
            elif isinstance(message, ModelMessage):
                return any(c.name == self.name and c.id not in answered for c in message.calls)
        return False
