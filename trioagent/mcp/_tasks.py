"""This module follows a call that its server runs as a task, and cancels one that is given up.

The start of a task is an effect, whose stored result names the task. So another worker finds it, no
resume starts it again, and whatever undoes effects cancels it.

In 2025-11-25 the client asks for a task, fetches its result with `tasks/result`, and gets its
questions while that request is open. Servers may keep such a task in the session, so that is stored
too. Since 2026-07-28 the server decides, and `tasks/get` has both the questions and the result.
"""

import contextvars
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any, cast

import attrs
import mcp_types as types
import trio

from ..agents._family import KnownEffects
from ..records._effects import UNSHOWN
from ..tools._context import ToolContext
from ..tools._effect import EffectContext, effect
from ._connection import Connection
from ._connections import Connections, connections_to
from ._open_requests import Json, OpenRequest
from ._questions import Asker, Numbering
from ._server import MCPServerError, RequestFailed, Session, ToolError

logger = logging.getLogger("trioagent.mcp")

_USUAL_POLL, _SHORTEST_POLL, _LONGEST_POLL = 1.0, 0.05, 60.0
# For how long a task is waited for while its server cannot be asked.
_LONGEST_OUTAGE = 300.0

# This holds the function that does an effect's work for the live call. It cannot be an argument of
# the effect, because arguments are stored.
effect_job = contextvars.ContextVar[Callable[[], Awaitable[Any]]]("trioagent.mcp.effect_job")


@attrs.frozen
class Task:
    """A task, and the toolset that has it."""

    id: str
    server: str
    prefix: str
    session: Session | None = attrs.field(default=None, repr=False)

    def to_stored(self) -> Json:
        """Return its effect's result, whose keys are part of the store format."""
        stored: Json = {"id": self.id, "server": self.server, "prefix": self.prefix}
        # Another worker needs the session to find the task. Whoever knows its id may be able to act
        # in it, so it goes under the key that records and spans leave out.
        if self.session is not None:
            stored[UNSHOWN] = [self.session.id, self.session.version]
        return stored

    @classmethod
    def from_stored(cls, stored: Json | None) -> "Task | None":
        if stored is None or "id" not in stored:
            return None
        session = Session(*stored[UNSHOWN]) if UNSHOWN in stored else None
        return cls(stored["id"], stored["server"], stored["prefix"], session)


def task_in(result: Json, connection: Connection, connections: Connections) -> Task | None:
    """Return the task that a call's result announces, if it does."""
    match result:
        case {"resultType": "task", "taskId": str(task_id)} | {"task": {"taskId": str(task_id)}}:
            connection.unfinished_tasks.add(task_id)
            return Task(task_id, connections.server.name, connections.prefix, connection.session)
    return None


@effect(replay=False)
async def start_mcp_task(ctx: EffectContext, tool: str) -> dict[str, Any]:
    """Send a call that may become a task. Store the task, or under `no_task` why there is none."""
    return cast(Json, await effect_job.get()())


start_mcp_task._is_note = lambda result: result is not None and "no_task" in result
start_mcp_task._is_kept_alone = True


@start_mcp_task.undo
async def _cancel_task(ctx: EffectContext, stored: dict[str, Any] | None, tool: str) -> None:
    if (task := Task.from_stored(stored)) is None:
        logger.warning("if a call of %s has started a task, its id is lost and it runs on", tool)
        return
    found = connections_to(task.server, task.prefix)
    is_gone, errors = False, []
    # Several toolsets may fit, as when each user has one, and only the task's own can cancel it.
    for each in [each for each in found if each.is_open_here] or found:
        async with each.borrowed() as connections:
            try:
                # Two servers may have one name, such as npx, and must not get each other's ids.
                if len(found) > 1 and all(tool != t.name for t in await connections.list_tools()):
                    continue
                await _request(connections, task, "tasks/cancel")
                connections.task_ended(task.id, task.session)
                return
            except (RequestFailed, MCPServerError) as error:
                if isinstance(error, RequestFailed) and _is_gone(error):
                    is_gone = True  # It has ended, or been forgotten.
                    connections.task_ended(task.id, task.session)
                else:
                    errors.append(str(error))
    if errors:
        raise MCPServerError(f"the task was not cancelled: {errors[0]}")
    if not is_gone:
        raise MCPServerError(
            f"this process has no toolset for {tool} of the MCP server {task.server}, with which "
            "to cancel its task: a worker that has one will try"
        )


KnownEffects.built_in[start_mcp_task.name] = start_mcp_task


async def _request(connections: Connections, task: Task, method: str, **more: Any) -> Json:
    async def send(connection: Connection) -> Json:
        connection.unfinished_tasks.add(task.id)
        with trio.move_on_after(connections.server.connect_timeout):
            return await connection.request(method, {"taskId": task.id, **more})
        connection.retire()
        raise RequestFailed(f"{connections.server} did not answer within its connect_timeout")

    return await connections.use(send, task.session)


def _is_gone(failure: RequestFailed) -> bool:
    return failure.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)


class Follower:
    """Waits for one task, on behalf of one attempt at its call."""

    def __init__(
        self, connections: Connections, task: Task, ctx: ToolContext, asker: Asker
    ) -> None:
        self._connections, self._server = connections, connections.server
        self._task, self._ctx, self._asker = task, ctx, asker
        self._answered: set[str] = set()
        self._pause, self._message = _USUAL_POLL, ""
        # Whether the task is known to be over, so that there is nothing left to cancel.
        self.has_ended = False

    async def result(self) -> Json:
        """Return the task's result as that of a call."""
        last_heard = trio.current_time()
        while True:
            try:
                if (result := await self._look()) is not None:
                    self.has_ended = True
                    return result
                last_heard = trio.current_time()
            except RequestFailed as failure:
                if _is_gone(failure):
                    self.has_ended = True
                    raise MCPServerError(
                        f"{self._server} no longer has the call's task, which was not started "
                        "again. The call may have taken effect."
                    ) from None
                if trio.current_time() > last_heard + _LONGEST_OUTAGE:
                    raise MCPServerError(f"{failure}. The call may have taken effect.") from None
                logger.warning("a task is to be asked for again, because %s", failure)
                self._pause = min(max(2 * self._pause, _USUAL_POLL), _LONGEST_POLL)
            await trio.sleep(self._pause)

    async def _look(self) -> Json | None:
        if (parked := self._connections.parked.take(self._ctx)) is not None:
            return await self._await_result(parked)
        state = await _request(self._connections, self._task, "tasks/get")
        self._take_in(state)
        match state:
            case {"status": "working"}:
                pass
            case {"status": "cancelled"}:
                raise self._failure(f"its task was cancelled. {self._message}".strip())
            case {"status": "completed", "result": dict(result)}:
                return result
            case {"status": "failed", "error": {"message": str(message)}}:
                raise self._failure(message)
            case {"status": "input_required", "inputRequests": dict(requests)}:
                await self._answer(requests)
            case {"status": "completed" | "failed" | "input_required"} if "resultType" not in state:
                request = OpenRequest(self._ctx, self._fetch_result, self._task.id)
                self._connections.start(request)
                return await self._await_result(request)
            case {"status": "failed"}:
                raise self._failure(self._message or "its task failed")
            case _:
                raise MCPServerError(
                    f"{self._server} gave a malformed state for the call's task. The call may "
                    "have taken effect."
                )
        return None

    def _take_in(self, state: Json) -> None:
        interval = state.get("pollIntervalMs", state.get("pollInterval"))
        seconds = interval / 1000 if isinstance(interval, int | float) else _USUAL_POLL
        self._pause = min(max(_SHORTEST_POLL, seconds), _LONGEST_POLL)
        if isinstance(message := state.get("statusMessage"), str) and message != self._message:
            self._message = message
            self._ctx.emit({"progress": None, "total": None, "message": message})

    def _failure(self, text: str) -> ToolError:
        self.has_ended = True
        return ToolError(self._server.quote(text))

    async def _answer(self, requests: Json) -> None:
        # A server may go on showing a request for a while after it has got the answer.
        for name in [name for name in requests if name not in self._answered]:
            question = Numbering().next(self._asker.parse(requests[name]), f"task {name}")
            answer = await self._asker.answer(question)
            responses = {name: answer.model_dump(by_alias=True, exclude_none=True)}
            await _request(self._connections, self._task, "tasks/update", inputResponses=responses)
            self._answered.add(name)

    async def _fetch_result(self, request: OpenRequest) -> Json:
        async def send(connection: Connection) -> Json:
            params = {"taskId": self._task.id}
            fetch = functools.partial(connection.request, "tasks/result", params, request.call_id)
            return await connection.open_requests.during(request, fetch)

        return await self._connections.use(send, self._task.session)

    async def _await_result(self, request: OpenRequest) -> Json:
        try:
            return await request.result(self._asker, self._connections.parked)
        except RequestFailed as failure:
            if failure.answer is None or not failure.is_own_answer:
                raise
            raise self._failure(self._message or failure.answer.message) from None
