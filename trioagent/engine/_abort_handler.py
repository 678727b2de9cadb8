"""Running the user's abort handler, and finishing an Abort that no owner will.

An aborted run that has a handler is sealed first, and stays "stopping" with the handler marked as
due. Whoever has a claim on it then calls `run_abort_handler`, which stores the handler's update
with the final status. If that process dies, the mark is still there for the next one.

A live run's supervisor already has such a claim. `stop_run` makes one for a run that has no owner.
Both first give the run's due undos a try, so the handler sees what has come of those.
"""

import functools
import logging
from collections.abc import Callable, Collection
from typing import Any

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from ..agents._abort_context import AbortContext
from ..records._errors import StoreError
from ..records._events import Event
from ..records._history import History
from ..records._lifecycle import HandlerResult, LastWrite, Stopped, built_in
from ..records._limits import MAX_IDLE_RECOVERIES
from ..records._record import RunRecord
from ..records._state import Change, is_stored
from ..records._values import copy_json, describe_error
from ..stopping._cleanup import Cleanup
from ..stopping._exits import past_ctrl_c
from ..stopping._reasons import Abort, StopReason
from ..stopping._scope import StopScope
from ..stores._store import Transaction
from ..tools._context import to_change
from ..tools._threads import call_anywhere
from ..transactions._claims import claim_handler
from ..transactions._fence import Fenced
from ..transactions._lookups import existing, tree
from ..transactions._pasts import read_pasts
from ..transactions._reads import read_record, records_of
from ..transactions._stops import end_after_undos
from ._journal import Journal
from ._lease_keeper import LeaseKeeper, borrowed
from ._settings import Settings
from ._undoer import Undoer

logger = logging.getLogger("trioagent")


@enable_ki_protection
async def stop_run(
    keeper: LeaseKeeper,
    settings: Settings,
    undoer: Undoer,
    run_id: str,
    reason: StopReason,
    *,
    deps: Any = None,
    own_agents: Collection[str] = (),
    insist: bool = False,
    effects: str | None = None,
) -> RunRecord:
    """Stop a run wherever it is, and run its undos and its handler if that falls to this runner.

    `own_agents` names agents whose code the runner has, besides those in its settings. A runner
    that lacks the run's code leaves the handler due. With `insist`, the run has to end now, so such
    a runner skips the handler instead. A cancel cuts neither the undos nor the handler short.
    """

    @enable_ki_protection
    async def claim_and_handle() -> None:
        lease, journal = keeper.hold(run_id, settings.lease, StopScope()), None
        async with trio.open_nursery() as nursery:
            try:
                row = await keeper.write(
                    lambda tx: claim_handler(tx, run_id, lease.owner, lease.seconds)
                )
                if row is None:
                    return
                journal = Journal(keeper, lease, row, History())
                call = HandlerCall(settings if has_code else None, lambda: reason, deps)
                await run_abort_handler(journal, nursery, call)
            finally:
                if journal is None:
                    keeper.drop(lease)
                else:
                    journal.let_go(run_id)
        if not isinstance(journal.failure, Fenced | None):
            raise journal.failure

    async with borrowed(keeper) as keeper:
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            row, record = await keeper.stop(
                run_id, reason, settings.has_handler(own_agents), effects
            )
            is_handed_over = False
            if row.effects_in_tree and isinstance(row.reason, Abort):
                with undoer.until_handed_over(shield=True) as limit:
                    await undoer.try_undos(keeper, run_id, "untried", deps=deps)
                is_handed_over = limit.cancelled_caught
                end = existing if is_handed_over else end_after_undos
                record = await keeper.write(lambda tx: read_record(tx, end(tx, run_id)))  # noqa: B023
            if record.abort_handler != "due" or is_handed_over:
                return record
            has_code = settings.has_code(record, own_agents)
            if not (has_code or insist):
                logger.warning(
                    "run %s is sealed, and stays stopping until a runner of the agent %s has run "
                    "its abort handler: resume it, or let a worker recover it",
                    run_id,
                    record.agent,
                )
                return record
            await past_ctrl_c(claim_and_handle)


@attrs.frozen(eq=False, repr=False)
class HandlerCall:
    """What a sealed run's abort handler is run with, apart from what is read from the store."""

    # If there are no settings, or they have no handler, the handler is stored as skipped.
    settings: Settings | None
    # Gives the reason in force. It is called again once the handler has ended, because a Rollback
    # that has come meanwhile throws the handler's update away.
    reason: Callable[[], StopReason | None]
    deps: Any
    temp: dict[str, Any] = attrs.Factory(dict)
    stopped_at: float | None = None


async def run_abort_handler(journal: Journal, nursery: trio.Nursery, call: HandlerCall) -> None:
    """Run the handler of a sealed run, and store what came of it. No cancel interrupts this."""
    stored = journal.row.reason
    assert isinstance(stored, Abort)
    if call.settings is None or call.settings.on_abort is None:
        logger.warning("run %s had an abort handler, and this runner has none", journal.row.id)
        handled = HandlerResult("skipped")
    elif journal.row.handler_claims > MAX_IDLE_RECOVERIES:
        what = "the abort handler of run %s has failed, because %d workers in a row died in it"
        logger.error(what, journal.row.id, MAX_IDLE_RECOVERIES)
        handled = HandlerResult("failed")
    else:
        try:
            handled = await _in_time(journal, nursery, call.settings, call)
        except StoreError as error:
            journal.failure = error
            return
    journal.end(LastWrite(Stopped(call.reason() or stored), call.stopped_at, handled))
    await journal.flush()


async def _in_time(
    journal: Journal, nursery: trio.Nursery, settings: Settings, call: HandlerCall
) -> HandlerResult:
    """Call the handler in a task of its own, so as to return on time even if it does not."""
    run_id, seconds, reason = journal.row.id, settings.on_abort_timeout, call.reason()
    result: HandlerResult | None = None
    done = trio.Event()

    @enable_ki_protection
    async def handle(abort: Abort) -> None:
        nonlocal result
        try:
            # The shield keeps the stop that the handler answers from cancelling it. The scope
            # around it is there only so that `current_stop_reason` gives the Abort.
            with StopScope() as scope, Cleanup(seconds, None):
                scope.stop(abort)
                ctx = AbortContext(
                    reason=abort,
                    record=record,
                    events=events,
                    descendants=nested,
                    deps=await settings.deps_for(record) if call.deps is None else call.deps,
                )
                result = HandlerResult("completed", await _update_of(settings, state, ctx))
        except BaseException as error:
            text = describe_error(error)
            logger.error("the abort handler of run %s failed: %s", run_id, text, exc_info=error)
            result = HandlerResult("failed")
            if not isinstance(error, Exception):
                raise
        finally:
            done.set()

    # This is shielded so that the run gets its final status.
    with trio.move_on_after(journal.keeper.transaction_timeout + 2 * seconds, shield=True):
        record, events, nested, state = await journal.keeper.read(lambda tx: _inputs(tx, run_id))
        state |= copy_json(call.temp)
        # If the stop came from this process, its own object has the fields of its subclass.
        abort = reason if reason and built_in(reason) == record.reason else record.reason
        assert isinstance(abort, Abort)
        nursery.start_soon(handle, abort, name=f"abort handler of {run_id}")
        with trio.move_on_after(seconds):
            await done.wait()
    if result is None:
        logger.error("the abort handler of run %s did not finish in %g s", run_id, seconds)
    return result or HandlerResult("failed")


async def _update_of(settings: Settings, state: dict[str, Any], ctx: AbortContext) -> Change:
    """Call the handler, and return the change to the state that it asks for."""
    assert settings.on_abort is not None
    given = copy_json(state)
    update = await call_anywhere(functools.partial(settings.on_abort, given, ctx), True)
    if update is None and repr(given) != repr(state):
        logger.warning(
            "the abort handler of run %s changed its copy of the state, which is not stored: "
            "return the changes",
            ctx.record.id,
        )
    return to_change(update, "its update").only(is_stored)


def _inputs(
    tx: Transaction, run_id: str
) -> tuple[RunRecord, tuple[Event, ...], tuple[RunRecord, ...], dict[str, Any]]:
    """Read what a handler is given: the run, its events, its nested runs, and the state."""
    row = existing(tx, run_id)
    record, *nested = records_of(tx, tree(tx, row))
    [past] = read_pasts(tx, [row])
    state = copy_json(past.fold().latest_state()) | tx.shared(row.app, row.user)
    return record, tuple(tx.events(run_id)), tuple(nested), state
