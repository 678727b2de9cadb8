"""The runs that one attempt at a call has started.

A call that is made again must find its earlier children, or their work would be paid for twice. So
a child's id is derived from the call, and is the same on every attempt and in every process.

A child never outlives its call. Once the call has an outcome, the transaction that stores it also
aborts each child that is unfinished, whichever attempt started it.
"""

import collections
import hashlib
import logging

import attrs
from trio.lowlevel import enable_ki_protection

from ..records._calls import Receipt
from ..records._codec import encode_event
from ..records._errors import StoreError
from ..records._events import UserMessage, Wait
from ..records._rows import RunRow
from ..records._values import dumps
from ..stopping._cleanup import Cleanup
from ..stopping._reasons import Abort
from ._abort_handler import stop_run
from ._live_run import LiveRun

logger = logging.getLogger("trioagent")


@attrs.define(eq=False, repr=False)
class ChildRuns:
    """The children of one attempt, which also ends those that earlier attempts have left."""

    _run: LiveRun
    _call_id: str
    # Whether the tool had a chance to start the children of earlier attempts again.
    _attempted: bool
    # The ids of all the runs that this attempt has started.
    ids: set[str] = attrs.Factory(set)
    # Those whose blocks the tool has left.
    exited: set[str] = attrs.Factory(set)
    # Those that are not final. This is a dict and not a set, because tasks are woken in its
    # order, and a seeded schedule has to replay.
    unfinished: dict[LiveRun, None] = attrs.Factory(dict)
    # The open waits of those that are at rest, which the call is to hold in their place.
    questions: list[Wait] = attrs.Factory(list)
    # Whether the claim of a child has not come through. It may have been stored all the same, so
    # the call may have a child that is not listed here.
    has_lost_claim: bool = False
    _occurrences: collections.Counter[str] = attrs.Factory(collections.Counter)

    def next_id(self, message: UserMessage, *names: str | None) -> str:
        """Return the id of the next child with this first message and these names.

        The id is made from everything that tells children apart, and their order counts only among
        equals, because children that are started side by side come in another order each time. The
        way in which it is derived is part of the store format.
        """
        identity = dumps([self._call_id, names, encode_event(message)])
        digest = hashlib.sha256(identity.encode()).hexdigest()
        self._occurrences[digest] += 1
        numbered = f"{digest}{self._occurrences[digest]}"
        return "run_" + hashlib.sha256(numbered.encode()).hexdigest()[:20]

    def abort_unfinished(self) -> None:
        """Queue the Abort of the call's unfinished children, to be stored with its outcome."""
        abort = reason if isinstance(reason := self._run.reason, Abort) else None
        self._run.journal.abort_children(self._call_id, abort, self._was_aborted)

    def _was_aborted(self, child: RunRow) -> None:
        if self._attempted and child.id not in self.ids:
            logger.warning(
                "call %s of run %s was made again, and did not start its earlier child %s "
                "again: give a child the same message on each attempt, or a run_id",
                self._call_id,
                self._run.id,
                child.id,
            )
        if child.handler == "due" and child.owner is None:  # Nobody else will run it.
            self._run.tasks.start_soon(self._run_handler, child, name="abort of a child")

    @enable_ki_protection
    async def _run_handler(self, child: RunRow) -> None:
        assert child.reason is not None
        # A child of this attempt has its own runner, whose handler and deps are the ones to use.
        own = next((run for run in reversed(self.unfinished) if run.id == child.id), None)
        keeper, settings = self._run.journal.keeper, (own or self._run).settings
        seconds = settings.on_abort_timeout + 4 * keeper.transaction_timeout
        deps, agents = (own or self._run).deps, (child.agent,) if own else ()
        undoer = self._run.undoer
        try:
            # This is shielded so that the child's handler runs even if its parent stops.
            with Cleanup(seconds, "aborting a child"):
                await stop_run(
                    keeper, settings, undoer, child.id, child.reason, deps=deps, own_agents=agents
                )
        except StoreError as error:
            logger.warning("the abort handler of run %s is left for `recover`: %s", child.id, error)


def abort_earlier_children(run: LiveRun, receipt: Receipt) -> None:
    """Queue the Abort of what earlier attempts have started, for a call that ends without one."""
    if receipt.attempts:
        ChildRuns(run, receipt.call_id, attempted=False).abort_unfinished()
