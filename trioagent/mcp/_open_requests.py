"""This module holds a request open while its server asks questions, as servers did before 2026.

Such a server asks in a request of its own, and waits in the middle of the call. Our call does not
wait with it, because a run that has a question rests. So the request is sent from a task of the
toolset, and is parked while the call rests. If the call goes on in this process, it picks the
request up again. In any other process it makes a new request, and the stored answers are given to
the questions that the server repeats.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import attrs
import mcp_types as types
import trio

from ..tools._context import ToolContext
from ._questions import Asker, Elicitation, Numbering
from ._server import CALL_ID_KEY, RequestFailed, Server

logger = logging.getLogger("trioagent.mcp")

Json: TypeAlias = dict[str, Any]

_LONGEST_PARKED = 3600.0
# A cancelled request only has to queue its notice for the server, which takes no time.
_CANCEL_WAIT = 1.0
_RELATED_TASK_KEY = "io.modelcontextprotocol/related-task"


@attrs.define(eq=False)
class _Unanswered:
    question: Elicitation
    result: types.ElicitResult | None = None
    ended: trio.Event = attrs.Factory(trio.Event)


class OpenRequest:
    """One request of a call, and the questions that its server is waiting on."""

    def __init__(
        self,
        ctx: ToolContext,
        send: Callable[["OpenRequest"], Awaitable[Json]],
        task_id: str | None = None,
    ) -> None:
        self.run_id, self.call_id, self.task_id = ctx.run_id, ctx.call_id, task_id
        # The context of the attempt that waits for it, or None while it is parked.
        self.ctx: ToolContext | None = ctx
        self.scope, self.ended = trio.CancelScope(), trio.Event()
        # If this is true, the request is sent inside an effect, where no question can be asked.
        self.may_start_task = False
        self.unanswered: list[_Unanswered] = []
        self.numbering = Numbering()
        self._send, self._changed = send, trio.Event()
        self._outcome: Json | Exception = RequestFailed("the call was cut off")

    @property
    def has_failed(self) -> bool:
        outcome = self._outcome
        return self.ended.is_set() and (
            not isinstance(outcome, dict) or bool(outcome.get("isError"))
        )

    async def run(self) -> None:
        try:
            with self.scope:
                self._outcome = await self._send(self)
        except Exception as error:
            self._outcome = error
        finally:
            self.ended.set()
            self._changed.set()
            for each in self.unanswered:
                each.ended.set()

    async def on_progress(self, progress: float, total: float | None, message: str | None) -> None:
        if self.ctx is not None:
            self.ctx.emit({"progress": progress, "total": total, "message": message})

    async def ask(self, params: types.ElicitRequestParams) -> types.ElicitResult:
        """Put a question of the server to the call, and return the answer."""
        entry = _Unanswered(self.numbering.next(params))
        self.unanswered.append(entry)
        self._changed.set()
        try:
            await entry.ended.wait()
        finally:
            self.unanswered.remove(entry)
        return entry.result or types.ElicitResult(action="cancel")

    async def result(self, asker: Asker, parked: "ParkedRequests") -> Json:
        """Answer questions until the result comes. A cancel in a question parks the request."""
        is_asking = False
        try:
            while not self.ended.is_set():
                entry = next((each for each in self.unanswered if each.result is None), None)
                if entry is None:
                    await self._changed.wait()
                    self._changed = trio.Event()
                    continue
                is_asking = True
                entry.result = await asker.answer(entry.question)
                is_asking = False
                entry.ended.set()
        except BaseException as error:
            if is_asking and isinstance(error, trio.Cancelled):
                parked.add(self)
            else:
                await self.cancel()
            raise
        return self.outcome()

    def outcome(self) -> Json:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    async def cancel(self) -> None:
        self.scope.cancel()
        # This is shielded so that the server is told before its connection is closed.
        with trio.move_on_after(_CANCEL_WAIT, shield=True):
            await self.ended.wait()


class ParkedRequests:
    """The open requests of the calls that rest on a question."""

    def __init__(self) -> None:
        self._requests: dict[tuple[str, str], OpenRequest] = {}

    def add(self, request: OpenRequest) -> None:
        now = trio.current_time()
        self._requests = {key: r for key, r in self._requests.items() if r.scope.deadline > now}
        request.ctx, request.scope.deadline = None, now + _LONGEST_PARKED
        self._requests[request.run_id, request.call_id] = request

    def take(self, ctx: ToolContext) -> OpenRequest | None:
        """Return a call's request, unless that has failed, as when its server gave up waiting."""
        request = self._requests.pop((ctx.run_id, ctx.call_id), None)
        if request is None or request.has_failed:
            return None
        request.ctx, request.scope.deadline = ctx, math.inf
        return request

    async def cancel_all(self) -> None:
        requests, self._requests = self._requests, {}
        for request in requests.values():
            await request.cancel()


@attrs.define(eq=False)
class _Sending:
    """One sending of a request, and how many of its questions the server is waiting on."""

    request: OpenRequest
    questions: int = 0


class OpenRequests:
    """The requests that are open on one connection, among which a question must find its call.

    Over stdio, a question from before 2026 does not name its call, and a guess could let a yes to
    one call count for another. So with `take_turns`, the server works on one call at a time. A call
    gives up its turn while it waits for an answer.
    """

    def __init__(self, server: Server) -> None:
        self.take_turns = False
        self._server = server
        self._sendings: list[_Sending] = []
        # How many questions may belong to more than one request.
        self._undecided = 0
        self._changed = trio.Event()

    async def during(self, request: OpenRequest, send: Callable[[], Awaitable[Json]]) -> Json:
        """Return what `send` does, and meanwhile give the request its server's questions."""
        await self._wait_for_turn(request)
        self._sendings.append(sending := _Sending(request))
        try:
            return await send()
        finally:
            self._sendings.remove(sending)
            self._wake()

    async def _wait_for_turn(self, request: OpenRequest) -> None:
        while self.take_turns and request.task_id is None and self._calls_at_work():
            await self._changed.wait()

    def _calls(self) -> list[_Sending]:
        return [each for each in self._sendings if each.request.task_id is None]

    def _calls_at_work(self) -> list[_Sending]:
        return [each for each in self._calls() if not each.questions]

    async def elicit(
        self, context: object, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        """Answer a server's `elicitation/create`."""
        sending = await self._asker_of(dict(params.meta or {}))
        if sending is None or sending.request.may_start_task:
            why = "the call has no task yet" if sending else "it is not known which call asks"
            logger.info("a question of %s was refused, because %s", self._server, why)
            return types.ErrorData(code=types.INVALID_REQUEST, message=why)
        sending.questions += 1
        self._wake()
        try:
            answer = await sending.request.ask(params)
            await self._wait_for_turn(sending.request)
            return answer
        finally:
            sending.questions -= 1

    async def _asker_of(self, meta: Json) -> _Sending | None:
        match meta.get(_RELATED_TASK_KEY), meta.get(CALL_ID_KEY):
            case {"taskId": str(task_id)}, _:
                found = [each for each in self._sendings if each.request.task_id == task_id]
            case _, str(call_id):
                found = [each for each in self._sendings if each.request.call_id == call_id]
            case _:
                found = await self._by_elimination()
        return found[0] if len(found) == 1 else None

    async def _by_elimination(self) -> list[_Sending]:
        """Find the call of a question that does not name it.

        The call that asks cannot end before it has its answer. So this waits until all the other
        calls have ended. If each call that is left may have such a question, none of them would
        ever end, so no call is returned, and the question is refused.
        """
        if not (suspects := self._calls_at_work()):
            return self._calls()
        self._undecided += 1
        self._wake()
        try:
            while len(suspects := [each for each in suspects if each in self._sendings]) > 1:
                if len(suspects) <= self._undecided:
                    return []
                await self._changed.wait()
        finally:
            self._undecided -= 1
        return suspects

    def _wake(self) -> None:
        self._changed.set()
        self._changed = trio.Event()
