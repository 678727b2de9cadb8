"""This module makes one attempt at a call, through the server's questions and any task, to its end.

A call goes in rounds. Each sends `tools/call`, which gives the result, a task, or questions whose
answers go with the next round. A call that has asked a question comes to rest, and is later entered
again from its start. So each round that ended in questions is stored as an effect, and is not sent
a second time.

A round that may become a task is sent inside an effect of its own, because only the reply says
whether it did. Any other call that asks nothing has no effects.
"""

import functools
import itertools
import logging
from collections.abc import Awaitable, Callable
from typing import Any, cast

import mcp_types as types
import pydantic
import trio

from ..agents._family import KnownEffects
from ..engine._maker import Maker
from ..records._errors import EffectUncertain
from ..tools._context import ToolContext
from ..tools._effect import Effect, EffectContext, effect
from ._connection import TASKS_EXTENSION, Connection
from ._connections import Connections
from ._open_requests import Json, OpenRequest
from ._questions import Asker, Numbering
from ._results import to_error_text, to_value
from ._server import CALL_ID_KEY, MCPServerError, RequestFailed, ToolError
from ._tasks import Follower, Task, effect_job, start_mcp_task, task_in

logger = logging.getLogger("trioagent.mcp")

# The results of a `start_mcp_task` that has got no task.
_ANSWERED, _CUT_OFF = {"no_task": "answered"}, {"no_task": "cut off"}
# A stop waits this long for the server to name a task, because nobody could cancel a task whose id
# is unknown. Servers name one at once.
_WAIT_FOR_A_TASK_ID = 2.0
# A server may ask for another round and have no question, as it does while it is busy.
_MOST_EMPTY_ROUNDS, _PAUSE_AFTER_EMPTY_ROUND = 40, 0.25


@effect
async def note_mcp_question(ctx: EffectContext, tool: str) -> dict[str, Any]:
    """Store a round's `inputRequests` and `requestState`, and how the round was sent."""
    return cast(Json, await effect_job.get()())


note_mcp_question._is_note = lambda result: True
KnownEffects.built_in[note_mcp_question.name] = note_mcp_question


class Call:
    """One attempt at a call to a tool of an MCP server."""

    def __init__(
        self,
        connections: Connections,
        tool: types.Tool,
        args: Json,
        ctx: ToolContext,
        *,
        is_sent_once: bool,
    ) -> None:
        self._connections, self._server = connections, connections.server
        self._tool, self._args, self._ctx = tool, args, ctx
        self._may_send = ctx.attempt == 1 or not is_sent_once
        self._asker = Asker(self._server, ctx)
        # Whether the next round's `requestState` comes from the store, and so may be out of date.
        self._is_state_old = False
        # Whether the server refused such a state in this round, so that it was sent with none.
        self._has_begun_again = False
        self._task: Task | None = None
        # How many `start_mcp_task` effects the call has. Each has its number as its label.
        self._starts = len(self._maker.labels_of(start_mcp_task))

    @property
    def _maker(self) -> Maker:
        return cast(Maker, self._ctx._maker_for("a tool of an MCP server"))

    async def make(self) -> Any:
        """Return the value for the model, or raise the error that it is to see."""
        try:
            raw = await self._go_through_rounds()
            result = types.CallToolResult.model_validate(raw, by_name=False)
        except pydantic.ValidationError:
            text = f"{self._server} gave a malformed result. The call may have taken effect."
            raise MCPServerError(text) from None
        except RequestFailed as failure:
            self._name_missing_options(f"{failure} {failure.answer and failure.answer.data}")
            if failure.answer is not None and failure.code == types.INVALID_PARAMS:
                raise ToolError(self._server.quote(failure.answer.message)) from None
            outcome = "may have taken effect" if failure.may_have_arrived else "was not made"
            raise MCPServerError(f"{failure}. The call {outcome}.") from None
        if result.is_error:
            self._name_missing_options(text := to_error_text(result))
            raise ToolError(self._server.quote(text))
        return to_value(result)

    def _name_missing_options(self, error: str) -> None:
        """Log a warning if a server's error suggests that the toolset lacks an option.

        This goes by the error's words, because servers from before 2026 have no code for it.
        """
        for option, is_on, words in [
            ("elicitation", self._server.elicitation, ["elicit"]),
            ("tasks", self._server.tasks, [TASKS_EXTENSION, "task augmentation"]),
        ]:
            if not is_on and any(each in error.lower() for each in words):
                names = self._tool.name, self._server, option, option
                logger.warning("%r of %s seems to need %s: give its toolset %s=True", *names)

    async def _go_through_rounds(self) -> Json:
        if self._starts and (task := await self._stored_task()) is not None:
            return await self._follow(task)
        if not self._may_send:
            raise MCPServerError(
                "the call was interrupted, and must not be repeated. It may have taken effect."
            )
        noted, numbering, given = self._maker.labels_of(note_mcp_question), Numbering(), Json()
        for label in map(str, itertools.count(1)):
            self._has_begun_again = False
            reply: Json = {}
            if label not in noted:
                reply = await self._send_round(given)
                if self._task is not None:
                    return await self._follow(self._task)
                if reply.get("resultType") != "input_required":
                    return reply
            self._is_state_old = label in noted
            asked = await self._note(label, reply)
            numbering = Numbering() if asked["has_begun_again"] else numbering
            given = await self._answer(asked, numbering)
        raise AssertionError("unreachable")

    # Questions between rounds.

    async def _note(self, label: str, reply: Json) -> Json:
        async def job() -> Json:
            return {
                "requests": reply["inputRequests"],
                "state": reply.get("requestState"),
                "is_precondition": "isPrecondition" in reply,
                "has_begun_again": self._has_begun_again,
            }

        for request in reply.get("inputRequests", {}).values():
            self._asker.parse(request)  # What cannot be asked is refused before it is stored.
        return cast(Json, await self._make_effect(note_mcp_question, label, job))

    async def _answer(self, asked: Json, numbering: Numbering) -> Json:
        """Return what the next round is to be given."""
        answers = {
            name: await self._asker.answer(numbering.next(self._asker.parse(request)))
            for name, request in sorted(asked["requests"].items())
        }
        if asked["is_precondition"]:
            if any(each.action != "accept" for each in answers.values()):
                raise ToolError("the user declined to visit a URL that this call needs")
            return {}
        responses = {k: v.model_dump(by_alias=True, exclude_none=True) for k, v in answers.items()}
        return {"inputResponses": responses} | _state(asked["state"])

    # Sending.

    async def _send_round(self, given: Json) -> Json:
        request = self._connections.parked.take(self._ctx)
        if request is None:
            connection = await self._connections.opened()
            request = OpenRequest(self._ctx, lambda request: self._send(request, given))
            if connection.may_run_as_task(self._tool):
                return await self._send_as_effect(request)
            self._connections.start(request)
        reply = await request.result(self._asker, self._connections.parked)
        if self._task is not None:  # The server had not said that it makes tasks.
            self._starts += 1
            await self._latest_start(self._what_was_started)
        return reply

    async def _send_as_effect(self, request: OpenRequest) -> Json:
        async def job() -> Json:
            self._connections.start(request)
            try:
                with trio.move_on_after(_WAIT_FOR_A_TASK_ID, shield=True):
                    await request.ended.wait()
                if not request.ended.is_set():
                    await request.ended.wait()
            except trio.Cancelled:
                # This is stored as a result, or an Abort would claim to have undone the call.
                await request.cancel()
                if self._task is None:
                    return _CUT_OFF
            return await self._what_was_started()

        request.may_start_task = True
        self._starts += 1
        if await self._latest_start(job) == _CUT_OFF:
            await trio.lowlevel.checkpoint_if_cancelled()
        return request.outcome()

    async def _send(self, request: OpenRequest, given: Json) -> Json:
        """Send the call until the reply is one that a person or a model has to see."""
        for _ in range(_MOST_EMPTY_ROUNDS):
            try:
                reply = await self._connections.use(functools.partial(self._post, request, given))
            except RequestFailed as failure:
                if requests := _urls_to_visit_first(failure):
                    kind = {"resultType": "input_required", "isPrecondition": True}
                    return {**kind, "inputRequests": requests}
                has_expired = self._is_state_old and failure.code == types.INVALID_PARAMS
                if not (has_expired and "requestState" in given):
                    raise
                # The state has expired, or was another process's. Without it the server begins
                # again, and asks what has been answered already.
                given, self._is_state_old, self._has_begun_again = {}, False, True
                continue
            if reply.get("resultType") != "input_required" or reply.get("inputRequests"):
                return reply
            given, self._is_state_old = _state(reply.get("requestState")), False
            await trio.sleep(_PAUSE_AFTER_EMPTY_ROUND)
        raise RequestFailed(f"{self._server} asked for the call {_MOST_EMPTY_ROUNDS} times over")

    async def _post(self, request: OpenRequest, given: Json, connection: Connection) -> Json:
        params = {"name": self._tool.name, "arguments": self._args, **given}
        params["_meta"] = {CALL_ID_KEY: request.call_id}
        if request.may_start_task and not connection.is_modern:
            params["task"] = {}

        send = functools.partial(
            connection.request, "tools/call", params, request.call_id, request.on_progress
        )
        post = functools.partial(connection.open_requests.during, request, send)
        try:
            reply = await post()
        except RequestFailed as failure:
            if failure.code != types.HEADER_MISMATCH or not connection.is_modern:
                raise
            # Some arguments also go in headers, and the server's list says which.
            await connection.list_again()
            reply = await post()
        self._task = task_in(reply, connection, self._connections)
        return reply

    # Tasks.

    async def _what_was_started(self) -> Json:
        return _ANSWERED if self._task is None else self._task.to_stored()

    async def _latest_start(self, job: Callable[[], Awaitable[Json]]) -> Json:
        """Return the result of the call's latest `start_mcp_task`, from the store or the job."""
        stored: Json = await self._make_effect(start_mcp_task, str(self._starts), job)
        if "no_task" in stored:
            self._keep_latest_start()
        return stored

    def _keep_latest_start(self) -> None:
        """Keep the effect, so that no later Abort claims to undo it. It has no task to cancel."""
        self._maker.keep_one(start_mcp_task, str(self._starts))

    async def _stored_task(self) -> Task | None:
        """Return the task of an earlier attempt, or None if the call is to be sent again."""
        try:
            stored = await self._latest_start(self._what_was_started)
        except EffectUncertain:
            stored = _CUT_OFF
        hints = self._tool.annotations
        if stored == _CUT_OFF and not (hints and (hints.read_only_hint or hints.idempotent_hint)):
            raise MCPServerError(
                f"the call was cut off before {self._server} had answered or named a task, so it "
                "was not made again. The call may have taken effect."
            )
        return Task.from_stored(stored)

    async def _follow(self, task: Task) -> Json:
        follower = Follower(self._connections, task, self._ctx, self._asker)
        try:
            return await follower.result()
        finally:
            if follower.has_ended:
                self._keep_latest_start()
                self._connections.task_ended(task.id, task.session)

    async def _make_effect(
        self, made: Effect[..., Any], label: str, job: Callable[[], Awaitable[object]]
    ) -> Any:
        token = effect_job.set(job)
        try:
            return await made.keyed(label)(self._ctx, self._tool.name)
        finally:
            effect_job.reset(token)


def _state(state: object) -> Json:
    return {} if state is None else {"requestState": state}


def _urls_to_visit_first(failure: RequestFailed) -> Json:
    """Return the questions of the error with which a server of 2025-11-25 sends a user to a URL."""
    if failure.answer is not None and failure.code == types.URL_ELICITATION_REQUIRED:
        match failure.answer.data:
            case {"elicitations": list(visits)}:
                ask = {"method": "elicitation/create"}
                return {str(at): {**ask, "params": each} for at, each in enumerate(visits)}
    return {}
