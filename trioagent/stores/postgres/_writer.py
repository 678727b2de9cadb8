"""This module has the thread that writes to PostgreSQL.

A job can be run in three ways, and moves on to the next when one does not work for it.

1. **Rehearsed.** It runs on the cache, and one round trip then begins a transaction, checks what it
   read, writes and commits. The cache keeps the runs that are owned here. Whatever else a job reads
   is fetched first, at the end of the trip that commits the others.
2. **Locked.** If a row has changed, one trip begins the transaction, locks what the job is going to
   write, and fetches afresh. The job is rehearsed on that, and a second trip commits. The writer
   learns of the change from the listener, or else from a check that fails.
3. **Direct.** A job that a rehearsal cannot stand in for, such as one that searches among its own
   writes, runs on the connection in such a transaction, and each of its reads is a trip.

All transactions are serialisable, which also holds beside older releases. One that conflicts is
tried again. Only if that happens time after time does it take the store to itself, so that nobody
starves.

A write is applied exactly once. Each commit stores its number in the table `holders`. When the
answer to a commit is lost, the writer looks that number up, and in the same statement bars it from
being used, because the commit may still be on its way.
"""

import contextlib
import enum
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from ...records._errors import StoreError
from .._store import CommitNotice
from ..sql import _statements as statements
from ..sql._requests import RequestQueue, TransactionRequest
from ..sql._transaction import Rows, escape
from ._begin import begin_read, begin_write
from ._cache import Cache, Question, Reply, Scope, as_arrays, ask, fetch
from ._connection import (
    CONFLICTS,
    DUPLICATE,
    LOCKED,
    SLOWEST_BYTES_PER_SECOND,
    Answer,
    Connection,
    Fault,
)
from ._notices import announce
from ._rehearsal import Found, Put, Rehearsal
from ._schema import explain
from ._script import Script, check_store, commit
from ._worker import Worker, WorkerSettings, holder_is_alive, is_transient

_MAX_REHEARSED = 500
# Each direct job is a subtransaction, and PostgreSQL slows down for everyone beyond 64 of those.
_MAX_LOCKED = 60
# A job that needs more fetches goes direct, because it repeats all its work after each fetch.
_MAX_FETCHES = 8
_MAX_CONFLICTS = 8

_LOCK_RUNS = "SELECT count(*) FROM (SELECT FROM runs WHERE id = ANY(?) ORDER BY id FOR UPDATE) _"
_LOCK_KEYS = """
    SELECT count(*) FROM (
        SELECT FROM shared_state WHERE (app, user_id, name) IN (SELECT * FROM unnest(?, ?, ?))
        ORDER BY app, user_id, name FOR UPDATE) _"""
# Commits have odd numbers, so the even one that follows can stand for "was not committed".
_SETTLE = """
    INSERT INTO trioagent.holders VALUES (?, ? + 1, now()) ON CONFLICT (id) DO UPDATE
    SET commit_number = CASE holders.commit_number WHEN excluded.commit_number - 1
        THEN holders.commit_number ELSE excluded.commit_number END
    RETURNING commit_number"""


class _Way(enum.IntEnum):
    REHEARSED = 1
    LOCKED = 2
    DIRECT = 3


@attrs.define(eq=False)
class _Write:
    """A request, and what the writer has learnt about it so far."""

    request: TransactionRequest
    way: _Way = _Way.REHEARSED
    # The job's latest rehearsal.
    rehearsal: Rehearsal = attrs.Factory(lambda: Rehearsal(Cache(), {}, guess_new=False))
    replies: dict[Question, Reply] = attrs.Factory(dict)
    recent_holders: frozenset[str] = frozenset()
    fetches: int = 0
    # Whether it gets a transaction to itself, because it may make a shared one fail or wait.
    is_suspect: bool = False
    is_reported: bool = False


class _Commit(NamedTuple):
    """A commit that has been queued, and the cache as it will leave it."""

    number: int
    writes: list[_Write]
    cache: Cache
    answer: Answer


class _Direct:
    """The connection as a direct job sees it. Runs that were fetched cost no further trip."""

    def __init__(self, db: Connection, fetched: Cache) -> None:
        self._db, self._runs = db, fetched.runs

    def execute(self, sql: str, values: Sequence[Any], /) -> Rows:
        if sql == statements.SELECT_RUN and (run := self._runs.get(values[0])):
            return Found([(run.columns.data,)] if run.columns else [])
        if sql == statements.PUT_RUN:
            self._runs.pop(values[0], None)
        elif sql == statements.UPDATE_RUN:
            self._runs.pop(values[1], None)
        elif "runs" in sql and not sql.lstrip().startswith("SELECT"):
            self._runs.clear()
        return self._db.execute(sql, values)

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        for values in rows:
            self.execute(sql, values)


class Writer(Worker):
    """The thread that writes. The writes that are ready together share a commit."""

    def __init__(self, settings: WorkerSettings, queue: RequestQueue) -> None:
        super().__init__(settings, queue)
        self._numbers = itertools.count(1, 2)
        self._cache = Cache()
        # For each run that is owned here, the claim that its last committed row has named.
        self._owners: dict[str, str] = {}
        # The cached runs that others are said to have changed. The listener's thread adds to it.
        self._outdated: set[str] = set()
        # What the transaction under way has queued. A commit stays here while it is in doubt.
        self._script: Script | None = None
        self._store_check: Answer | None = None
        self._commit: _Commit | None = None

    def hear(self, notice: CommitNotice) -> None:
        """Take note, in any thread, of another replica's commit. That saves a trip that fails."""
        run_ids = map(escape, notice.run_ids or ())
        self._outdated.update([run_id for run_id in run_ids if run_id in self._cache.runs])

    def serve(self) -> None:
        try:
            for batch in self._queue.batches():
                self._serve(list(map(_Write, batch)))
                self._go_idle()
            self._sign_off()
        finally:
            self._disconnect()

    def _serve(self, waiting: list[_Write]) -> None:
        """Go on until these writes, and those that join them, have outcomes."""
        while waiting:
            try:
                db = self._connection()
                db.check()  # A commit on a dead connection would be in doubt for no reason.
                self._settle_doubt(db)
                for group in _groups(waiting):
                    self._attempt(db, group)
                self._backoff.reset()
            except (Fault, StoreError) as error:
                self._disconnect()
                self._outwait(error, [write for write in waiting if not write.is_reported])
            waiting += map(_Write, self._queue.newcomers())
            in_doubt = self._commit.writes if self._commit else ()
            waiting = [write for write in waiting if _is_wanted(write) or write in in_doubt]
            self._trim_cache(waiting)

    def _attempt(self, db: Connection, group: list[_Write]) -> None:
        """Commit a group's writes, or move each on to its next way.

        No write joins the group meanwhile, so its conflicts come to an end.
        """
        conflicts, alone = 0, False
        is_rehearsed = all(write.way == _Way.REHEARSED for write in group)
        while group:
            self._script = self._store_check = None
            try:
                (self._send_rehearsed if is_rehearsed else self._send_locked)(db, group, alone)
                return
            except Fault as fault:
                if db.is_broken:
                    raise
                db.roll_back()
                # A write that nobody wants any more may still be the one that is to blame.
                was_stale = self._demote_stale(group)
                sent, group = group, _wanted(group, rehearsed=is_rehearsed)
                if was_stale:
                    continue
                if alone or not _is_conflict(fault, group):
                    if fault.is_transient:
                        raise
                    self._refuse(sent, fault)
                    return
                # A wait for a row is no conflict, because locking all others out would not end it.
                is_blocked = fault.code == LOCKED
                conflicts += not is_blocked
                is_late = any(time.monotonic() >= write.request.deadline for write in group)
                if len(group) > 1 and (is_blocked or (conflicts > 1 and is_rehearsed)):
                    # One write may be to blame. And PostgreSQL notes a search by the pages of an
                    # index, so two large groups can conflict though they share no row. The other
                    # half goes next.
                    group, conflicts = group[: len(group) // 2], min(conflicts, 1)
                elif is_blocked and not is_late:
                    # Its row may stay locked for long, so the other writes get turns in between.
                    for write in group:
                        write.is_suspect = True
                    return
                alone = is_late or conflicts >= _MAX_CONFLICTS

    # The three ways.

    def _send_rehearsed(self, db: Connection, group: list[_Write], alone: bool) -> None:
        """Commit the writes that the cache suffices for, and fetch for the others, in one trip."""
        while True:
            group = self._without_outdated(group)
            now, after = self._clock.estimate(), self._cache.copy()
            ready = [write for write in group if self._rehearse(write, after, now)]
            if self._without_outdated(group) == group:
                break
        begun = []
        if ready:
            idle_timeout = self._settings.idle_writer_timeout
            begun.append(
                begin_write(db, self._url, self._clock, idle_timeout=idle_timeout, alone=alone)
            )
            self._store_check = check_store(db, now)
            self._script = Script(db, self._cache, [write.rehearsal for write in ready])
            self._queue_commit(db, ready, after)
        for write in group:
            if not write.rehearsal.is_understood or (
                not write.rehearsal.is_complete and write.fetches >= _MAX_FETCHES
            ):
                write.way = _Way.DIRECT
        lacking = [w for w in group if w.way == _Way.REHEARSED and not w.rehearsal.is_complete]
        if lacking:
            begun.append(begin_read(db, self._url, self._clock))
            take_in = self._queue_fetch(db, lacking, after, afresh=False)
            db.execute("COMMIT")
        try:
            self._send(db)
        finally:
            for each in begun:
                if each.first.rows is not None:
                    each.now()
        if lacking:
            take_in()
            for write in lacking:
                write.recent_holders = begun[-1].recent_holders()

    def _send_locked(self, db: Connection, group: list[_Write], alone: bool) -> None:
        """Commit a group in a transaction that stays open while its jobs run."""
        # The server counts us as idle while a long answer is still on its way here.
        size = sum(len(str(reply.rows)) for write in group for reply in write.replies.values())
        idle_timeout = self._settings.idle_writer_timeout + size / SLOWEST_BYTES_PER_SECOND
        begun = begin_write(db, self._url, self._clock, idle_timeout=idle_timeout, alone=alone)
        _lock_rows(db, group)
        self._outdated -= _touched(group)[0]
        take_in = self._queue_fetch(db, group, self._cache, afresh=True)
        now = begun.now()
        take_in()

        # Only what has just been fetched is known to be true in this transaction.
        after, fresh = self._cache.copy(), self._cache.part(*_touched(group))
        ready = [w for w in group if w.way < _Way.DIRECT and self._rehearse(w, fresh, now)]
        self._script = Script(db, self._cache, [write.rehearsal for write in ready])
        after.update(fresh)

        direct, rest = _Direct(db, fresh), [write for write in group if write not in ready]
        recent = frozenset().union(*(write.recent_holders for write in rest))
        is_alive = functools.cache(functools.partial(holder_is_alive, db, recent))
        for write in rest:
            self._run(write.request, direct, lambda: now, is_alive, savepoint=True)
            after.forget(*_touched([write]))
            after.forget((escape(row.id) for row in write.request.written), ())
        self._queue_commit(db, ready + rest, after)
        self._send(db)

    def _rehearse(self, write: _Write, cache: Cache, now: float) -> bool:
        """Run a job on `cache`. If that can be committed, add its writes and return True."""
        guess_new = write.way == _Way.REHEARSED and write.fetches > 0
        write.rehearsal = rehearsal = Rehearsal(cache, write.replies, guess_new=guess_new)
        is_alive = functools.partial(holder_is_alive, rehearsal, write.recent_holders)
        self._run(write.request, rehearsal, lambda: now, is_alive)
        if not rehearsal.is_complete:
            return False
        if write.request.error is not None:
            rehearsal.discard_writes()
        elif rehearsal.is_understood:
            cache.update(rehearsal.touched)
        return rehearsal.is_understood

    def _queue_fetch(
        self, db: Connection, writes: list[_Write], known: Cache, *, afresh: bool
    ) -> Callable[[], None]:
        """Queue a fetch of what the jobs have read, and return a function that takes it in."""
        run_ids, scopes = _touched(writes)
        wanted = [(w, q) for w in writes if w.way < _Way.DIRECT for q in w.rehearsal.questions]
        if not afresh:
            run_ids, scopes = run_ids - known.runs.keys(), scopes - known.scopes.keys()
            wanted = [(write, each) for write, each in wanted if each not in write.replies]
        fetched = fetch(db, known, run_ids, scopes)
        replies = {question: ask(db, question) for question in {each for _, each in wanted}}

        def take_in() -> None:
            self._cache.update(fetched())
            for write in writes:
                write.fetches += 1
            for write, question in wanted:
                write.replies[question] = replies[question]()

        return take_in

    # Commits.

    def _queue_commit(self, db: Connection, writes: list[_Write], cache: Cache) -> None:
        holder, number = self._settings.holder.id, next(self._numbers)
        announce(db, holder, [row for write in writes for row in write.request.written])
        self._commit = _Commit(number, writes, cache, commit(db, holder, number))

    def _send(self, db: Connection) -> None:
        """Make the trip, and report its commit even if something after that has failed."""
        try:
            db.send()
        finally:
            if self._commit is not None and self._commit.answer.rows is not None:
                self._report_commit(self._commit)
            elif not db.is_broken:  # The server has refused it, so there is no doubt.
                self._commit = None

    def _report_commit(self, done: _Commit) -> None:
        self._commit, self._cache = None, done.cache
        for write in done.writes:
            for row in write.request.written:
                self._owners[escape(row.id)] = row.owner or ""
        self._report(done.writes)

    def _settle_doubt(self, db: Connection) -> None:
        """Find out whether a commit whose answer was lost has taken effect, and report it if so."""
        if (doubt := self._commit) is None:
            return
        wait_ms = round(self._settings.idle_writer_timeout * 1500)
        db.begin("READ COMMITTED")
        db.execute(f"SET LOCAL lock_timeout = {wait_ms}")
        # If the transaction in doubt has stored its number, this waits until it has ended.
        stored = db.execute(_SETTLE, (self._settings.holder.id, doubt.number))
        db.execute("COMMIT").fetchall()
        self._commit = None
        if stored.rows == [(doubt.number,)]:
            self._report_commit(doubt)

    def _report(self, writes: list[_Write]) -> None:
        for write in writes:
            write.is_reported = True
        self._queue.report([write.request for write in writes])

    def _trim_cache(self, waiting: list[_Write]) -> None:
        """Keep only the runs that are owned here, and what the waiting writes have read."""
        claims = self._settings.holder.claims
        self._owners = {run_id: claim for run_id, claim in self._owners.items() if claim in claims}
        run_ids, scopes = _touched(waiting)
        self._cache.keep_only(run_ids.union(self._owners), scopes)
        self._outdated.intersection_update(self._cache.runs)

    def _sign_off(self) -> None:
        """Tell others that our claims are void, and forget the holders that died long ago."""
        if self._db is not None:
            with contextlib.suppress(Fault):
                self._db.begin("READ COMMITTED")
                self._db.execute(
                    "DELETE FROM trioagent.holders"
                    " WHERE id = ? OR seen_at < now() - interval '30 days'",
                    (self._settings.holder.id,),
                )
                self._db.execute("COMMIT").fetchall()

    # Failures.

    def _without_outdated(self, group: list[_Write]) -> list[_Write]:
        """Move the writes that have read an outdated run to the next way. Return the others."""
        outdated = self._outdated.copy()
        for write in group:
            if not write.rehearsal.touched.runs.keys().isdisjoint(outdated):
                write.way = max(write.way, _Way.LOCKED)
        return [write for write in group if write.way == _Way.REHEARSED]

    def _demote_stale(self, group: list[_Write]) -> bool:
        """Move the writes whose checks have failed on to their next way. Return whether any did."""
        if (script := self._script) is None:
            return False
        run_ids, scopes = script.stale_runs(), script.stale_scopes()
        misinformed = script.misinformed()
        is_clock_off = self._store_check is not None and bool(self._store_check.rows)
        was_stale = False
        for write in group:
            touched = write.rehearsal.touched
            if is_clock_off or run_ids & touched.runs.keys() or scopes & touched.scopes.keys():
                write.way = _Way(min(write.way + 1, _Way.DIRECT))
            elif write.rehearsal in misinformed:
                write.way = _Way.DIRECT
            else:
                continue
            was_stale = True
        return was_stale

    def _refuse(self, group: list[_Write], fault: Fault) -> None:
        """Fail a write that the server has refused. If there were several, try each by itself."""
        for write in group:
            if len(group) > 1:
                write.is_suspect = True
            elif write.way < _Way.DIRECT and fault.code.startswith("23"):
                write.way = _Way.DIRECT  # It may have relied on a stale row, not yet checked.
            else:
                write.request.fail(explain(self._url, fault))
                self._report([write])

    def _outwait(self, error: Fault | StoreError, waiting: list[_Write]) -> None:
        """Fail the writes that cannot be tried again, and pause before the others are."""
        now = time.monotonic()
        failed = {w for w in waiting if not is_transient(error) or now >= w.request.deadline}
        # The writes of a commit in doubt were stored together or not at all, so they stay together.
        in_doubt = set(self._commit.writes if self._commit else ())
        if in_doubt <= failed:
            self._commit = None
        else:
            failed -= in_doubt
        for write in failed:
            explained = explain(self._url, error)
            if write in in_doubt:
                explained = StoreError(f"{explained}; its last write may have been stored")
            write.request.fail(explained)
        self._report([write for write in waiting if write in failed])
        self._pause([write.request for write in waiting if write not in failed])
        for write in waiting:
            write.recent_holders = frozenset()


def _is_wanted(write: _Write) -> bool:
    return not write.is_reported and not write.request.abandoned


def _wanted(writes: list[_Write], *, rehearsed: bool) -> list[_Write]:
    """Return the writes that still need an outcome: the rehearsed ones, or all the others."""
    return [w for w in writes if _is_wanted(w) and (w.way == _Way.REHEARSED) == rehearsed]


def _is_conflict(fault: Fault, group: list[_Write]) -> bool:
    """Return whether a group's transaction may have failed only because it met another."""
    if fault.code == DUPLICATE:
        # Another replica may have made the same run since the snapshot. A rehearsed write would
        # have failed its check first.
        return all(write.way == _Way.DIRECT for write in group)
    return fault.code.startswith((*CONFLICTS, LOCKED))


def _groups(waiting: list[_Write]) -> Iterator[list[_Write]]:
    """Yield the groups of writes that are to share a transaction next."""
    for write in waiting:
        if write.is_suspect and _is_wanted(write):
            yield [write]
    for is_rehearsed, most in (True, _MAX_REHEARSED), (False, _MAX_LOCKED):
        yield [w for w in _wanted(waiting, rehearsed=is_rehearsed) if not w.is_suspect][:most]


def _touched(writes: list[_Write]) -> tuple[set[str], set[Scope]]:
    """Return the runs and the scopes that these writes touched in their latest rehearsals."""
    touched = [write.rehearsal.touched for write in writes]
    return {i for each in touched for i in each.runs}, {s for each in touched for s in each.scopes}


def _lock_rows(db: Connection, writes: list[_Write]) -> None:
    """Lock the rows that the jobs are likely to write, or a busy owner would always be first."""
    puts = [step for write in writes for step in write.rehearsal.steps if isinstance(step, Put)]
    if run_ids := [put.key for put in puts if put.table == "runs"]:
        db.execute(_LOCK_RUNS, (run_ids,))
    if keys := [put.row[:3] for put in puts if put.table == "shared_state"]:
        db.execute(_LOCK_KEYS, as_arrays(keys))
