"""Standing at the door of every tool and model, and checking who comes in."""

import functools
import inspect
import json
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import attrs
import trio

from .. import (
    Event,
    ModelMessage,
    ModelReply,
    ModelRequest,
    ToolContext,
    ToolResult,
    current_stop_reason,
)
from ..agents._probe import probe
from ._facts import ROOT, Entry, Facts, Worker, current_worker, rank

_dumps = json.JSONEncoder(sort_keys=True).encode


def as_json(value: object) -> str | None:
    """Return a plain JSON value as text, and None for any other."""
    if type(value) is str:
        return _dumps(value)
    try:
        return _dumps(json.loads(json.dumps(value)))  # Keys are sorted as the strings they become.
    except (TypeError, ValueError):
        return None


@attrs.frozen(kw_only=True, eq=False)
class _WatchedContext(ToolContext):
    _watch: Callable[[Callable[[], object]], Callable[[], object]]

    def add_cleanup(self, function: Callable[[], object]) -> None:
        super().add_cleanup(self._watch(function) if callable(function) else function)


class Witness:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        # For each cleanup that a tool has added: its entry, and how often it was called.
        self.cleanups: list[tuple[Entry, list[None]]] = []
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
                self._fail(entry, error)
                raise
            if inspect.iscoroutine(value):
                return finish(entry, ctx, lambda: value)
            return self._return(entry, ctx, value)

        async def in_trio(ctx: ToolContext) -> Any:
            self._check_start(worker, ctx.run_id, f"the tool {tool.name} was entered")
            entry, ctx = self._enter(worker, tool, ctx, grace)
            return await finish(entry, ctx, lambda: invoke(ctx))

        async def finish(entry: Entry, ctx: ToolContext, call: Callable[[], Any]) -> Any:
            try:
                value = await call()
            except BaseException as error:
                self._fail(entry, error)
                raise
            return self._return(entry, ctx, value)

        return in_thread if tool.blocking else in_trio

    async def model(
        self, draft: Any, request: ModelRequest, ask: Callable[[], Awaitable[ModelReply]]
    ) -> ModelReply:
        facts, worker, run_id = self.facts, current_worker.get(), draft.run_id
        if facts.verbose:
            facts.note(f"the model of {facts.name(run_id)} is asked")
        self._check_start(worker, run_id, f"the model of {facts.name(run_id)} was asked")
        if _has_dangling_call(request.messages):
            facts.broken(1, run_id, "a model was shown calls and results that do not pair up")
        if run_id in facts.rows and not worker.process.impaired:
            shown = [event for event in request.messages if event.run_id == run_id]
            if _talk(shown) != list(_history(facts.events[run_id])):
                facts.broken(5, run_id, "a model was shown another history than the run has had")
        reply = await ask()
        if run_id == ROOT:
            facts.replied_at = facts.step
        return reply

    async def to_its_end(self, work: Awaitable[Any], seconds: float, run_id: str, what: str) -> Any:
        began = self.facts.clock()
        try:
            return await work
        except trio.Cancelled:
            # Its time began a little earlier than it did.
            if self.facts.clock() - began < seconds / 2:
                self.facts.broken(7, run_id, f"{what} was cut short")
            raise

    def _check_start(self, worker: Worker, run_id: str, what: str) -> None:
        # A nested run under a shield of the user's has not been reached by the stop.
        reached = run_id == ROOT or trio.current_effective_deadline() == -math.inf
        if worker.reason is not None and reached and self.facts.in_tree(run_id):
            self.facts.broken(3, run_id, f"{what} after the stop")

    def _enter(
        self, worker: Worker, tool: Any, ctx: ToolContext, grace: float
    ) -> tuple[Entry, ToolContext]:
        facts, run_id = self.facts, ctx.run_id
        if facts.verbose:
            facts.note(f"{tool.name} is entered, attempt {ctx.attempt}")
        halted = tool.timeout is not None or tool.background or run_id != ROOT
        entry = Entry(worker, run_id, tool.name, facts.clock(), grace, halted, _state_of(ctx))
        earlier = facts.entries[ctx.call_id]
        if earlier and not tool.replay:
            facts.broken(10, run_id, f"{tool.name} has replay=False, and was entered again")
        if (outcome := facts.outcomes.get(ctx.call_id)) and not worker.process.impaired:
            promise = 4 if outcome.error_code == "INVOCATION_ABORTED" else 2
            facts.broken(promise, run_id, f"{tool.name} was entered after its call had ended")
        if earlier and _fixed(earlier[0].state_before, tool) != _fixed(entry.state_before, tool):
            facts.broken(5, run_id, f"{tool.name} saw another state than on its first attempt")
        earlier.append(entry)
        facts.tools_running += 1
        fields = {str(field.alias): getattr(ctx, field.name) for field in attrs.fields(ToolContext)}
        watch = functools.partial(self._watch_cleanup, entry)
        return entry, _WatchedContext(watch=watch, **fields)

    def _return(self, entry: Entry, ctx: ToolContext, value: Any) -> Any:
        entry.value, entry.state_after = as_json(value), _state_of(ctx)
        self._end(entry, "returned")
        return value

    def _fail(self, entry: Entry, error: BaseException) -> None:
        if isinstance(error, Exception):
            self._end(entry, "raised")
            return
        heard, told = current_stop_reason(), entry.worker.reason
        self._end(entry, "cancelled")
        if told is not None and self.facts.in_tree(entry.run_id):
            twisted = heard and heard.message == told.message and rank(heard) > rank(told)
            if rank(heard) < rank(told) or (twisted and told.message):
                self.facts.broken(6, entry.run_id, f"{entry.tool} heard {heard}, not {told}")

    def _end(self, entry: Entry, how: str) -> None:
        entry.ended, entry.end = self.facts.clock(), how
        self.facts.tools_running -= 1
        if self.facts.verbose:
            self.facts.note(f"{entry.tool} {'is ' * (how == 'cancelled')}{how}")

    def _watch_cleanup(self, entry: Entry, function: Callable[[], object]) -> Callable[[], object]:
        calls: list[None] = []
        self.cleanups.append((entry, calls))

        def to_its_end(work: Any) -> Awaitable[object]:
            return self.to_its_end(work, entry.grace, entry.run_id, f"a cleanup of {entry.tool}")

        def watched() -> object:
            calls.append(None)
            value = function()
            return to_its_end(value) if inspect.isawaitable(value) else value

        async def watched_async() -> None:
            calls.append(None)
            await to_its_end(function())

        return watched_async if inspect.iscoroutinefunction(function) else watched


def _state_of(ctx: ToolContext) -> dict[str, str]:
    return {key: as_json(value) or "" for key, value in ctx.state.items()}


def _fixed(state: dict[str, str], tool: Any) -> dict[str, str]:
    """Return the part of the state that must be the same on every attempt."""
    loose = ("temp:", "app:", "user:") if tool.background else "temp:"
    return {key: value for key, value in state.items() if not key.startswith(loose)}


def _has_dangling_call(messages: Sequence[Event]) -> bool:
    due: list[str] = []
    for event in messages:
        if isinstance(event, ToolResult):
            if event.call_id not in due:
                return True
            due.remove(event.call_id)
        elif due:
            return True
        elif isinstance(event, ModelMessage):
            due = [call.id for call in event.calls]
    return bool(due)


def _talk(events: Sequence[Event]) -> list[int | None]:
    return [event.seq for event in events if isinstance(event, ModelMessage | ToolResult)]


def _history(stored: Sequence[Event]) -> Iterator[int | None]:
    """Yield the numbers of the whole model messages, each with its results in call order."""
    results = {event.call_id: event.seq for event in stored if isinstance(event, ToolResult)}
    for event in stored:
        if isinstance(event, ModelMessage) and not event.interrupted:
            yield event.seq
            yield from (results.get(call.id) for call in event.calls)
