"""This module has the writer's copy of some rows of the store, and fetches what it lacks.

The cache is never trusted: each commit checks every entry that it has relied on. The version of an
entry is the digest of its text. No writer has to keep such a version up to date, so older releases
can write to the same tables. A run's calls have no version of their own, because whoever writes
them also changes the run's row.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, TypeAlias

import attrs

from ._connection import Connection

# An app, and one of its users or "" for the app itself. Like all names here, they are escaped.
Scope: TypeAlias = tuple[str, str]
# A read that the cache cannot answer, as its statement followed by its values.
Question: TypeAlias = tuple[Any, ...]


class RunColumns(NamedTuple):
    id: str
    app: str
    user_id: str
    session_id: str
    parent_id: str | None
    parent_call_id: str | None
    status: str
    reason: str | None
    data: str


class CachedRun(NamedTuple):
    """What is stored under a run's id. It has no columns if there is no such run."""

    columns: RunColumns | None
    # The rows of `SELECT_CALLS`, by their ids.
    calls: dict[str, tuple[Any, ...]]

    @property
    def version(self) -> str | None:
        return None if self.columns is None else digest(self.columns.data)


class Reply(NamedTuple):
    """The rows with which a question was answered, and the version of each."""

    rows: list[Any]
    versions: list[str]


@attrs.define
class Cache:
    """Runs by their ids, and the shared keys of scopes. Values are replaced, and never changed."""

    runs: dict[str, CachedRun] = attrs.Factory(dict)
    scopes: dict[Scope, dict[str, str]] = attrs.Factory(dict)

    def update(self, other: "Cache") -> None:
        self.runs.update(other.runs)
        self.scopes.update(other.scopes)

    def copy(self) -> "Cache":
        return Cache(self.runs.copy(), self.scopes.copy())

    def part(self, run_ids: Iterable[str], scopes: Iterable[Scope]) -> "Cache":
        return Cache({i: self.runs[i] for i in run_ids}, {s: self.scopes[s] for s in scopes})

    def forget(self, run_ids: Iterable[str], scopes: Iterable[Scope]) -> None:
        for run_id in run_ids:
            self.runs.pop(run_id, None)
        for scope in scopes:
            self.scopes.pop(scope, None)

    def keep_only(self, run_ids: set[str], scopes: set[Scope]) -> None:
        """Forget all but these, and the scopes to which these runs belong."""
        self.forget(self.runs.keys() - run_ids, ())
        users = {run.columns[1:3] for run in self.runs.values() if run.columns}
        self.forget((), self.scopes.keys() - scopes - users - {(app, "") for app, _ in users})


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def digest_in_sql(expression: str) -> str:
    return f"encode(sha256(convert_to({expression}, 'UTF8')), 'hex')"


# The LIMIT makes the server look up each run by its id. A join might read the whole index.
_FETCH_RUNS = f"""
    SELECT wanted.id, (
        SELECT json_agg(
            json_build_array(call_id, tool, status, attempts, phase, author, branch)
            ORDER BY position)
        FROM calls WHERE run_id = wanted.id), run.*
    FROM unnest(?, ?) wanted (id, version) LEFT JOIN LATERAL (
        SELECT {", ".join(RunColumns._fields)} FROM runs WHERE id = wanted.id LIMIT 1) run ON true
    WHERE (wanted.version = {digest_in_sql("data")}) IS NOT TRUE"""

_FETCH_SCOPES = """
    SELECT app, user_id, (
        SELECT json_object_agg(name, data) FROM shared_state
        WHERE app = wanted.app AND user_id = wanted.user_id)
    FROM unnest(?, ?) wanted (app, user_id)"""


def fetch(
    db: Connection, known: Cache, run_ids: Collection[str], scopes: Collection[Scope]
) -> Callable[[], Cache]:
    """Queue a fetch, and return a function that gives its result. It skips unchanged runs."""
    versions = [known.runs[each].version if each in known.runs else None for each in run_ids]
    runs = db.execute(_FETCH_RUNS, (list(run_ids), versions)) if run_ids else None
    keys = db.execute(_FETCH_SCOPES, as_arrays(scopes)) if scopes else None

    def result() -> Cache:
        found = Cache()
        for run_id, calls, *columns in runs.fetchall() if runs else ():
            found.runs[run_id] = CachedRun(
                None if columns[0] is None else RunColumns(*columns),
                {call[0]: tuple(call) for call in json.loads(calls or "[]")},
            )
        for app, user, texts in keys.fetchall() if keys else ():
            found.scopes[app, user] = json.loads(texts or "{}")
        return found

    return result


def ask(db: Connection, question: Question) -> Callable[[], Reply]:
    """Queue a question, and return a function that gives its reply."""
    sql, *values = question
    answer = db.execute(f"SELECT {digest_in_sql('reply::text')}, * FROM ({sql}) reply", values)
    return lambda: Reply(
        [row[1:] for row in answer.fetchall()], [row[0] for row in answer.fetchall()]
    )


def as_arrays(rows: Iterable[Iterable[Any]]) -> list[list[Any]]:
    """Return the columns of some rows, as values for `unnest`."""
    return list(map(list, zip(*rows, strict=True)))
