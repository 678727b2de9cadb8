"""Calling one of an effect's three functions, wherever it runs, and knowing when it has ended.

A cancel ends a Trio function, but a thread or a task on another loop may run on. For as long as an
effect's function does, the effect may still happen, whatever its check has said and its undo has
done. So this process notes which are running, and tells other processes through the store.
"""

import collections
import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Awaitable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias

import trio
from trio.lowlevel import disable_ki_protection

from ..records._effects import EffectRow, as_shown
from ..records._errors import StoreError
from ..records._rows import RENEWALS_PER_LEASE, RunRow
from ..records._values import describe_error
from ..tools._effect import Effect, EffectContext
from ..tools._grace import call_grace, nested_grace
from ..tools._threads import NEEDS_ASYNCIO, ThreadCall, innermost
from ..transactions._effects import note_still_running
from ._lease_keeper import LeaseKeeper
from ._probe import probe
from ._tracer import NO_SPAN, Tracer

Role: TypeAlias = Literal["effect", "check", "undo"]

# How often to look whether a function that was left behind has ended.
LOOK_AGAIN_AFTER = 0.05

# The name of the effect whose function, check or undo the current code is in.
inside_effect = ContextVar[str | None]("trioagent.inside_effect", default=None)

# By an effect's key, how many attempts at it are running in this process, in any thread.
_running = collections.Counter[str]()
_running_lock = threading.Lock()


def runs_here(key: str) -> bool:
    """Return whether an attempt at the effect with this key is running in this process."""
    return key in _running


def seconds_until_landed(
    keeper: LeaseKeeper, effect: Effect[..., Any], stored: EffectRow, now: float
) -> float:
    """Return for how long a request that was cut off may still land. `now` is the store's time.

    If the store's clock has just been stepped, the stored time cannot be trusted. The effect's
    whole timeout then starts again from that step.
    """
    if not stored.settles_at:
        return 0.0
    since_step = keeper.store._disruptions.since_clock_step()
    return max(0.0, stored.settles_at - now, (effect.timeout or 0.0) - since_step)


def context_of(stored: EffectRow, run: RunRow, deps: Any, attempt: int) -> EffectContext:
    return EffectContext(
        key=stored.key,
        attempt=attempt,
        deps=deps,
        run_id=run.id,
        app=run.app,
        user=run.user,
        session_id=run.session_id,
    )


class EffectCall:
    """One call of an effect's function, of its check or of its undo."""

    def __init__(
        self,
        effect: Effect[..., Any],
        role: Role,
        ctx: EffectContext,
        stored: EffectRow,
        grace: float,
        result: object = None,
    ) -> None:
        self.key, self._effect, self._role, self._ctx = stored.key, effect, role, ctx
        self._args = stored.args
        companion = {"effect": None, "check": effect._check, "undo": effect._undo}[role]
        if companion is None:
            function = effect._function
            self._call = effect._signature.bind(function, ctx, stored.args)
        else:
            function, values = companion.function, effect._signature.from_stored_args(stored.args)
            self._call = companion.bind((ctx, result) if role == "undo" else (ctx,), values)
        in_thread = effect._via is None and not inspect.iscoroutinefunction(innermost(function))
        self._thread = ThreadCall(effect.name) if in_thread else None
        self._was_entered = False
        # Whether the effect's own function is running. A check or an undo never counts.
        self.is_running = False
        self._outer_grace, self.grace = call_grace.get(), nested_grace(grace)

    def may_have_entered(self) -> bool:
        """Return whether the function was entered.

        If its thread has not begun, cancel that, so that the answer stays true.
        """
        return self._was_entered if self._thread is None else not self._thread.forbid()

    async def run(self, seconds: float | None, tracer: Tracer | None) -> Any:
        """Return what the function does, or raise `TimeoutError` if that takes over `seconds`.

        What it returns after a cancel still counts, if that is within the grace.
        """
        name, role = self._effect.name, self._role
        tokens = inside_effect.set(name), call_grace.set(self.grace)
        results: list[Any] = []
        try:
            with tracer._effect(name, role, self._ctx, self._args, results) if tracer else NO_SPAN:
                with trio.move_on_after(math.inf if seconds is None else seconds) as limit:
                    try:
                        results.append(as_shown(result := await self._enter()))
                        return result
                    except Exception as error:
                        if not limit.cancel_called:  # Otherwise it comes of the timeout's cancel.
                            self._check_its_loop(error)
                            raise
                raise TimeoutError(f"{self._what} timed out after {seconds:g} s")
        finally:
            inside_effect.reset(tokens[0])
            call_grace.reset(tokens[1])
            if self.grace.left_behind and self._outer_grace is not None:
                self._outer_grace.left_behind = True

    @property
    def _what(self) -> str:
        name = self._effect.name
        return name if self._role == "effect" else f"the {self._role} of {name}"

    def _check_its_loop(self, error: Exception) -> None:
        """Raise an error with the remedy, if `error` shows that the function needs asyncio."""
        if self._effect._via is None and NEEDS_ASYNCIO.search(describe_error(error)):
            raise RuntimeError(
                f"{self._what} is asyncio code, and was run on Trio: declare the effect with "
                "trioagent_bridge.asyncio_effect, which runs its check and its undo on asyncio too"
            ) from error

    @disable_ki_protection
    async def _enter(self) -> Any:
        if (listener := probe.get()) is not None:
            self._call = listener.effect(self._effect, self._role, self._ctx, self._call)
        await trio.lowlevel.checkpoint_if_cancelled()
        self._was_entered = True
        if self._effect._via is not None:
            call = functools.partial(self._tracked)
            vars(call)["__qualname__"] = self._what  # For logs, and the names of tasks.
            return await self._effect._via(call)
        if self._thread is not None:
            value = await self._thread.run(self._tracked, lambda: False)
        else:
            value = self._tracked()
        return await value if inspect.isawaitable(value) else value

    def _tracked(self) -> Any:
        """Call the function, and count as running until it, or what it returns, has ended."""
        with self._counted_as_running():
            value = self._call()
        return self._await_tracked(value) if inspect.isawaitable(value) else value

    async def _await_tracked(self, value: Awaitable[Any]) -> Any:
        with self._counted_as_running():
            return await value

    @contextlib.contextmanager
    def _counted_as_running(self) -> Iterator[None]:
        if self._role != "effect":
            yield
            return
        with _running_lock:
            _running[self.key] += 1
        self.is_running = True
        try:
            yield
        finally:
            self.is_running = False
            with _running_lock:
                _running[self.key] -= 1
                if not _running[self.key]:
                    del _running[self.key]


def tell_others_while_running(keeper: LeaseKeeper, run: RunRow, call: EffectCall) -> None:
    """Keep a note in the store for as long as an abandoned function runs in this process."""

    async def note(seconds: float) -> None:
        with contextlib.suppress(StoreError):  # The note then lapses, as a lease would.
            await keeper.write(lambda tx: note_still_running(tx, run.id, call.key, seconds))

    async def tell() -> None:
        while runs_here(call.key):
            with trio.move_on_after(run.lease / RENEWALS_PER_LEASE):
                while runs_here(call.key):  # noqa: ASYNC110
                    await trio.sleep(LOOK_AGAIN_AFTER)
            await note(run.lease if runs_here(call.key) else 0.0)

    keeper.start_soon(tell)
