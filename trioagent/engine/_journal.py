"""An owner's record of its run: what it has queued, what is stored, and what readers may see.

Every write of a live run goes through its journal. Three invariants make the stored run true.

- Queueing never awaits. So no cancel can come between a tool's return and its result's place in the
  queue, and all that is queued with no `await` in between is one transaction.
- One batch is written at a time, in order, and a write is never cancelled.
- `row`, `history`, `receipts`, `effects` and `events` show only what is committed. So neither the
  engine nor a reader can act on something that a crash would take back. (A claim's answers are put
  in the history just before it commits, and no task starts until it has.)

After one write has failed, the block stores nothing more, and shows the run as after a crash. If it
was the store that failed, that batch and the later ones are kept for `_kept_writes.py`.
"""

import functools
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import attrs
import trio
from trio.lowlevel import ParkingLot, enable_ki_protection

from ..models._reply import Draft
from ..records._calls import CallRow, Receipt
from ..records._checkpoint import to_checkpoint
from ..records._effects import EffectRow
from ..records._errors import StoreError
from ..records._events import (
    Event,
    ModelMessage,
    Note,
    Summary,
    ToolReport,
    ToolResult,
    ToolUpdate,
    Usage,
)
from ..records._history import History
from ..records._lifecycle import LastWrite
from ..records._limits import UPDATES_FOR_READERS
from ..records._record import RunRecord, to_record
from ..records._rows import RunRow
from ..stopping._reasons import StopReason, strength, stronger
from ..stopping._threads import call_on_trio
from ..transactions._fence import Batch, append
from ..transactions._pasts import read_past_before
from ..transactions._reads import abort_since
from ..transactions._turns import BlockingRun, TurnGrant
from ._kept_writes import KeptRun
from ._lease_keeper import Lease, LeaseKeeper
from ._lost_writes import check_outcome
from ._updates import Latest, ShownUpdate

_OUTCOMES = ToolResult, ToolReport
# Besides a message, these may hold what a model has replied.
_OTHER_REPLIES = Summary, Note

# Two threads may each bring a run's first update.
_first_update_lock = threading.Lock()


@attrs.define(eq=False, repr=False)
class Journal:
    """The queue of writes of one claim on one run, and the run as they have left it."""

    keeper: LeaseKeeper
    lease: Lease
    row: RunRow
    history: History
    # The journal of the run that this one is nested in.
    parent: "Journal | None" = None
    # What each run that is nested in this one, at any depth, has stored as its usage.
    nested_usage: dict[str, Usage] = attrs.Factory(dict)
    receipts: dict[str, Receipt] = attrs.Factory(dict)
    effects: dict[str, EffectRow] = attrs.Factory(dict)
    # What kept the run from its turn, when it last asked.
    blocked_by: BlockingRun | None = None
    # The error of the write that failed, if one has, and who is to be told of it.
    failure: Exception | None = None
    on_failure: Callable[[Exception], None] | None = None
    # Who is to be told how many seconds each commit has taken.
    on_commit: Callable[[float], None] | None = None
    # Who is to be told when what is stored may have begun or ended a wait.
    on_waits: Callable[[], None] | None = None
    # Whether a write also ends the waits that are answered or due. The run's cancel clears it.
    ends_waits: bool = True
    commits: int = 0
    writing: bool = False
    # The branches that have asked a model, until the reply is stored and the history counts it.
    awaiting_reply: set[str] = attrs.Factory(set)

    # What readers are shown: the events that this block has stored, each branch's reply so far,
    # and the latest updates of tools.
    events: list[Event] = attrs.Factory(list)
    drafts: dict[str, Draft] = attrs.Factory(dict)
    updates: Latest[ShownUpdate] | None = None
    readers: ParkingLot = attrs.Factory(ParkingLot)
    # The live runs that are nested directly in this one, by claim, and how often any run of the
    # tree under this one has committed.
    nested: dict[str, "Journal"] = attrs.Factory(dict)
    nested_commits: int = 0

    # The run's own events are kept here from when it gets its turn until the session's earlier
    # runs have been read, because `history` is then built again with those first.
    _ahead_of_past: list[Event] | None = None
    _checkpoint: Mapping[str, Any] | None = None
    _drafts_shown: int = 0
    _queued: Batch | None = None
    _unstored: list[Batch] = attrs.Factory(list)
    # How often a model has been asked since the last write.
    _requests: int = 0
    # The usage that nested runs in other stores have reported since the last write.
    _usage_elsewhere: dict[str, Usage] | None = None
    # For each call whose children are to be aborted, whom to tell of each such child.
    _on_child_aborted: dict[str, Callable[[RunRow], None]] = attrs.Factory(dict)
    # When `row` was taken in, on Trio's clock. This is noted only for a run with waits or effects.
    _absorbed_at: float = 0.0
    _waiters: ParkingLot = attrs.Factory(ParkingLot)
    _token: trio.lowlevel.TrioToken = attrs.Factory(trio.lowlevel.current_trio_token)

    def __attrs_post_init__(self) -> None:
        self.keeper.relay.owned[self.claim] = self
        if self.parent is not None and self.parent.keeper is self.keeper:
            self.parent.nested[self.claim] = self

    @property
    def claim(self) -> str:
        return self.lease.owner

    @property
    def run_id(self) -> str:
        return self.lease.run_id

    @property
    def last_seq(self) -> int:
        return self.row.last_seq

    @property
    def record(self) -> RunRecord:
        """The run as this journal last stored it."""
        receipts, effects = self.receipts.values(), self.effects.values()
        return to_record(self.row, receipts, effects, self.nested_usage, owned=self.failure is None)

    @property
    def store_time(self) -> float:
        """The time on the store's clock, reckoned from the last write. It may lag, but not lead."""
        return self.row.seen_at + (trio.current_time() - self._absorbed_at)

    def has_effects_in_doubt(self, maker: str) -> bool:
        """Return whether a stored effect of a call or a workflow has been left without a result."""
        doubtful = (
            each for each in self.effects.values() if each.status in ("running", "uncertain")
        )
        return any(each.maker == maker and each.attempts for each in doubtful)

    # Queueing.

    @property
    def batch(self) -> Batch:
        """The batch that the next write will store."""
        if self._queued is None:
            self._queued = Batch()
        return self._queued

    def add(self, event: Event) -> None:
        self.batch.events.append(event)

    def put_call(self, call: CallRow) -> None:
        self.batch.calls.append(call)

    def mark_stopping(self, abort: StopReason) -> None:
        """Queue an Abort by itself, so that it is stored while the tools are still unwinding."""
        if strength(abort) > strength(self.row.reason):
            self.batch.abort = stronger(self.batch.abort, abort)

    def abort_children(
        self, call_id: str, abort: StopReason | None, on_aborted: Callable[[RunRow], None]
    ) -> None:
        """Have a call's unfinished children aborted in the transaction that stores its outcome."""
        self.batch.abort_for_children = abort
        self._on_child_aborted[call_id] = on_aborted

    def end(self, write: LastWrite) -> None:
        """Queue the run's ending.

        That write takes this claim off the row. The keeper is told so beforehand, or it would take
        that for a lost lease.
        """
        self.lease.letting_go = True
        self.batch.last_write, self.batch.checkpoint = write, self._checkpoint

    def begin_request(self, draft: Draft | None) -> None:
        """Count a request to a model. If a draft is given, show readers the reply as it comes."""
        self._requests += 1
        if draft is not None:
            self.show_reply(draft)

    def show_reply(self, draft: Draft) -> None:
        self.drafts[draft.branch], draft.wake = draft, self.wake_readers
        self._drafts_shown += 1
        draft.number, draft.since = self._drafts_shown, self.row.last_seq

    def take_back_request(self) -> None:
        """Count one request less, because a guest's own callback has replied in a model's place."""
        self._requests -= 1

    def cut_replies(self) -> None:
        """Accept no more pieces of any reply, and queue the partial text of unfinished ones."""
        events = self.batch.events
        whole = {
            event.branch
            for batch in (*self._unstored, self.batch)
            for event in batch.events
            if isinstance(event, ModelMessage)
        }
        for draft in self.drafts.values():
            if (partial := draft.cut()) and draft.branch not in whole:
                events.append(partial)

    def drop_replies(self, is_chosen: Callable[[str], bool]) -> None:
        """Stop expecting the replies of some branches, and queue what has come of them."""
        self.awaiting_reply -= {branch for branch in self.awaiting_reply if is_chosen(branch)}
        for branch in list(filter(is_chosen, self.drafts)):
            if partial := self.drafts[branch].cut():
                self.add(partial)
            else:
                del self.drafts[branch]

    # Writing.

    @property
    def idle(self) -> bool:
        """Whether all that was queued is stored, or was set aside after a failure."""
        return self._queued is None and not self.writing

    @property
    def commits_when_idle(self) -> int:
        """What `commits` will be once all that is now queued has been stored."""
        return self.commits + self.writing + (self._queued is not None)

    @enable_ki_protection
    async def flush(self) -> None:
        """Store what is queued. If another task is writing, leave it to that task, and return.

        No cancel interrupts this. It is not a checkpoint either, because a write to the memory
        store does not yield to Trio.
        """
        if self.writing:
            return
        while (batch := self._queued) is not None:
            self._queued, self.writing = None, True
            batch.ends_waits = self.ends_waits and batch.last_write is None
            batch.requests, self._requests = self._requests, 0
            batch.usage_elsewhere, self._usage_elsewhere = self._usage_elsewhere, None
            batch.ended_calls = on_aborted = self._on_child_aborted
            self._on_child_aborted = {}
            if self.failure is not None or not await self._write(batch, on_aborted):
                self._unstored.append(batch)
            self.writing = False
            if self.failure is not None and self.on_failure is not None:
                self.on_failure(self.failure)
            self.wake()

    async def stored(self) -> None:
        """Flush, and wait until the journal is idle, whichever task does the writing."""
        await self.flush()
        while not self.idle:
            await self.changed()

    @enable_ki_protection
    async def committed(self) -> bool:
        """Have the next batch stored, and return whether it was. No cancel interrupts this."""
        # This makes an empty batch if nothing is queued, so that there is a write.
        self.batch  # noqa: B018
        commits = self.commits_when_idle
        await self.flush()
        if self.commits < commits:
            # Another task is writing, and goes on to this batch. The store's timeout bounds both
            # writes, and so this shield.
            with trio.CancelScope(shield=True):
                while self.commits < commits and self.failure is None:
                    await self.changed()
        return self.commits >= commits

    async def _write(self, batch: Batch, on_aborted: dict[str, Callable[[RunRow], None]]) -> bool:
        """Store one batch, and return whether that has worked."""
        batch.look_at_shared_keys(self.history)
        run_id, owner = self.row.id, self.lease.owner
        began = time.perf_counter() if self.on_commit else 0.0
        try:
            done = await self.keeper.write(lambda tx: append(tx, run_id, owner, batch))
        except Exception as error:
            self.failure = error
            return False
        self.commits += 1
        if self.on_commit is not None:
            self.on_commit(time.perf_counter() - began)
        receipts = [call.receipt for call in done.calls]
        self.absorb(done.row, receipts, done.events, done.turn, done.effects)
        for child in done.aborted_children:
            on_aborted[child.parent_call_id or ""](child)
        return True

    def let_go(self, root_id: str) -> None:
        """Drop the lease. If the store has failed, keep it until the unstored batches are in."""
        if self.parent is not None:
            self.parent.nested.pop(self.claim, None)
        drop = functools.partial(self.keeper.drop, self.lease)
        if isinstance(self.failure, StoreError):
            kept = KeptRun(self.row, self.history, self._unstored or [Batch()], drop)
            self.keeper.kept.keep(root_id, kept)
        else:
            drop()

    def absorb(
        self,
        row: RunRow,
        receipts: Iterable[Receipt],
        events: list[Event],
        turn: TurnGrant | BlockingRun | None = None,
        effects: Iterable[EffectRow] = (),
    ) -> None:
        """Take in what has been stored, and show it to the readers."""
        has_waits = self.row.questions or row.questions
        self.row = row
        if self.parent is not None:
            self._pass_usage_up()
        if has_waits or row.effects_in_tree:
            self._absorbed_at = trio.current_time()
        for effect in effects:
            self.effects[effect.key] = effect
        for receipt in receipts:
            self.receipts[receipt.call_id] = receipt
        if isinstance(turn, TurnGrant):
            self.history = History(turn.own_events)  # These include `events`.
            self._ahead_of_past = list(turn.own_events) if turn.may_have_past else None
        elif turn is not None:
            self.blocked_by = turn
        elif self._ahead_of_past is not None:
            self._ahead_of_past += events
        self.events += events
        for event in events:
            if isinstance(event, ModelMessage):
                if draft := self.drafts.pop(event.branch, None):
                    draft.wake = None
                if not event.interrupted:
                    self.awaiting_reply.discard(event.branch)
            elif isinstance(event, _OUTCOMES):
                if turn is None and (event.state_delta or event.removed_keys):
                    self._check_for_lost_writes(event)
            elif isinstance(event, _OTHER_REPLIES):
                self.awaiting_reply.discard(event.branch)
            if turn is None:
                self.history.add(event)
        if has_waits and self.on_waits is not None:
            self.on_waits()
        self.wake_readers()

    def _check_for_lost_writes(self, outcome: ToolResult | ToolReport) -> None:
        # The calls of a guest have no conversation, and share their state as they go.
        if (conversation := self.history.conversations.get(outcome.branch)) is not None:
            check_outcome(conversation, outcome)

    def _pass_usage_up(self) -> None:
        """Tell the runs above what this one has used.

        At its claim, also tell them what the runs under it had used before.
        """
        used = {self.row.id: self.row.usage} | ({} if self.commits else self.nested_usage)
        below = self
        while (above := below.parent) is not None:
            above.nested_usage |= used
            above.nested_commits += 1
            if above.keeper.store is not below.keeper.store:
                above._usage_elsewhere = (above._usage_elsewhere or {}) | used
            below = above

    async def take_in_past(self) -> None:
        """Put the session's earlier runs in the history, if the run has just got its turn.

        One read is enough, because they cannot change unless this run is rolled back first.
        """
        if self._ahead_of_past is None:
            return
        row = self.row
        try:
            past = await self.keeper.read(lambda tx: read_past_before(tx, row))
        except StoreError as error:
            self.met_outage(error)
            return
        history = past.fold()
        self._checkpoint = to_checkpoint(history, [*past.kept, *past.events])
        for event in self._ahead_of_past:
            history.add(event)
        self.history, self._ahead_of_past = history, None

    def met_outage(self, error: StoreError) -> None:
        """Treat a failed read like a failed write, so that an outage does not fail the run."""
        if error._is_refusal:
            raise error  # The run fails, because the next worker would fare no better.
        self.failure = self.failure or error
        if self.on_failure is not None:
            self.on_failure(self.failure)

    async def catch_up(self) -> None:
        """Take in an Abort that someone else has stored since the run came to rest."""
        seen = self.row
        if found := await self.keeper.read(lambda tx: abort_since(tx, seen)):
            row, receipts, events, effects = found
            # Another task may have caught up during the read, and taken in the first events.
            if row.last_seq >= self.row.last_seq:
                self.absorb(
                    row, receipts, events[self.row.last_seq - seen.last_seq :], None, effects
                )

    # Waiting.

    def changed(self) -> Awaitable[None]:
        """Wait for the next commit, update or end of some work. The caller then looks again."""
        return self._waiters.park()

    def wake(self) -> None:
        """End every wait in `changed`."""
        if self._waiters:
            self._waiters.unpark_all()

    def wake_readers(self) -> None:
        if self.readers:
            self.readers.unpark_all()
        if (relay := self.keeper.relay).waiting:
            journal: Journal | None = self
            while journal is not None:
                relay.wake(journal.run_id)
                journal = journal.parent

    def show(self, update: ToolUpdate, size: int) -> None:
        """Give readers a tool's update, which is never stored. It is safe in any thread."""
        with _first_update_lock:
            self.updates = self.updates or Latest(*UPDATES_FOR_READERS)
        self.updates.add(ShownUpdate(update, self.row.last_seq, len(self.events)), size)
        call_on_trio(self._token, self._wake_all)

    def _wake_all(self) -> None:
        self.wake_readers()
        self.wake()
