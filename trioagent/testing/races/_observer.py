"""Notes each entry into a tool, a model, a cleanup or the abort handler, and has it checked.

It adds no checkpoint, so that watching a run does not change where a fault can land.
"""

import collections
import functools
import inspect
import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any

import attrs
import trio

from ... import (
    AbortContext,
    Deferred,
    ModelReply,
    ModelRequest,
    Rollback,
    ToolContext,
    current_stop_reason,
)
from ...engine._probe import probe
from ._effect_observer import EffectObserver
from ._facts import (
    NEXT_RUN,
    ROOT,
    Facts,
    ToolEntry,
    WholeReply,
    Worker,
    as_json,
    current_worker,
    strength,
)
from .checks._entries import check_entry, check_repeat, check_request, has_dangling_call
from .checks._expected import is_inner
from .checks._undos import check_all_tried, check_tool_after_undo


@attrs.frozen(kw_only=True, eq=False)
class _WatchedContext(ToolContext):
    """A tool's context, which lets the kit see its cleanups, its waits and what it keeps."""

    _watch: Callable[[Callable[[], object]], Callable[[], object]]
    _observer: EffectObserver
    _entry: ToolEntry

    def add_cleanup(self, function: Callable[[], object]) -> None:
        super().add_cleanup(self._watch(function) if callable(function) else function)

    def sleep(self, seconds: float, key: str = "") -> Coroutine[Any, Any, None]:
        work = super().sleep(seconds, key)
        return self._observer.sleep(self._entry, self.call_id, key, seconds, work)

    def ask(
        self, details: Any, timeout: float | None = None, key: str = ""
    ) -> Coroutine[Any, Any, Any]:
        work = super().ask(details, timeout, key)
        return self._observer.ask(self._entry, self.call_id, details, work)

    def keep_effects(self, key: str = "") -> Coroutine[Any, Any, None]:
        work = super().keep_effects(key)
        return self._observer.keep_effects(self._entry, self.call_id, key, work)


class Observer:
    """The runtime's probe for one play. It wraps each tool, model request and abort handler."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._effects = EffectObserver(facts)
        probe.set(self)

    def tool(
        self, tool: Any, invoke: Callable[[ToolContext], Any], grace: float
    ) -> Callable[[ToolContext], Any]:
        worker = current_worker.get()

        def in_thread(ctx: ToolContext) -> Any:
            entry, ctx = self._enter(worker, tool, ctx, grace)
            try:
                value = invoke(ctx)
            except BaseException as error:
                self.raised(entry, error)
                raise
            if inspect.iscoroutine(value):
                return finish(entry, ctx, lambda: value)
            return self.returned(entry, ctx, value)

        async def in_trio(ctx: ToolContext) -> Any:
            self.check_start(worker, ctx.run_id, f"the tool {tool.name} was entered")
            entry, ctx = self._enter(worker, tool, ctx, grace)
            # Trio has no public way to ask this from outside the task and its shields.
            status: Any = trio.lowlevel.current_task()._cancel_status
            entry.is_cancelled = lambda: status.effectively_cancelled
            return await finish(entry, ctx, lambda: invoke(ctx))

        async def finish(entry: ToolEntry, ctx: ToolContext, call: Callable[[], Any]) -> Any:
            try:
                value = await call()
            except BaseException as error:
                self.raised(entry, error)
                raise
            value = self.returned(entry, ctx, value)
            if getattr(tool, "was_held", False):  # A guest has kept its own tool from the call.
                self.facts.entries[ctx.call_id].remove(entry)
            return value

        return in_thread if tool._blocking else in_trio

    def effect(
        self, effect: Any, role: str, ctx: Any, call: Callable[[], Any]
    ) -> Callable[[], Any]:
        return self._effects.effect(effect, role, ctx, call)

    async def model(
        self, draft: Any, request: ModelRequest, ask: Callable[[], Awaitable[ModelReply]]
    ) -> ModelReply:
        facts, worker, run_id = self.facts, current_worker.get(), draft.run_id
        if facts.verbose:
            facts.note(f"the model of {request.agent} is asked")
        self.check_start(worker, run_id, f"the model of {request.agent} was asked")
        if not is_inner(draft.branch) and has_dangling_call(request.messages):
            facts.broken(1, run_id, "a model was shown calls and results that do not pair up")
        if run_id in facts.rows and not worker.process.impaired:
            if run_id != NEXT_RUN:  # The undisturbed play has no such run to compare it with.
                facts.requests.append((run_id, request))
            for promise, text in check_request(facts, run_id, draft.branch, request):
                facts.broken(promise, run_id, text)
        reply = await ask()
        if run_id == ROOT:
            facts.replied_at = facts.step
        is_stopped = current_stop_reason() or trio.current_effective_deadline() == -math.inf
        # A draft that replies to nothing is a summary, or has yet to pass a hook that a stop may
        # cut off. The runtime does not promise to store either of those.
        if draft._reply_to and not is_stopped:
            whole = WholeReply(worker, run_id, request.agent, draft.branch, draft._reply_to)
            facts.replies.append(whole)
        return reply

    def abort_handler(self, worker: Worker, handler: Any) -> Any:
        """Wrap one worker's handler. It may run in a task that has no `current_worker`."""
        facts = self.facts

        def count(ctx: AbortContext) -> None:
            if ctx.record.id == ROOT:
                self.facts.handler_calls.append(worker)
                if not worker.process.impaired and not isinstance(
                    facts.rows[ROOT].reason, Rollback
                ):
                    facts.all_broken(ROOT, check_all_tried(facts, "the abort handler ran", ROOT))

        async def in_trio(state: dict[str, Any], ctx: AbortContext) -> Any:
            count(ctx)
            update = handler(state, ctx)
            if not inspect.isawaitable(update):
                return update
            seconds = self.facts.options.get("on_abort_timeout", 5.0)
            return await self._await_uncut(update, seconds, ROOT, "the abort handler")

        # On the mock clock a sync handler is called without its thread, which would not replay.
        def in_thread(state: dict[str, Any], ctx: AbortContext) -> Any:
            count(ctx)
            return handler(state, ctx)

        return (
            in_thread if self.facts.slack and not inspect.iscoroutinefunction(handler) else in_trio
        )

    async def _await_uncut(
        self, work: Awaitable[Any], seconds: float, run_id: str, what: str
    ) -> Any:
        """Await a cleanup or a handler, and report it if it is cancelled before its time is up."""
        began = self.facts.clock()
        try:
            return await work
        except BaseException as error:
            cancelled = not isinstance(error, Exception | GeneratorExit)  # By Trio, or by asyncio.
            # Its deadline was set a little before it began, so half of the time is allowed for.
            if cancelled and self.facts.clock() - began < seconds / 2:
                self.facts.broken(7, run_id, f"{what} was cut short")
            raise

    def check_start(self, worker: Worker, run_id: str, what: str) -> None:
        """Check that nothing starts in a worker which has been told to stop."""
        # A nested run under a shield of the user's has not been reached by the stop.
        reached = run_id == ROOT or trio.current_effective_deadline() == -math.inf
        if worker.reason is not None and reached and self.facts.in_tree(run_id):
            self.facts.broken(3, run_id, f"{what} after the stop")

    def _enter(
        self, worker: Worker, tool: Any, ctx: ToolContext, grace: float
    ) -> tuple[ToolEntry, ToolContext]:
        facts, run_id = self.facts, ctx.run_id
        if facts.verbose:
            facts.note(f"{tool.name} is entered, attempt {ctx.attempt}")
        halted = tool.timeout is not None or tool.background or run_id != ROOT
        state: Any = ctx.state
        given, before = _as_texts(collections.ChainMap(*state._layers)), _as_texts(state)
        entry = ToolEntry(
            worker,
            run_id,
            tool.name,
            facts.clock(),
            grace,
            halted,
            not tool.background,
            given,
            before,
        )
        earlier = facts.entries[ctx.call_id]
        message = facts.messages.get(ctx.call_id)
        entry.is_inner = message is not None and message.host is not None
        found = list(check_repeat(entry, tool, earlier))
        if run_id in facts.rows and not worker.process.impaired:
            found += check_entry(facts, entry, tool, ctx.call_id)
            found += check_tool_after_undo(facts, entry, ctx.call_id)
        facts.all_broken(run_id, found)
        earlier.append(entry)
        facts.tools_running += 1
        fields = {str(field.alias): getattr(ctx, field.name) for field in attrs.fields(ToolContext)}
        watch = functools.partial(self._watch_cleanup, entry)
        return entry, _WatchedContext(watch=watch, observer=self._effects, entry=entry, **fields)

    def returned(self, entry: ToolEntry, ctx: ToolContext, value: Any) -> Any:
        entry.value, entry.state_after = as_json(value), _as_texts(ctx.state)
        if isinstance(value, Deferred):
            entry.asks = "input" if value.call_again else "result"
            entry.asked = entry.is_inner  # A guest asks its own questions.
        self._end(entry, "returned")
        return value

    def raised(self, entry: ToolEntry, error: BaseException) -> None:
        if isinstance(error, Exception):
            self._end(entry, "raised")
            return
        heard, told = current_stop_reason(), entry.worker.reason
        self._end(entry, "cancelled")
        if told is not None and self.facts.in_tree(entry.run_id):
            twisted = heard and heard.message == told.message and strength(heard) > strength(told)
            if strength(heard) < strength(told) or (twisted and told.message):
                self.facts.broken(6, entry.run_id, f"{entry.tool} heard {heard}, not {told}")

    def _end(self, entry: ToolEntry, how: str) -> None:
        entry.ended, entry.end, entry.counts_towards_cap = self.facts.clock(), how, False
        self.facts.tools_running -= 1
        if self.facts.verbose:
            self.facts.note(f"{entry.tool} {'is ' * (how == 'cancelled')}{how}")

    def _watch_cleanup(
        self, entry: ToolEntry, function: Callable[[], object]
    ) -> Callable[[], object]:
        calls: list[None] = []
        self.facts.cleanups.append((entry, calls))

        def await_uncut(work: Any) -> Awaitable[object]:
            return self._await_uncut(work, entry.grace, entry.run_id, f"a cleanup of {entry.tool}")

        def watched() -> object:
            calls.append(None)
            value = function()
            return await_uncut(value) if inspect.isawaitable(value) else value

        async def watched_async() -> None:
            calls.append(None)
            await await_uncut(function())

        return watched_async if inspect.iscoroutinefunction(function) else watched


def _as_texts(state: Mapping[str, Any]) -> dict[str, str]:
    return {key: as_json(value) or "" for key, value in state.items()}
