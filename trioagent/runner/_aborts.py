"""The abort handler, and finishing a stop that no live owner will."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Collection, Mapping
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from ..records._events import Event
from ..records._record import RunRecord
from ..records._state import is_stored
from ..records._status import built_in
from ..records._values import copy_json, describe_error
from ..records._writes import Ending, Handled
from ..stopping._cleanup import Cleanup
from ..stopping._exits import past_ctrl_c
from ..stopping._reasons import Abort, StopReason
from ..stopping._scope import StopScope
from ..stores._store import Transaction
from ..tools._context import to_change
from ..tools._threads import call_anywhere
from . import _reads
from ._abort_context import AbortContext
from ._append import Batch, append
from ._claims import claim_handler
from ._link import Link, borrowed
from ._rows import Fenced, existing
from ._settings import Settings

logger = logging.getLogger("trioagent")


@enable_ki_protection
async def stop_run(
    link: Link,
    settings: Settings,
    run_id: str,
    reason: StopReason,
    *,
    deps: Any = None,
    own: Collection[str] = (),
    insist: bool = False,
) -> RunRecord:
    """Stop a run wherever it is, and run its abort handler if that falls to this runner.

    `own` names more agents whose code the runner has. A runner without the run's code leaves
    the handler due, unless it must `insist` on the run's end. A cancel does not cut a handler
    short.
    """
    async with borrowed(link) as link:
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            record = await link.stop(run_id, reason, settings.handles(own))
            if record.abort_handler != "due":
                return record
            has_code = settings.has_code(record, own)
            if not (has_code or insist):
                logger.warning(
                    "run %s is sealed, and stays stopping until a runner of the agent %s has run "
                    "its abort handler: resume it, or let a worker recover it",
                    run_id,
                    record.agent,
                )
                return record
            await past_ctrl_c(
                functools.partial(_finish, link, settings, run_id, reason, deps, has_code)
            )


@enable_ki_protection
async def _finish(
    link: Link, settings: Settings, run_id: str, reason: StopReason, deps: Any, has_code: bool
) -> None:
    """Claim a sealed run to run its handler. A live owner does so in `Supervisor._handle_abort`."""
    lease = link.hold(run_id, settings.lease, StopScope())
    try:
        if not await link.write(lambda tx: claim_handler(tx, run_id, lease.owner, lease.seconds)):
            return
        async with trio.open_nursery() as nursery:
            if has_code:
                handled = await run_handler(nursery, link, settings, run_id, reason, deps, {})
            else:
                handled = _skip(run_id)
            batch = Batch(ending=Ending(handled=handled))
            with contextlib.suppress(Fenced):
                await link.write(lambda tx: append(tx, run_id, lease.owner, batch))
    finally:
        link.drop(lease)


async def run_handler(
    nursery: trio.Nursery,
    link: Link,
    settings: Settings,
    run_id: str,
    reason: StopReason | None,
    deps: Any,
    temp: Mapping[str, Any],
) -> Handled:
    """Run the handler in `nursery`, and return on time even if it does not. Never cancelled."""
    handler, seconds = settings.on_abort, settings.on_abort_timeout
    if handler is None:
        return _skip(run_id)
    outcome: list[Handled] = []
    done = trio.Event()

    @enable_ki_protection
    async def call(abort: Abort) -> None:
        try:
            # Shielded so that the stop which the handler answers does not cancel it.
            with StopScope() as scope, Cleanup(seconds, None):
                scope.stop(abort)
                ctx = AbortContext(
                    reason=abort,
                    record=record,
                    events=events,
                    descendants=descendants,
                    deps=await make_deps(settings, record) if deps is None else deps,
                )
                copy = copy_json(state)
                update = await call_anywhere(functools.partial(handler, copy, ctx), True)
                if update is None and repr(copy) != repr(state):
                    logger.warning(
                        "the abort handler of run %s changed its copy of the state, which is not "
                        "stored: return the changes",
                        run_id,
                    )
                outcome.append(
                    Handled("completed", to_change(update, "its update").only(is_stored))
                )
        except BaseException as error:
            text = describe_error(error)
            logger.error("the abort handler of run %s failed: %s", run_id, text, exc_info=error)
            outcome.append(Handled("failed"))
            if not isinstance(error, Exception):
                raise
        finally:
            done.set()

    # Shielded so that the run gets its final status.
    with trio.move_on_after(link.patience + 2 * seconds, shield=True):
        record, events, descendants, state = await link.read(lambda tx: _inputs(tx, run_id))
        state |= copy_json(temp)
        # The very object, if it is at hand, has the fields of its subclass.
        abort = reason if reason and built_in(reason) == record.reason else record.reason
        assert isinstance(abort, Abort)
        nursery.start_soon(call, abort, name=f"abort handler of {run_id}")
        with trio.move_on_after(seconds):
            await done.wait()
    if not outcome:
        logger.error("the abort handler of run %s did not finish in %g s", run_id, seconds)
    return outcome[0] if outcome else Handled("failed")


def _skip(run_id: str) -> Handled:
    logger.warning("run %s had an abort handler, and this runner has none", run_id)
    return Handled("skipped")


async def make_deps(settings: Settings, record: RunRecord) -> Any:
    if settings.make_deps is None:
        return None
    deps = settings.make_deps(record)
    # Not any awaitable: a connection pool may be one.
    return await deps if inspect.iscoroutine(deps) else deps


def _inputs(
    tx: Transaction, run_id: str
) -> tuple[RunRecord, tuple[Event, ...], tuple[RunRecord, ...], dict[str, Any]]:
    row = existing(tx, run_id)
    session = _reads.session(tx, row.session)
    events = tuple(event for event in session.events if event.run_id == run_id)
    descendants = tuple(_reads.record(tx, each) for each in _reads.descendants(tx, row))
    return _reads.record(tx, row), events, descendants, session.state
