"""Trying the due undos of a tree of runs: one at a time, newest first, under a lease.

An undo needs only its effect's stored row and the effect's code. So this is the one path for a call
that has failed, for an Abort in any process, for `recover`, and for an operator. If anything cuts
it short, each undo that was not stored as done simply stays due.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from ..records._effect_media import with_parts
from ..records._effects import EffectRow
from ..records._errors import StoreError
from ..records._rows import RENEWALS_PER_LEASE, RunRow
from ..records._values import describe_error
from ..stopping._exits import leaves, raise_together
from ..stores._store import Transaction
from ..tools._effect import NOT_DONE, Effect
from ..transactions._fence import Fenced
from ..transactions._lookups import existing
from ..transactions._reads import own_effects, read_record
from ..transactions._undos import (
    DueUndo,
    UndoLease,
    Which,
    begin_try,
    due_undos,
    end_try,
    give_back_lease,
    note_next_tries,
    renew_lease,
    root_of,
    take_lease,
)
from ._effect_calls import EffectCall, Role, context_of, runs_here, seconds_until_landed
from ._lease_keeper import LeaseKeeper
from ._settings import Settings
from ._tracer import Tracer

logger = logging.getLogger("trioagent")

# How long an undo or its check may take, if its effect has no timeout.
_DEFAULT_TIMEOUT = 30.0
# The longest that an undo waits for a request that may still land. If the wait would be longer, the
# undo is called at once, but stays due, and is called again once nothing can land any more.
_LONGEST_WAIT_IN_PLACE = 60.0
_MAY_STILL_LAND = "an attempt that was cut off may still take effect, so it is to be undone again"


class Undoer:
    """Runs undos with the effects of one entered runner."""

    def __init__(self, settings: Settings, app: str | None) -> None:
        self.settings = settings
        # Whose undos it may run, or None for any app's. Two apps may give an effect one name.
        self.apps = None if app is None else {app}
        # The keys of the due undos that it has said it lacks the code for.
        self._lacking: set[str] = set()
        self._leaves_at = math.inf
        self._scopes: list[trio.CancelScope] = []

    @contextlib.contextmanager
    def until_handed_over(self, *, shield: bool = False) -> Iterator[trio.CancelScope]:
        """Cut a block of undos short once the worker is leaving. An Abort's also get a `shield`."""
        with trio.CancelScope(shield=shield, deadline=self._deadline()) as scope:
            self._scopes.append(scope)
            try:
                yield scope
            finally:
                self._scopes.remove(scope)

    def hand_over(self, finish: float) -> None:
        """Give those undos `finish` seconds and one grace. The rest are for other workers."""
        self._leaves_at = min(self._leaves_at, trio.current_time() + finish)
        for scope in self._scopes:
            scope.deadline = min(scope.deadline, self._deadline())

    def _deadline(self) -> float:
        return max(self._leaves_at, trio.current_time()) + self.settings.grace

    def can_undo(self, stored: EffectRow) -> bool:
        effect = self.settings.known_effects.get(stored.name)
        return effect is not None and effect._undo is not None

    @enable_ki_protection
    async def try_undos(
        self,
        keeper: LeaseKeeper,
        run_id: str,
        which: Which,
        *,
        deps: Any = None,
        tracer: Tracer | None = None,
    ) -> Sequence[EffectRow]:
        """Give one try to some due undos of a run and those nested in it. Return its own effects.

        If another undoer has the tree's lease, this waits for it, unless `which` is "on_time".
        """
        changed: trio.Event | None = None
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            owner = keeper.store._new_claim()
            try:
                take = functools.partial(self._take, run_id=run_id, which=which, owner=owner)
                root, due, lease = await keeper.write(take)
                if lease is not None:
                    one_pass = _Pass(self.settings, keeper, lease, deps, tracer)
                    if await one_pass.try_all(self._own_among(root, due)):
                        break
            finally:
                keeper.store._drop_claim(owner)
            if which == "on_time" or not self._own_among(root, due):
                break
            if changed is not None:
                await keeper.wait_for_change(changed)
            changed = keeper.change_event(root.id)
        self._say_what_is_left(root, due)
        return await keeper.read(lambda tx: own_effects(tx, existing(tx, run_id)))

    def _take(
        self, tx: Transaction, run_id: str, which: Which, owner: str
    ) -> tuple[RunRow, list[DueUndo], UndoLease | None]:
        row = existing(tx, run_id)
        root, due = root_of(tx, row), due_undos(tx, row, which)
        if not due and which == "on_time":  # An undoer has died before it could note them.
            note_next_tries(tx, root)
        lease = UndoLease(root.id, owner, self.settings.lease)
        is_taken = self._own_among(root, due) and take_lease(tx, lease)
        return root, due, lease if is_taken else None

    def _own_among(self, root: RunRow, due: list[DueUndo]) -> list[DueUndo]:
        is_own_app = self.apps is None or root.app in self.apps
        return [each for each in due if is_own_app and self.can_undo(each.effect)]

    def _say_what_is_left(self, root: RunRow, due: list[DueUndo]) -> None:
        own = {each.effect.key for each in self._own_among(root, due)}
        for stored, run in due:
            if stored.key not in own and stored.key not in self._lacking:
                self._lacking.add(stored.key)
                logger.warning(
                    "the undo of the effect %s (%s of run %s) is left due, because this runner "
                    "lacks it: a worker of its app that has it in effects= will pick it up",
                    stored.name,
                    stored.key,
                    run.id,
                )


class _Pass:
    """One pass through a tree's due undos, for which the undoer has the tree's lease."""

    def __init__(
        self,
        settings: Settings,
        keeper: LeaseKeeper,
        lease: UndoLease,
        deps: Any,
        tracer: Tracer | None,
    ) -> None:
        self._settings, self._keeper, self._lease, self._deps = settings, keeper, lease, deps
        self._tracer = tracer or settings.tracing

    async def try_all(self, due: list[DueUndo]) -> bool:
        """Try each undo, and give the lease back. Return False if another undoer has taken it."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_lease, name="lease of undos")
                for each in due:
                    await trio.lowlevel.checkpoint()
                    await self._try(each)
                nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            if errors := [error for error in leaves(group) if not isinstance(error, Fenced)]:
                raise_together(errors)
            return False
        finally:
            with contextlib.suppress(Fenced, StoreError):  # The lease then lapses.
                await self._keeper.write(functools.partial(give_back_lease, lease=self._lease))
        return True

    @enable_ki_protection
    async def _keep_lease(self) -> None:
        while True:
            await trio.sleep(self._lease.seconds / RENEWALS_PER_LEASE)
            await self._keeper.write(functools.partial(renew_lease, lease=self._lease))

    async def _try(self, due: DueUndo) -> None:
        keeper, lease = self._keeper, self._lease
        if (begun := await keeper.write(lambda tx: begin_try(tx, lease, due))) is None:
            return
        stored, now = begun
        try:
            counts = await self._undo(due._replace(effect=stored), now)
            error = None if counts else _MAY_STILL_LAND
        except Exception as failure:
            # Under a cancel, the error may only be the undo's way of unwinding.
            await trio.lowlevel.checkpoint_if_cancelled()
            error = describe_error(failure)
            if self._deps is None and "'NoneType' object" in error:
                error += ". Its ctx.deps was None: give the Runner make_deps="
            what = "the undo of the effect %s (%s of run %s) failed, and stays due: %s"
            logger.error(what, stored.name, stored.key, stored.run_id, error, exc_info=failure)
        not_before = stored.settles_at if error is _MAY_STILL_LAND else 0.0
        await keeper.write(lambda tx: end_try(tx, lease, due, error, not_before))

    async def _undo(self, due: DueUndo, now: float) -> bool:
        """Call an undo. Return whether it counts, which it does if nothing can land after it."""
        stored, effect = due.effect, self._settings.known_effects[due.effect.name]
        settled_at = trio.current_time() + seconds_until_landed(self._keeper, effect, stored, now)
        may_wait = settled_at <= trio.current_time() + _LONGEST_WAIT_IN_PLACE
        await self._make_deps(effect)
        asks_check = effect._check is not None and not stored.has_result and stored.result is None
        result = with_parts(stored.result, stored.media_at)
        if stored.has_result:
            result = effect._signature.from_stored_result(stored.result, stored.media_at)
        while True:
            is_settled = settled_at <= trio.current_time()
            runs_on = runs_here(stored.key) or stored.runs_until > now
            if asks_check and (found := await self._find(effect, due)) is not NOT_DONE:
                result, is_settled = found, True
            if is_settled or not may_wait:
                break
            await trio.sleep_until(settled_at)
        await self._call(effect, "undo", due, result)
        return is_settled and not runs_on

    async def _find(self, effect: Effect[..., Any], due: DueUndo) -> Any:
        """Return what the check finds. If it raises, call the undo with None, and raise too."""
        try:
            found = await self._call(effect, "check", due)
        except Exception:
            await self._call(effect, "undo", due)
            raise
        with contextlib.suppress(
            TypeError, ValueError
        ):  # If it does not fit, the undo gets it raw.
            if found is not NOT_DONE:
                return effect._signature.from_stored_result(
                    *effect._signature.to_stored_result(found)
                )
        return found

    async def _make_deps(self, effect: Effect[..., Any]) -> None:
        if self._deps is None and self._settings.make_deps is not None:
            root_id = self._lease.root_id
            record = await self._keeper.read(lambda tx: read_record(tx, existing(tx, root_id)))
            with trio.fail_after(effect.timeout or _DEFAULT_TIMEOUT):
                self._deps = await self._settings.deps_for(record)

    async def _call(
        self, effect: Effect[..., Any], role: Role, due: DueUndo, result: object = None
    ) -> Any:
        stored = due.effect
        attempt = stored.undo_tries if role == "undo" else stored.attempts
        ctx = context_of(stored, due.run, self._deps, attempt)
        call = EffectCall(effect, role, ctx, stored, self._settings.grace, result)
        return await call.run(effect.timeout or _DEFAULT_TIMEOUT, self._tracer)
