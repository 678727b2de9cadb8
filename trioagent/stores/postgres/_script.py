"""This module turns the rehearsals of a batch into statements that need no answer in between.

The statements check all that the jobs have read, and write what they have written. A check that
fails marks the transaction as stale and lets it go on, so one trip shows every job that has to run
again. The last statement fails if there is such a mark.

The rows of a table go in one statement, however many jobs wrote them. The exception is a question
about that table: the rows that were put before it was asked are written before it is checked.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from ..sql._schema import FORMAT_VERSION
from ._cache import Cache, RunColumns, Scope, as_arrays, digest, digest_in_sql
from ._connection import Answer, Connection, Frequent
from ._rehearsal import Asked, Put, Rehearsal

# Jobs are told an estimate of the time. It may be this many seconds ahead of the server, or behind.
_CLOCK_AHEAD, _CLOCK_BEHIND = 0.25, 2.0

_MARK_STALE = "set_config('trioagent.stale', 'yes', true)"

_CHECK_STORE = Frequent(f"""
    SELECT {_MARK_STALE}
    WHERE array(SELECT version FROM store_format) <> ARRAY[{FORMAT_VERSION}]
        OR date_part('epoch', now()) - ? NOT BETWEEN -{_CLOCK_AHEAD} AND {_CLOCK_BEHIND}""")

_CHECK_RUNS = Frequent(f"""
    SELECT id, {_MARK_STALE} FROM unnest(?, ?) seen (id, version)
    WHERE version IS DISTINCT FROM (SELECT {digest_in_sql("data")} FROM runs WHERE id = seen.id)""")

_SCOPE_TEXT = """coalesce(
    string_agg(name || chr(10) || data, chr(10) ORDER BY name COLLATE "C"), '')"""
_CHECK_SCOPES = Frequent(f"""
    SELECT app, user_id, {_MARK_STALE} FROM unnest(?, ?, ?) seen (app, user_id, version)
    WHERE version <> (
        SELECT {digest_in_sql(_SCOPE_TEXT)} FROM shared_state
        WHERE app = seen.app AND user_id = seen.user_id)""")

# This checks and writes at once. An UPDATE would count as a read of whole pages of the index, and
# so would conflict with the runs of other replicas. A row that is new has no `xmax`.
_PUT_RUNS = Frequent(f"""
    WITH seen AS (SELECT * FROM unnest(?, ?) seen (id, version)), put AS (
        INSERT INTO runs ({", ".join(RunColumns._fields)})
        SELECT * FROM unnest(?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
        SET status = excluded.status, reason = excluded.reason, data = excluded.data
        WHERE {digest_in_sql("runs.data")} IN (SELECT version FROM seen)
        RETURNING id, xmax = 0)
    SELECT id, {_MARK_STALE} FROM (SELECT id, version IS NULL FROM seen EXCEPT TABLE put) stale""")

_PUT = {
    "events": Frequent("""
        INSERT INTO events (run_id, seq, data)
        SELECT run_id, seq::integer, data FROM unnest(?, ?, ?) put (run_id, seq, data)"""),
    "calls": Frequent("""
        INSERT INTO calls (run_id, call_id, tool, status, attempts, phase, author, branch)
        SELECT run_id, call_id, tool, status, attempts::integer, phase, author, branch
        FROM unnest(?, ?, ?, ?, ?, ?, ?, ?)
            put (run_id, call_id, tool, status, attempts, phase, author, branch)
        ON CONFLICT (run_id, call_id) DO UPDATE
        SET status = excluded.status, attempts = excluded.attempts, phase = excluded.phase"""),
    "shared_state": Frequent("""
        INSERT INTO shared_state (app, user_id, name, data)
        SELECT * FROM unnest(?, ?, ?, ?) put (app, user_id, name, data) ORDER BY app, user_id, name
        ON CONFLICT (app, user_id, name) DO UPDATE SET data = excluded.data"""),
}
# It is a statement of its own, because it is costly to plan, and effects never need it.
_DELETE_SHARED = """
    DELETE FROM shared_state WHERE (app, user_id, name) IN (SELECT * FROM unnest(?, ?, ?))"""

# SQL has no statement that raises, so a cast does. Its text is what the server's log will show.
_NUMBER_COMMIT = Frequent("""
    WITH numbered AS (
        INSERT INTO holders VALUES (?, ?, now()) ON CONFLICT (id) DO UPDATE
        SET commit_number = excluded.commit_number, seen_at = excluded.seen_at
        WHERE holders.commit_number < excluded.commit_number RETURNING id)
    SELECT CAST(
        CASE WHEN current_setting('trioagent.stale', true) = 'yes' OR count(*) = 0
        THEN 'harmless: trioagent read rows that have changed since, and will try again' END
        AS integer),
        -- The commit takes a lock for NOTIFY, and may wait for the disk.
        set_config('lock_timeout', '0', true)
    FROM numbered""")


class Script:
    """The checks and the writes of some rehearsals, which ran on `cache` in this order."""

    def __init__(self, db: Connection, cache: Cache, rehearsals: Sequence[Rehearsal]) -> None:
        self._db, self._cache = db, cache
        self._run_checks: list[Answer] = []
        self._scope_check: Answer | None = None
        self._question_checks: list[tuple[Rehearsal, Answer]] = []
        # The texts of the runs that the script has written so far.
        self._written: dict[str, str] = {}
        # Runs go first, so that a fenced owner fails its check before it repeats an event's number.
        self._unwritten: dict[str, dict[Hashable, Any]] = {name: {} for name in ("runs", *_PUT)}

        self._check_cache(rehearsals)
        for rehearsal in rehearsals:
            for step in rehearsal.steps:
                if isinstance(step, Put):
                    self._unwritten[step.table][step.key] = step.row
                else:
                    self._question_checks.append((rehearsal, self._check_reply(step)))
        for table in self._unwritten:
            self._write(table)

    def stale_runs(self) -> set[str]:
        return {run_id for check in self._run_checks for run_id, _ in check.rows or ()}

    def stale_scopes(self) -> set[Scope]:
        rows = self._scope_check.rows if self._scope_check else None
        return {(app, user) for app, user, _ in rows or ()}

    def misinformed(self) -> set[Rehearsal]:
        """Return the rehearsals that went on a reply which the database would no longer give."""
        return {rehearsal for rehearsal, check in self._question_checks if check.rows}

    def _check_cache(self, rehearsals: Sequence[Rehearsal]) -> None:
        only_read = {run_id for each in rehearsals for run_id in each.touched.runs} - {
            step.key
            for each in rehearsals
            for step in each.steps
            if isinstance(step, Put) and step.table == "runs"
        }
        if only_read:
            self._run_checks.append(self._db.execute(_CHECK_RUNS, self._versions(list(only_read))))
        if scopes := {scope for each in rehearsals for scope in each.touched.scopes}:
            seen = ((*scope, _version_of(self._cache.scopes[scope])) for scope in scopes)
            self._scope_check = self._db.execute(_CHECK_SCOPES, as_arrays(seen))

    def _check_reply(self, asked: Asked) -> Answer:
        sql, *values = asked.question
        for table in self._unwritten:
            if table in sql:
                self._write(table)
        versions = f"array(SELECT {digest_in_sql('reply::text')} FROM ({sql}) reply)"
        return self._db.execute(
            f"SELECT {_MARK_STALE} WHERE {versions} <> ?", (*values, asked.reply.versions)
        )

    def _write(self, table: str) -> None:
        rows, self._unwritten[table] = list(self._unwritten[table].values()), {}
        if table == "shared_state" and (gone := [row[:3] for row in rows if row[3] is None]):
            self._db.execute(_DELETE_SHARED, as_arrays(gone))
            rows = [row for row in rows if row[3] is not None]
        if rows and table == "runs":
            values = *self._versions([row.id for row in rows]), *as_arrays(rows)
            self._run_checks.append(self._db.execute(_PUT_RUNS, values))
            self._written.update((row.id, row.data) for row in rows)
        elif rows:
            self._db.execute(_PUT[table], as_arrays(rows))

    def _versions(self, run_ids: list[str]) -> tuple[list[str], list[str | None]]:
        def version(run_id: str) -> str | None:
            if run_id in self._written:
                return digest(self._written[run_id])
            return self._cache.runs[run_id].version if run_id in self._cache.runs else None

        return run_ids, list(map(version, run_ids))


def check_store(db: Connection, now: float) -> Answer:
    """Queue a check of the format and of the estimate `now`. A failed check returns a row."""
    return db.execute(_CHECK_STORE, (now,))


def commit(db: Connection, holder: str, number: int) -> Answer:
    """Queue the commit. It fails if a check has, or if the holder has used a later number."""
    db.execute(_NUMBER_COMMIT, (holder, number))
    return db.execute("COMMIT")


def _version_of(scope: dict[str, str]) -> str:
    return digest("\n".join(f"{name}\n{scope[name]}" for name in sorted(scope)))
