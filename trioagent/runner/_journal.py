"""An owner's writes to its run: one at a time, in order, and shown only once they are stored."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence

from trio.lowlevel import enable_ki_protection

from ..agents._reply import Draft
from ..records._events import Event, ModelMessage
from ..records._history import History
from ..records._record import CallRow, Receipt, RunRecord, RunRow
from ..records._status import to_record
from ..records._writes import Ending
from ..stopping._reasons import Abort, StopReason, strength, stronger
from ..stores._store import Transaction
from . import _reads
from ._append import Batch, Committed, append
from ._endings import Handles
from ._feed import Feed
from ._link import Lease, Link
from ._rows import existing
from ._turns import Ahead, Seat

logger = logging.getLogger("trioagent")


class Journal:
    """Queueing is synchronous, so no cancel can come between a result and its place in the queue.

    After one write fails, the rest are dropped: the run then reads as after a crash.
    """

    __slots__ = (
        "_after_write",
        "_lease",
        "_link",
        "_model_calls",
        "_queued",
        "ahead",
        "broken",
        "commits",
        "feed",
        "history",
        "receipts",
        "row",
        "writing",
    )

    def __init__(
        self, link: Link, lease: Lease, row: RunRow, after_write: Callable[[Sequence[RunRow]], None]
    ) -> None:
        self.row = row
        self.history = History()
        self.receipts: dict[str, Receipt] = {}
        self.feed = Feed()
        self.broken: Exception | None = None
        self.commits = 0
        self.ahead: Ahead | None = None
        self._link = link
        self._lease = lease
        self._after_write = after_write
        self._queued: Batch | None = None
        self._model_calls = 0
        self.writing = False

    @property
    def idle(self) -> bool:
        return self._queued is None and not self.writing

    @property
    def commits_when_idle(self) -> int:
        return self.commits + self.writing + (self._queued is not None)

    @property
    def record(self) -> RunRecord:
        return to_record(self.row, self.receipts.values(), owned=self.broken is None)

    def add(self, event: Event) -> None:
        self._batch().events.append(event)

    def put(self, call: CallRow) -> None:
        self._batch().calls.append(call)

    def sweep(
        self, call_id: str, matched: Collection[str] | None, abort: StopReason | None
    ) -> None:
        """Abort a call's unfinished children with its result, and log those not `matched`."""
        batch = self._batch()
        batch.sweep_reason, batch.sweep[call_id] = abort, matched

    def mark_stopping(self, reason: StopReason) -> None:
        if strength(reason) > strength(self.row.reason):
            batch = self._batch()
            batch.abort = stronger(batch.abort, reason)

    def ask_for_turn(self, handles: Handles) -> None:
        self._batch().turn_with = handles

    def end(self, ending: Ending) -> None:
        self._lease.letting_go = True
        self._batch().ending = ending

    def begin_reply(self, draft: Draft | None) -> None:
        self._model_calls += 1
        if draft is not None:
            self.feed.show(draft)

    def cut_replies(self) -> None:
        """Take no more of the replies, and queue what has come of those that are not whole."""
        events = self._batch().events
        whole = {event.branch for event in events if isinstance(event, ModelMessage)}
        for draft in self.feed.drafts.values():
            if (partial := draft.cut()) and draft.branch not in whole:
                events.append(partial)

    @enable_ki_protection
    async def flush(self) -> None:
        if self.writing:
            return
        while (batch := self._queued) is not None:
            self._queued, self.writing = None, True
            swept = await self._write(batch) if self.broken is None else ()
            self.writing = False
            self._after_write(swept)

    def absorb(
        self,
        row: RunRow,
        receipts: Iterable[Receipt],
        events: list[Event],
        turn: Seat | None = None,
    ) -> None:
        """Take in what has been stored."""
        self.row = row
        for receipt in receipts:
            self.receipts[receipt.call_id] = receipt
        if turn is None:
            for event in events:
                self.history.add(event)
        else:
            self.history, self.ahead = History(turn.events), turn.ahead
        self.feed.publish(events)

    async def catch_up(self) -> None:
        """Take in an Abort that someone else has stored since the run came to rest."""
        seen = self.row

        def read(tx: Transaction) -> tuple[RunRow, list[Receipt], list[Event]]:
            row = existing(tx, seen.id)
            if not isinstance(row.reason, Abort):
                return row, [], []
            return row, _reads.receipts(tx, row), tx.events(row.id, seen.last_seq)

        row, found, events = await self._link.read(read)
        if isinstance(row.reason, Abort) and row.last_seq >= self.row.last_seq:
            self.absorb(row, found, events[self.row.last_seq - seen.last_seq :])

    def _batch(self) -> Batch:
        if self._queued is None:
            self._queued = Batch()
        return self._queued

    async def _write(self, batch: Batch) -> Sequence[RunRow]:
        batch.model_calls, self._model_calls = self._model_calls, 0
        batch.shared = self.history.shared_changes(batch.events)
        batch.refresh_shared = self.history.moves_on(batch.events)
        run_id, owner = self.row.id, self._lease.owner
        try:
            done: Committed = await self._link.write(lambda tx: append(tx, run_id, owner, batch))
        except Exception as error:
            self.broken = error
            return ()
        self.commits += 1
        self.absorb(done.row, [call.receipt for call in done.calls], done.events, done.turn)
        for child in done.swept:
            seen = batch.sweep[child.parent_call_id or ""]
            if seen is not None and child.id not in seen:
                logger.warning(
                    "call %s of run %s was made again, and did not start its earlier child %s "
                    "again: give a child the same message on each attempt, or a run_id",
                    child.parent_call_id,
                    run_id,
                    child.id,
                )
        return done.swept
