"""Making one effect, from wherever its stored row has left it, until it has an outcome.

There is one loop, and each pass through it follows from the row alone. So an effect that is resumed
in another process takes the same way as one that has just raised here.

1. If an earlier attempt may have happened, and there is a check, the check is asked.
2. If no attempt is left, or none is allowed, the effect has failed or is uncertain.
3. Otherwise the attempt is stored, and only then entered.

As with a tool, there is no `await` between the function's return and the queueing of its outcome.
"""

import contextlib
import functools
import logging
import re
from typing import Any

import trio

from ..records._effect_media import StoredResult, stored_with_media
from ..records._effects import EffectRow
from ..records._errors import StoreError
from ..records._limits import MAX_EFFECT_SIZE
from ..records._values import describe_error, to_json_value
from ..stopping._exits import leaves
from ..stores._store import Transaction
from ..tools._effect import NOT_DONE, Effect, Retry
from ..transactions._effects import EffectWrite
from ._effect_calls import (
    LOOK_AGAIN_AFTER,
    EffectCall,
    Role,
    context_of,
    runs_here,
    seconds_until_landed,
    tell_others_while_running,
)
from ._live_run import Work
from ._probe import probe
from ._step import leave_by_the_stop

logger = logging.getLogger("trioagent")

_ONE_ATTEMPT = Retry(attempts=1)
# An attempt is entered only after its write, so the stored time of its start is a little early.
# Where other processes rely on that time, this many seconds are added, or more for a slow write.
_LEAST_MARGIN = 0.25
# The words in the names of errors after which a request may still be on its way.
_LOST_SIGHT = re.compile(
    "Timeout|TooSlow|ConnectionReset|ConnectionAborted|Broken|Disconnect|RemoteProtocol"
    "|IncompleteRead|ReadError"
)


class EffectWork(Work[Any]):
    """One effect, while its maker awaits it. A stop reaches it through its maker's scope."""

    def __init__(self, maker: Work[Any], effect: Effect[..., Any], row: EffectRow) -> None:
        super().__init__(maker.run, row.key, maker.scope)
        self._maker, self._effect, self._row = maker, effect, row
        self._retry = effect.retry or _ONE_ATTEMPT
        # The attempt that is under way, with the row as it was before that was stored.
        self._attempt: tuple[EffectCall, EffectRow] | None = None
        self._is_abandoned = False

    @property
    def stopping(self) -> bool:
        return self._is_abandoned or self._maker.stopping

    @property
    def is_making_effects(self) -> bool:
        return True

    async def finish(self) -> EffectRow:
        """Return the effect's row, once that has an outcome and is stored."""
        self.run.work[self.key] = self
        try:
            await trio.lowlevel.checkpoint()
            while self._row.status == "running":
                await self._take_a_turn()
            return self._row
        finally:
            self.unregister()

    def abandon(self) -> None:
        if not self._is_abandoned:
            self._cut_off()
            self._is_abandoned = True
            self.unregister()

    async def _take_a_turn(self) -> None:
        """Ask the check, store an outcome or make an attempt, as the row calls for."""
        effect, row = self._effect, self._row
        if row.attempts and effect._check is not None:
            try:
                if (found := await self._ask_check()) is not NOT_DONE:
                    found = _found_as_stored(effect, found)
            except Exception as error:
                return await self._check_raised(error)
            if found is not NOT_DONE:
                return await self._store(_done(effect, row, found, settles_at=0.0))
            if row.is_spent:
                return await self._store(row.with_status("failed", settles_at=0.0))
        elif row.attempts and (row.is_spent or not effect.replay):
            error_text = row.error or "it was cut off, and must not be repeated"
            return await self._store(row.with_status("uncertain", error=error_text))
        return await self._make_attempt()

    # An attempt.

    async def _make_attempt(self) -> None:
        await self._leave_if_stopping()
        before = self._row
        call = self._call("effect", before.attempts + 1)
        self._attempt = call, before
        try:
            await self._store_start(before._replace(attempts=before.attempts + 1))
            await self._leave_if_stopping()
            value = await call.run(self._effect.timeout, self.run.tracer)
        except Exception as error:
            if self.stopping or trio.current_effective_deadline() <= trio.current_time():
                self._cut_off()  # The error comes of a cancel, and says nothing of the effect.
                await trio.lowlevel.checkpoint()
                raise
            await self._attempt_raised(error, before)
        except BaseException:
            self._cut_off()
            raise
        else:
            self._attempt = None
            await self._store(_with_result(self._effect, self._row, value, before.settles_at))

    async def _store_start(self, row: EffectRow) -> None:
        """Store an attempt, with a time by which its request has landed if it ever does.

        If the write takes longer than the margin, that time is too early, and is stored again.
        """
        timeout, is_shared = self._effect.timeout, self.run.journal.keeper.store._is_shared
        margin = _LEAST_MARGIN if is_shared else 0.0
        while True:
            began = trio.current_time()
            await self._store(row, None if timeout is None else timeout + margin)
            took, row = trio.current_time() - began, self._row
            if timeout is None or not is_shared or took <= margin:
                return
            margin = 2 * took

    async def _attempt_raised(self, error: Exception, before: EffectRow) -> None:
        self._log("the effect", error)
        errors = leaves(error)
        row = self._after_failure(error)._replace(error_type=type(errors[0]).__name__)
        if not all(isinstance(each, self._retry.on) for each in errors):
            row = row._replace(is_spent=True)
        if any(map(_may_be_on_its_way, errors)):
            self._cut_off()
        else:  # It has ended by itself, so nothing of this attempt is on its way.
            self._attempt, row = None, row._replace(settles_at=before.settles_at)
        if row.is_spent and self._effect._check is None:
            row = row.with_status("uncertain")
        await self._store(row)
        await self._back_off()

    def _cut_off(self) -> None:
        """Stop waiting for the attempt that is under way, and queue what is known of it.

        An attempt that was never entered is taken back. If its function runs on, other processes
        are told so.
        """
        if self._attempt is None or self._is_abandoned:
            return
        (call, before), self._attempt = self._attempt, None
        journal = self.run.journal
        call.grace.end()
        if not call.may_have_entered():
            self._queue(before._replace(number=self._row.number))
        elif call.is_running and journal.keeper.store._is_shared:
            self._queue(self._row)
            tell_others_while_running(journal.keeper, journal.row, call)

    # The check.

    async def _ask_check(self) -> Any:
        """Return the result that the check finds, or `NOT_DONE` once that can no longer change."""
        while True:
            await self._leave_if_stopping()
            pause = await self._seconds_until_settled()
            call = self._call("check", self._row.attempts)
            found = await call.run(self._effect.timeout, self.run.tracer)
            if found is not NOT_DONE or not pause:
                return found
            while pause := await self._seconds_until_settled():  # noqa: ASYNC110
                await trio.sleep(pause)

    async def _seconds_until_settled(self) -> float:
        """Return 0 if no attempt can still take effect, or else how long to wait to look again."""
        journal, row = self.run.journal, self._row
        if seconds := seconds_until_landed(journal.keeper, self._effect, row, journal.store_time):
            return max(seconds, 1e-6)
        if runs_here(self.key):
            return LOOK_AGAIN_AFTER
        if not row.runs_until:
            return 0.0
        try:
            runs_on = await journal.keeper.read(functools.partial(_runs_elsewhere, row=row))
        except StoreError as error:
            journal.met_outage(error)
            await leave_by_the_stop(self)
        return 5 * LOOK_AGAIN_AFTER if runs_on else 0.0

    async def _check_raised(self, error: Exception) -> None:
        await self._leave_if_stopping()
        await trio.lowlevel.checkpoint_if_cancelled()
        self._log("the check of", error)
        was_spent = self._row.is_spent
        row = self._after_failure(error, "its check raised ")
        await self._store(row.with_status("uncertain") if was_spent or row.is_spent else row)
        await self._back_off()

    # Failures.

    def _after_failure(self, error: Exception, prefix: str = "") -> EffectRow:
        failures = self._row.failures + 1
        is_spent = failures >= self._retry.attempts
        text = prefix + describe_error(error)
        return self._row._replace(failures=failures, is_spent=is_spent, error=text)

    async def _back_off(self) -> None:
        if self._row.status == "running" and not self._row.is_spent:
            # A key differs in each run, so it cannot be the seed where a schedule has to replay.
            seed = self.key if probe.get() is None else self._effect.name
            await trio.sleep(self._retry._pause_after(self._row.failures, seed))

    def _log(self, what: str, error: Exception) -> None:
        names = what, self._effect.name, self.key, self.run.id, describe_error(error)
        logger.warning("%s %s (%s of run %s) raised: %s", *names, exc_info=error)

    # Storing.

    def _queue(self, row: EffectRow, settles_in: float | None = None) -> None:
        journal, self._row = self.run.journal, row
        runs_on = bool(row.attempts) and journal.keeper.store._is_shared and runs_here(self.key)
        journal.batch.effects += (EffectWrite(row, settles_in, runs_on),)

    async def _store(self, row: EffectRow, settles_in: float | None = None) -> None:
        """Store the row. A stop does not interrupt this, so a result that has come is returned."""
        journal = self.run.journal
        if not self._is_abandoned:
            self._queue(row, settles_in)
            if await journal.committed():
                self._row = journal.effects[self.key]
                return
        await leave_by_the_stop(self)

    async def _leave_if_stopping(self) -> None:
        if self.stopping:
            await leave_by_the_stop(self)

    def _call(self, role: Role, attempt: int) -> EffectCall:
        run = self.run
        ctx = context_of(self._row, run.journal.row, run.deps, attempt)
        return EffectCall(self._effect, role, ctx, self._row, run.settings.grace)


def _with_result(
    effect: Effect[..., Any], row: EffectRow, value: object, settles_at: float
) -> EffectRow:
    """Return the row of an effect that has returned `value`.

    If the value cannot be stored as its type, the maker cannot be given it, so the effect counts as
    uncertain. Whatever can be stored of the value is kept for the undo.
    """
    try:
        result = effect._signature.to_stored_result(value)
    except (TypeError, ValueError) as error:
        logger.error(
            "the effect %s (%s of run %s) ran, but %s", row.name, row.key, row.run_id, error
        )
        with contextlib.suppress(TypeError, ValueError):
            stored = stored_with_media(value, "it")
            row = row._replace(
                result=stored.result if stored else to_json_value(value, "it", MAX_EFFECT_SIZE),
                media_at=stored.media_at if stored else None,
            )
        return row.with_status("uncertain", error=f"it ran, but {error}", settles_at=settles_at)
    return _done(effect, row, result, settles_at)


def _done(
    effect: Effect[..., Any], row: EffectRow, result: StoredResult, settles_at: float
) -> EffectRow:
    row = row._replace(error=None, error_type=None, settles_at=settles_at)
    is_note = effect._is_note(result.result)
    return row.with_status("done", **result._asdict(), has_result=True, is_note=is_note)


def _found_as_stored(effect: Effect[..., Any], found: object) -> StoredResult:
    if (found is None or found is False) and not effect._signature.has_result_type:
        logger.warning(
            "the check of %s has returned %r, which counts as that effect's result: return "
            "NOT_DONE if it has not happened, and annotate what the effect returns",
            effect.name,
            found,
        )
    try:
        return effect._signature.to_stored_result(found)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"the check of {effect.name} must return that effect's result or NOT_DONE, and {error}"
        ) from None


def _may_be_on_its_way(error: BaseException) -> bool:
    """Return whether a service may still be at work on the request that has raised `error`.

    That is so after a timeout, or if the connection broke. HTTP and database clients have no common
    base class for those errors, so this looks for words in the names of the error and its causes.
    """
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return any(_LOST_SIGHT.search(kind.__name__) for each in chain for kind in type(each).__mro__)


def _runs_elsewhere(tx: Transaction, row: EffectRow) -> bool:
    stored = tx.effect(row.run_id, row.key)
    return stored is not None and stored.runs_until > tx.now()
