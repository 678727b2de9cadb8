"""This module runs a job on the writer's cache in the place of the database.

The job is the same function that any store runs. A rehearsal notes what it has read and what it
would write. A read that the cache cannot answer finds nothing, and the job goes on, so that one
rehearsal shows as much as possible of what has to be fetched for the next.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..sql import _statements as statements
from ._cache import Cache, CachedRun, Question, Reply, RunColumns, Scope

_NO_RUN = CachedRun(None, {})


class Put(NamedTuple):
    """A row to be written. It replaces an earlier one with the same table and key."""

    table: str
    key: Hashable
    row: tuple[Any, ...]


class Asked(NamedTuple):
    """A question, and the reply on which the job went on."""

    question: Question
    reply: Reply


class Found(NamedTuple):
    rows: list[Any]

    def fetchall(self) -> list[Any]:
        return self.rows


class Rehearsal:
    """A `Database` for one run of one job. It leaves `cache` as it is.

    With `guess_new`, a run that is put without having been read is assumed to be new. Otherwise a
    job that makes up a random id would ask for another row at each rehearsal, and never complete.
    """

    def __init__(self, cache: Cache, replies: Mapping[Question, Reply], *, guess_new: bool) -> None:
        self._cache, self._replies, self._guess_new = cache, replies, guess_new
        # What the job has touched, as it has left it.
        self.touched = Cache()
        self.steps: list[Put | Asked] = []
        self.questions: set[Question] = set()
        # Whether all of its reads were answered, and whether all of its writes are understood.
        self.is_complete = self.is_understood = True

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        for values in rows:
            self.execute(sql, values)

    def execute(self, sql: str, values: Sequence[Any], /) -> Found:
        match sql:
            case statements.SELECT_RUN:
                columns = self._run(values[0]).columns
                return Found([(columns.data,)] if columns else [])
            case statements.SELECT_CALLS:
                return Found(list(self._run(values[0]).calls.values()))
            case statements.SELECT_SHARED:
                _, app, user = values
                return Found([*self._scope((app, "")).items(), *self._scope((app, user)).items()])
            case statements.UPDATE_RUN:
                if columns := self._run(values[1]).columns:
                    self._put_run(columns._replace(data=values[0]))
            case statements.PUT_RUN:
                if self._guess_new and values[0] not in self._cache.runs:
                    self.touched.runs.setdefault(values[0], _NO_RUN)
                first = self._run(values[0]).columns or values
                self._put_run(RunColumns._make((*first[:6], *values[6:])))
            case statements.ADD_EVENT:
                self.steps.append(Put("events", object(), tuple(values)))
            case statements.PUT_CALL:
                self._put_call(*values)
            case statements.PUT_SHARED | statements.DELETE_SHARED:
                self._put_shared(*values)
            case statements.PUT_EFFECT:  # Effects are not cached: a read of them is a question.
                self.steps.append(Put("shared_state", ("", *values[:2]), ("", *values)))
            case _ if sql.lstrip().startswith(("SELECT", "WITH")):
                return self._ask((sql, *values))
            case _:
                self.is_understood = False
        return Found([])

    def discard_writes(self) -> None:
        """Undo a job that has raised. Its reads still have to be checked."""
        asked: list[Put | Asked] = [step for step in self.steps if isinstance(step, Asked)]
        # A question that followed a write can only be checked after that write.
        self.is_understood &= self.steps[: len(asked)] == asked
        self.steps = asked

    def _run(self, run_id: str) -> CachedRun:
        if run_id not in self.touched.runs:
            self.is_complete &= run_id in self._cache.runs
            self.touched.runs[run_id] = self._cache.runs.get(run_id, _NO_RUN)
        return self.touched.runs[run_id]

    def _scope(self, scope: Scope) -> dict[str, str]:
        if scope not in self.touched.scopes:
            self.is_complete &= scope in self._cache.scopes
            self.touched.scopes[scope] = self._cache.scopes.get(scope, {})
        return self.touched.scopes[scope]

    def _ask(self, question: Question) -> Found:
        self.questions.add(question)
        self.is_complete &= question in self._replies
        reply = self._replies.get(question, Reply([], []))
        self.steps.append(Asked(question, reply))
        return Found(reply.rows)

    def _put_run(self, columns: RunColumns) -> None:
        self.touched.runs[columns.id] = CachedRun(columns, self._run(columns.id).calls)
        self.steps.append(Put("runs", columns.id, columns))

    def _put_call(self, run_id: str, *call: Any) -> None:
        run = self._run(run_id)
        if run.calls is self._cache.runs.get(run_id, _NO_RUN).calls:
            run = self.touched.runs[run_id] = CachedRun(run.columns, run.calls.copy())
        first = run.calls.get(call[0], call)
        run.calls[call[0]] = call = (*first[:2], *call[2:5], *first[5:])
        self.steps.append(Put("calls", (run_id, call[0]), (run_id, *call)))

    def _put_shared(self, app: str, user: str, name: str, data: str | None = None) -> None:
        texts = self._scope(scope := (app, user))
        if texts is self._cache.scopes.get(scope):
            texts = self.touched.scopes[scope] = texts.copy()
        if data is None:
            texts.pop(name, None)
        else:
            texts[name] = data
        self.steps.append(Put("shared_state", (app, user, name), (app, user, name, data)))
